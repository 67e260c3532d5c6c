"""The policies, one for each thing that a user can name.

Nothing here does I/O, reads a clock or takes a lock: callers hold the lock and pass `now` in. What
workers share is kept in fixed-size records, so the same code serves a process's own memory and a
server's shared file. All zeros is a valid start for every record.
"""
