"""A guard's life in one process: joining its server, following changes, and upkeep."""
