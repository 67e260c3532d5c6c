"""What a handler can tell its guard about a request, and ask of it."""

from collections.abc import Mapping
from typing import Any

from guardrail._core.counters import FAILURE, IGNORED
from guardrail._core.permit import Permit

# In a scope or an environ: the request's permits, one for each guard that it passed.
PERMITS = "guardrail.permits"


def mark_failure(request: object) -> None:
    """Counts this request as failed whatever its status, as for GraphQL's 200 with errors.

    `request` is a framework's request, an ASGI scope or a WSGI environ.
    """
    for permit in permits_of(request):
        permit.mark(FAILURE)


def mark_ignored(request: object) -> None:
    """Keeps this request out of the breaker's window, as for a business error sent as a 500."""
    for permit in permits_of(request):
        permit.mark(IGNORED)


def client_address(request: object) -> str | None:
    """The address that `per="client"` would use, behind trusted proxies too. None if it has none.

    `request` is a framework's request, an ASGI scope or a WSGI environ.
    """
    if permits := permits_of(request):
        return permits[-1].client_address()
    raw = raw_request(request)  # it has passed no guard
    peer: str | None = raw.get("REMOTE_ADDR") or (raw.get("client") or [None])[0]
    return peer


def permits_of(request: Any) -> tuple[Permit, ...]:
    """The permits of a framework's request, a scope or an environ, outermost first."""
    permits: tuple[Permit, ...] = raw_request(request).get(PERMITS, ())
    return permits


def raw_request(request: object) -> Mapping[str, Any]:
    for holder in (getattr(request, "scope", None), getattr(request, "environ", None), request):
        if isinstance(holder, Mapping):
            return holder
    raise TypeError(f"pass the request, its scope or its environ, not a {type(request).__name__}")
