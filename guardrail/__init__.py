"""Middleware that lets a service refuse, at once and cheaply, what it cannot serve in time."""

from guardrail._adapter.handlers import client_address, mark_failure, mark_ignored, time_left
from guardrail._breaker.settings import Breaker
from guardrail._cache.settings import ResponseCache
from guardrail._cap.settings import Cap
from guardrail._config.errors import ConfigError
from guardrail._config.fallback import Fallback
from guardrail._core.refusal import Refused
from guardrail._rate_limit.settings import RateLimit
from guardrail._rules.rule import Rule
from guardrail.asgi import Guardrail
from guardrail.guard import Guard
from guardrail.outbound._dependency import Dependency
from guardrail.outbound._retry import Retry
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
    "ResponseCache",
    "Retry",
    "Rule",
    "WSGIGuardrail",
    "client_address",
    "mark_failure",
    "mark_ignored",
    "time_left",
]
