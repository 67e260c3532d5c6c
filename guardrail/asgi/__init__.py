"""The ASGI adapter. It translates, waits and reports; it compares no threshold."""

from guardrail.asgi._middleware import Guardrail

__all__ = ["Guardrail"]
