"""Caps on concurrency: in all or for each key, on one server or on all, and their queues."""
