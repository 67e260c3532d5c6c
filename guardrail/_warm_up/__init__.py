"""Warm-up: a cold route gets a third of its caps and total rates at first, and then more."""
