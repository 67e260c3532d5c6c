"""A refusal's body, after which the request's own body is read and thrown away."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from wsgiref.types import WSGIEnvironment

from guardrail._adapter import discarding
from guardrail._clients import connections, descriptors
from guardrail._core.context import GuardContext
from guardrail.wsgi._protocol import close_body

_CHUNK = 65_536


def then_discard(
    body: Iterable[bytes], environ: WSGIEnvironment, context: GuardContext
) -> Iterator[bytes]:
    """Yields the body, and reads the request's. The background thread ends a read that hangs."""
    try:
        yield from body
    finally:
        close_body(body)
    descriptor, left = descriptors.of_wsgi(environ), discarding.MOST_BYTES
    until = context.clock() + discarding.MOST_SECONDS
    context.timeline.add(until, lambda: connections.shut_down(descriptor, socket.SHUT_RD))
    try:
        with suppress(Exception):  # each server has errors of its own for a body that ends early
            stream = environ["wsgi.input"]
            while left > 0 and context.clock() < until and (chunk := stream.read(_CHUNK)):
                left -= len(chunk)
    finally:
        descriptor = None  # it may be another connection's by the time that is due


def may_discard(environ: WSGIEnvironment) -> bool:
    """Returns whether the server leaves a body unread, ends its stream, and shows its socket.

    On HTTP/2 it resets only that request's stream, and the socket is other requests' too.
    """
    shows_socket = "gunicorn.socket" in environ or "uwsgi.version" in environ
    return shows_socket and not descriptors.is_multiplexed(environ)
