"""The way to Redis: connections, batches and failover. Each feature brings its own script."""
