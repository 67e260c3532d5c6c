"""The WSGI adapter. It translates, waits and reports; it compares no threshold."""

from guardrail.wsgi._middleware import WSGIGuardrail

__all__ = ["WSGIGuardrail"]
