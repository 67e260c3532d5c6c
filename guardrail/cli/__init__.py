"""The `guardrail` command, which attaches to a server's shared state from its own process."""
