"""A priority that a function gives each request."""
