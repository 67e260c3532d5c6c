"""What a handler can tell its guard about a request, and ask of it."""

from guardrail._adapter.exchange import current, exchanges_of, raw_request
from guardrail._core.counters import FAILURE, IGNORED


def mark_failure(request: object) -> None:
    """Counts this request as failed whatever its status, as for GraphQL's 200 with errors.

    `request` is a framework's request, an ASGI scope or a WSGI environ.
    """
    for exchange in exchanges_of(request):
        exchange.permit.mark(FAILURE)


def mark_ignored(request: object) -> None:
    """Keeps this request out of the breaker's window, as for a business error sent as a 500."""
    for exchange in exchanges_of(request):
        exchange.permit.mark(IGNORED)


def time_left() -> float | None:
    """Returns the seconds until this request's client stops waiting, and at least 0.0.

    It goes by `client_timeout` and `deadline_header`, less all that has passed, the server's queue
    included. It is None if neither says, outside a request, and once the response has been sent.
    """
    deadline = exchange.deadline() if (exchange := current.get()) else None
    if deadline is None:
        return None
    deadline.was_read = deadline.is_handlers = True
    return deadline.time_left()


def client_address(request: object) -> str | None:
    """Returns the address that `per="client"` would use, behind trusted proxies too, or None.

    `request` is a framework's request, an ASGI scope or a WSGI environ.
    """
    if exchanges := exchanges_of(request):
        return exchanges[0].client_address()
    raw = raw_request(request)  # it has passed no guard
    peer: str | None = raw.get("REMOTE_ADDR") or (raw.get("client") or [None])[0]
    return peer
