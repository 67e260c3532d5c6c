"""ASGI's types, and sending a whole response."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from guardrail._core.response import Headers, Response, raw

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
# Frameworks type these three in ways of their own, and all of them should fit.
App = Callable[[Any, Any, Any], Awaitable[None]]
BODIES = {"http.response.body", "http.response.zerocopysend", "http.response.pathsend"}


def header(scope: Mapping[str, Any], name: str) -> str | None:
    """A header's value. `name` is in lower case. Repeated headers are joined by commas."""
    wanted, found = name.encode(), None
    for key, value in scope.get("headers", ()):
        if key == wanted:
            found = value if found is None else b",".join((found, value))
    return None if found is None else found.decode("latin-1")


async def send_response(
    scope: Scope,
    send: Send,
    response: Response,
    extra: Headers = (),
    before_the_end: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """By `before_the_end` the client has all of it, but the server takes it for unfinished."""
    if response.page:
        response = response.for_client(header(scope, "accept"))
    # A new list each time: outer middleware adds to it.
    headers = response.raw_headers + raw(extra) if extra else response.raw_headers.copy()
    reads_only = scope["method"] in ("GET", "HEAD")
    if not reads_only and scope.get("http_version") == "1.1" and header(scope, "expect"):
        # The client will not send its body now, and uvicorn would go on waiting for it.
        headers.append((b"connection", b"close"))
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    body = b"" if scope["method"] == "HEAD" else response.body
    if before_the_end:
        await send({"type": "http.response.body", "body": body, "more_body": True})
        await before_the_end()
        with suppress(OSError):  # the client need not have stayed
            await send({"type": "http.response.body", "body": b""})
    else:
        await send({"type": "http.response.body", "body": body})
