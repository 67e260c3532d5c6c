"""Shadow mode, which predicts what enforcing would do."""
