"""A middleware for an ASGI app where no guard is mounted."""

from guardrail._adapter.escaped import RefusedMiddleware

__all__ = ["RefusedMiddleware"]
