"""Deadlines: how long a request's caller will wait, and the gates that keep to that."""
