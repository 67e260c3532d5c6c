"""Where counts are kept: in this process (`store.py`), or in a file that workers share."""
