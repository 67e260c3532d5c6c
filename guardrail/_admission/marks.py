"""Lets a handler overrule what its status code says."""

from collections.abc import Mapping
from typing import Any

from guardrail._admission.call import Call
from guardrail._state.counters import FAILURE, IGNORED

# In a scope or an environ: the request's calls, one for each guard that it passed.
CALLS = "guardrail.calls"


def mark_failure(request: object) -> None:
    """Counts this request as failed whatever its status, as for GraphQL's 200 with errors.

    `request` is a framework's request, an ASGI scope or a WSGI environ.
    """
    for call in calls_of(request):
        call.mark(FAILURE)


def mark_ignored(request: object) -> None:
    """Keeps this request out of the breaker's window, as for a business error sent as a 500."""
    for call in calls_of(request):
        call.mark(IGNORED)


def excuse(calls: tuple[Call, ...]) -> None:
    """An inner guard has refused the request, which is no failure to the guards around it."""
    for call in calls:
        call.mark(IGNORED)


def calls_of(request: Any) -> tuple[Call, ...]:
    for holder in (getattr(request, "scope", None), getattr(request, "environ", None), request):
        if isinstance(holder, Mapping):
            calls: tuple[Call, ...] = holder.get(CALLS, ())
            return calls
    raise TypeError(f"pass the request, its scope or its environ, not a {type(request).__name__}")
