"""`Fallback(on_error=True)` replaces a route's own errors, which still count as failures."""

import asyncio

import pytest

from guardrail import Breaker, Fallback, Guard, Guardrail, Rule, WSGIGuardrail
from tests.routing.frameworks import FRAMEWORKS, Spec
from tests.support.raw_requests import call_asgi, call_wsgi

EMPTY = Fallback(json=[], status=200, on_error=True)


@pytest.mark.parametrize("trouble", [500, 502, KeyError("lost")])
def test_it_replaces_them_and_the_breaker_sees_them(guarded, trouble, caplog):
    service = guarded(fallback=EMPTY, breaker=Breaker(error_count=1))
    replies = [service.call(answer=trouble) for _ in range(2)]
    assert [(each.status, each.body, each.error) for each in replies] == [(200, b"[]", None)] * 2
    assert [each.reason for each in replies] == ["error", "circuit_open"]
    [route] = service.guard.snapshot().routes.values()
    assert (route.outcomes["failure"], route.error_fallbacks, route.in_flight) == (1, 1, 0)
    assert ("KeyError: 'lost'" in caplog.text) == isinstance(trouble, KeyError)


@pytest.mark.parametrize("build", FRAMEWORKS.values(), ids=FRAMEWORKS)
def test_so_it_does_in_every_framework(build):
    guard = Guard(fallback=EMPTY)
    with build([Spec("GET", ("a",), False, False)], lambda spec: 1 / 0, guard) as call:
        reply = call("GET /a")
    assert (reply.status, reply.headers["guardrail-reason"]) == (200, "error")
    assert [each.outcomes["failure"] for each in guard.snapshot().routes.values()] == [1]


def test_and_for_a_timeout_and_a_generator():
    def generator(environ, start_response):
        start_response("500 Sorry", [])
        yield b"a traceback"

    hung = Guardrail(lambda *_: asyncio.Future(), fallback=EMPTY, response_timeout="1ms")
    assert call_asgi(hung, "GET /").status == 200
    assert call_wsgi(WSGIGuardrail(generator, fallback=EMPTY), "GET /").status == 200


def test_a_failed_write_is_neither_acknowledged_nor_asked_to_come_again(guarded):
    assert guarded(fallback=EMPTY).call("POST /", 500).body == b"from the app"
    service = guarded(fallback=Fallback(body="sorry", on_error=True))
    read, write = service.call("/", 500), service.call("POST /", 500)
    assert [(x.status, x.body, "retry-after" in x.headers) for x in (read, write)] == [
        (503, b"sorry", True),
        (500, b"sorry", False),
    ]


@pytest.mark.parametrize(
    ("rule", "counted"),
    [(Rule(fallback=Fallback(json=[])), 0), (Rule(fallback=EMPTY, mode="shadow"), 1)],
)
def test_without_it_or_on_trial_the_error_stays(guarded, rule, counted):
    service = guarded(rules={"/": rule})
    assert service.call("/", 500).status == 500
    assert service.guard.snapshot().routes["/"].error_fallbacks == counted


def test_a_4xx_is_no_error(guarded):
    assert guarded(fallback=EMPTY).call("/", 404).status == 404
