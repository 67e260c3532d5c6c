"""guardrail in a Django project: one line in `MIDDLEWARE`, and `GUARDRAIL` in the settings."""

from guardrail.django._checks import register_checks
from guardrail.django._middleware import GuardrailMiddleware
from guardrail.django._settings import get_guard

__all__ = ["GuardrailMiddleware", "get_guard"]

register_checks()
