"""A refusal's body, after which the request's own body is read and thrown away."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from wsgiref.types import WSGIEnvironment

from guardrail._adapter import discarding
from guardrail._admission.state import GuardState
from guardrail._cap.stalls import Transfer
from guardrail._clients import descriptors

_CHUNK = 65_536


def then_discard(
    body: Iterable[bytes], environ: WSGIEnvironment, state: GuardState
) -> Iterator[bytes]:
    """A read cannot time out, so the background thread ends one that takes too long."""
    try:
        yield from body
    finally:
        getattr(body, "close", bool)()
    transfer = Transfer(*descriptors.finder_for_wsgi(environ))
    state.stalls.discarding[transfer] = until = state.clock() + discarding.MOST_SECONDS
    left = discarding.MOST_BYTES
    try:
        with suppress(Exception):  # each server has errors of its own for a body that ends early
            while (
                left > 0 and state.clock() < until and (chunk := environ["wsgi.input"].read(_CHUNK))
            ):
                left -= len(chunk)
    finally:
        del state.stalls.discarding[transfer]


def may_discard(environ: WSGIEnvironment) -> bool:
    """Only these servers leave a body unread, end `wsgi.input` where it does, and show a socket."""
    return "gunicorn.socket" in environ or "uwsgi.version" in environ
