"""The policies. Nothing here does I/O, reads a clock or takes a lock: `now` is passed in.

What workers share is fixed-size numbers in `ctypes` records, so one piece of code serves a
process's own memory and a server's shared file. All zeros is a valid start for every record.
"""
