"""A fallback in place of a route's own errors. One in place of a refusal needs no gate."""
