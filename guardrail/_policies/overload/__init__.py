"""Overload shedding, which needs no configuration. Start with `controller.py`."""
