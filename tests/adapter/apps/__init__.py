"""The same small service in each framework, for real servers to run."""
