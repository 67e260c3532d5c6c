"""One request, from its route to its outcome, with no I/O. Start with `permit.py`."""
