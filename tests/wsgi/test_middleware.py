"""What only WSGI has: the iterable and its `close`, `wsgi.input` and the file wrapper."""

import gc
import io
import sys
from itertools import product
from wsgiref.util import FileWrapper
from wsgiref.validate import validator

import pytest
from werkzeug.middleware.lint import LintMiddleware
from werkzeug.test import Client, create_environ

from guardrail import Breaker, Fallback, RateLimit, Refused, WSGIGuardrail
from guardrail.testing import ManualClock

TEXT = [("Content-Type", "text/plain")]
FALLBACKS = [None, Fallback(body="x", status=200)]


class Chunks:
    def __init__(self, *chunks, close_error=None):
        self.chunks, self.close_error, self.read, self.closed = chunks, close_error, 0, 0

    def __iter__(self):
        for chunk in self.chunks:
            if isinstance(chunk, Exception):
                raise chunk
            self.read += 1
            yield chunk

    def close(self):
        self.closed += 1
        if self.close_error:
            raise self.close_error


def answering(body, headers=TEXT, **options):
    def inner(environ, start_response):
        start_response("200 OK", list(headers))
        return body

    return WSGIGuardrail(inner, max_concurrency=1, **options)


def call(app, **environ):
    statuses = []
    body = app(create_environ() | environ, lambda status, *_: statuses.append(int(status[:3])))
    return body, statuses


def held(app):
    return app.guard.snapshot().caps["*"].in_flight


def route(app):
    return app.guard.snapshot().routes["(other)"]


@pytest.mark.parametrize("reads", [0, 1, 3])
@pytest.mark.parametrize("closes", [1, 2])
def test_closing_closes_the_apps_iterable_and_frees_the_slot_once(reads, closes):
    app = answering(chunks := Chunks(b"a", b"b"))
    body, _ = call(app)
    for _ in range(reads):
        next(body, None)
    assert (chunks.read, held(app)) == (min(reads, 2), int(reads < 3))
    for _ in range(closes):
        body.close()
    assert (chunks.closed, held(app), sum(route(app).outcomes.values())) == (1, 0, 1)


def test_a_close_that_raises_frees_the_slot():
    app = answering(Chunks(b"a", close_error=KeyError()))
    body, _ = call(app)
    with pytest.raises(KeyError):
        body.close()
    assert held(app) == 0


def test_the_last_byte_frees_the_slot_without_a_close():
    app = answering(Chunks(b"a", b"b"), [("content-length", "2")])
    body, _ = call(app)
    assert [(next(body), held(app)) for _ in range(2)] == [(b"a", 1), (b"b", 0)]


def test_a_response_that_is_dropped_frees_its_slot():
    app = answering(Chunks(b"a"))
    call(app)
    gc.collect()
    assert call(app)[1] == [200]


@pytest.mark.parametrize(("release", "others"), [("end", 503), ("response", 200)])
def test_a_stream_keeps_its_slot_unless_released_and_is_not_slow(release, others):
    clock, slow = ManualClock(), Breaker(slow_call_duration=1, min_calls=1)
    options = {"release": release, "breaker": slow, "clock": clock, "stall_timeout": False}
    app = answering(Chunks(b"a", b"b"), **options)
    body, _ = call(app)
    next(body)
    clock.advance(600)
    assert [call(app)[1] for _ in range(4)] == [[others]] * 4
    assert (list(body), route(app).slow_calls, held(app)) == ([b"b"], 0, 0)


def test_an_error_in_mid_stream_is_one_failure_and_gets_no_fallback():
    app = answering(Chunks(b"a", KeyError()), breaker=Breaker())
    body, statuses = call(app)
    with pytest.raises(KeyError):
        list(body)
    assert (statuses, held(app)) == ([200], 0)
    assert (route(app).breaker.calls, route(app).breaker.failures) == (1, 1)


def test_start_response_may_come_late_twice_and_be_written_to():
    def inner(environ, start_response):
        start_response("200 OK", TEXT)
        try:
            raise KeyError
        except KeyError:
            start_response("500 Oops", TEXT, sys.exc_info())(b"written, ")
        yield b"yielded"

    def start_response(status, headers, exc_info=None):
        seen.append((status, exc_info and exc_info[0]))
        return seen.append

    seen, app = [], WSGIGuardrail(inner)
    assert list(app(create_environ(), start_response)) == [b"yielded"]
    assert seen == [("200 OK", None), ("500 Oops", KeyError), b"written, "]
    assert route(app).outcomes["failure"] == 1


def test_a_generator_can_pass_on_a_dependencys_refusal():
    def inner(environ, start_response):
        raise Refused("circuit_open", 7)
        yield

    response = Client(app := WSGIGuardrail(inner)).get(buffered=True)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "7")
    assert route(app).outcomes["ignored"] == 1


def test_the_length_of_a_body_shows_only_if_it_has_one():
    class OneChunk(list):
        pass

    plain = [b"a"]
    assert call(answering(plain))[0] is plain
    assert len(call(answering(OneChunk(plain)))[0]) == 1
    assert not hasattr(call(answering(iter(plain)))[0], "__len__")


def test_a_file_stays_the_servers_own_wrapper_and_frees_its_slot():
    app = answering(wrapper := FileWrapper(file := io.BytesIO(b"data")))
    body, _ = call(app, **{"wsgi.file_wrapper": FileWrapper})
    assert body is wrapper and held(app) == 1
    body.close()
    assert file.closed and held(app) == 0


@pytest.mark.parametrize(
    "read",
    [
        lambda stream: stream.read(4),
        lambda stream: stream.readline() + stream.readline(),
        lambda stream: b"".join(stream.readlines()),
        lambda stream: b"".join(stream),
        lambda stream: stream.readinto(buffer := bytearray(4)) and bytes(buffer),
    ],
)
def test_a_slow_upload_arrives_whole_and_is_not_latency(read):
    class Trickle(io.RawIOBase):
        def readinto(self, buffer):
            clock.advance(60)
            return source.readinto(buffer)

    def inner(environ, start_response):
        body = read(environ["wsgi.input"])
        clock.advance(0.5)
        start_response("200 OK", TEXT)
        return [body]

    clock, source = ManualClock(), io.BytesIO(b"a\nb\n")
    app = WSGIGuardrail(inner, breaker=Breaker(slow_call_duration=1), clock=clock)
    assert call(app, CONTENT_LENGTH="4", **{"wsgi.input": Trickle()})[0] == [b"a\nb\n"]
    assert (route(app).latency.sum, route(app).slow_calls) == (0.5, 0)


@pytest.mark.parametrize(("length", "outcome"), [("9", "abandoned"), ("4", "failure")])
def test_an_error_after_an_upload_that_broke_off_is_no_failure(length, outcome):
    def inner(environ, start_response):
        while environ["wsgi.input"].read(2):
            pass
        start_response("500 Oops", TEXT)
        return []

    call(app := WSGIGuardrail(inner), CONTENT_LENGTH=length, **{"wsgi.input": io.BytesIO(b"data")})
    assert route(app).outcomes[outcome] == 1


@pytest.mark.filterwarnings("error::werkzeug.middleware.lint.WSGIWarning")
@pytest.mark.filterwarnings("error::werkzeug.middleware.lint.HTTPWarning")
@pytest.mark.filterwarnings("error::wsgiref.validate.WSGIWarning")
@pytest.mark.parametrize(
    ("checked", "fallback", "method"),
    [
        *product([validator], [*FALLBACKS, Fallback(status=204)], ["GET", "POST", "HEAD"]),
        # Against RFC 9110, it wants a body for HEAD's Content-Length, and that header in a 204.
        *product([LintMiddleware], FALLBACKS, ["GET", "POST"]),
    ],
)
def test_both_sides_conform_to_the_specification(checked, fallback, method):
    def inner(environ, start_response):
        body = environ["wsgi.input"].read(4) if method == "POST" else b""
        start_response("200 OK", list(TEXT))
        return iter([body])

    rate = RateLimit("1/hour", per="all")
    app = WSGIGuardrail(checked(inner), rate_limit=rate, fallback=fallback, cors_origins="*")

    def reason():
        data = b"data" if method == "POST" else None
        response = Client(checked(app)).open(method=method, data=data, buffered=True)
        return response.headers.get("Guardrail-Reason")

    assert [reason(), reason()] == [None, "rate_limit"]
    app.guard.open("*")
    assert reason() == "circuit_open"
