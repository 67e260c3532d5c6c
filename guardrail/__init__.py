"""Middleware that lets a service refuse, at once and cheaply, what it cannot serve in time."""

from guardrail._admission.marks import client_address, mark_failure, mark_ignored
from guardrail._admission.refusal import Refused
from guardrail._config.breaker import Breaker
from guardrail._config.cap import Cap
from guardrail._config.errors import ConfigError
from guardrail._config.fallback import Fallback
from guardrail._config.rate_limit import RateLimit
from guardrail._config.retry import Retry
from guardrail._config.rule import Rule
from guardrail.asgi import Guardrail
from guardrail.guard import Guard
from guardrail.outbound._dependency import Dependency
from guardrail.wsgi import WSGIGuardrail

__all__ = [
    "Breaker",
    "Cap",
    "ConfigError",
    "Dependency",
    "Fallback",
    "Guard",
    "Guardrail",
    "RateLimit",
    "Refused",
    "Retry",
    "Rule",
    "WSGIGuardrail",
    "client_address",
    "mark_failure",
    "mark_ignored",
]
