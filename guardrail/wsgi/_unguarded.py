"""A WSGI request that has no permit. A dependency's `Refused` still becomes a 503."""

from collections.abc import Iterable, Iterator
from inspect import GEN_CREATED, getgeneratorstate, isgenerator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from guardrail._adapter.escaped import response_to
from guardrail.wsgi._protocol import send_response


def run_unguarded(
    app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    has_begun = False

    def watched_start(*arguments: Any, **named: Any) -> Any:
        nonlocal has_begun
        has_begun = True
        return start_response(*arguments, **named)

    def answer(error: Exception) -> list[bytes] | None:
        response = response_to(error, environ, environ.get("REQUEST_METHOD", "GET"))
        return (
            send_response(environ, start_response, response) if response and not has_begun else None
        )

    def chunks(generator: Iterable[bytes]) -> Iterator[bytes]:
        try:
            yield from generator
        except Exception as error:
            if (body := answer(error)) is None:
                raise
            yield from body

    try:
        result = app(environ, watched_start)
    except Exception as error:
        if (body := answer(error)) is None:
            raise
        return body
    is_yet_to_run = (
        not has_begun and isgenerator(result) and getgeneratorstate(result) == GEN_CREATED
    )
    return chunks(result) if is_yet_to_run else result
