"""One admission, from the route to the outcome, with no I/O: `permit.py` is the place to start."""
