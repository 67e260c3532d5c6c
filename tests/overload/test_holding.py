"""Requests under an adaptive limit of one, through both adapters."""

import asyncio

import pytest

from guardrail import Guardrail, Rule
from guardrail._overload.latency import QueueEstimate
from guardrail._overload.limit import ConcurrencyLimit
from guardrail.testing import ManualClock
from tests.support.waiting import eventually

A_QUEUE = QueueEstimate(in_flight=9, throughput=1, latency=0.5, baseline=0.5, quickest=0.5)


@pytest.fixture
def limited(guarded):
    service = guarded(rules={"/pay": Rule(priority="high")})
    service.call("/healthz")
    service.holding = service.guard._runtime.binder.overload.controllers["enforce"].limiter
    service.holding.note_unheld(2)  # or idle routes would pass the limit
    service.holding.limit = ConcurrencyLimit(service.clock(), A_QUEUE, covered=9)
    return service


def test_they_run_one_at_a_time_by_priority_and_then_in_order(limited):
    first, second, urgent, third = map(limited.start, ["/a", "/a", "/pay", "/a"])
    in_turn = [first, urgent, second, third]
    for done, request in enumerate(in_turn):
        eventually(lambda request=request: request.entered)
        assert sum(each.entered for each in in_turn) == done + 1
        assert limited.guard.snapshot().queued == 3 - done
        limited.clock.advance(0.5)
        assert request.finish().status == 200


def test_a_health_check_passes_them(limited):
    limited.start("/a"), limited.start("/a")
    assert limited.call("/healthz").status == 200


def test_all_run_once_the_limit_is_lifted(limited):
    requests = [limited.start("/a") for _ in range(4)]
    limited.holding.limit = None
    eventually(lambda: all(each.entered for each in requests))
    assert limited.guard.snapshot().queued == 0


def test_the_snapshot_shows_the_limit(limited):
    limited.start("/a"), limited.start("/a")
    assert limited.guard.snapshot().routes["(other)"].adaptive_limit == 1


def test_an_idle_route_passes_a_limit_that_is_not_yet_confirmed(limited):
    limited.holding.note_unheld(-2)
    entered = [limited.start(path).entered for path in ("/a", "/a", "/b", "/b", "/c", "/d")]
    assert entered == [True, False, True, False, True, False]


def test_an_override_that_opens_their_route_refuses_them(limited):
    limited.start("/a")
    held = limited.start("POST /a")
    limited.guard.open("*")
    assert (held.result().reason, held.entered) == ("circuit_open", False)
    assert limited.guard.snapshot().queued == 0


@pytest.mark.parametrize("chunks", [3, 200])
def test_a_held_write_keeps_its_whole_body_though_its_client_leaves(chunks):
    """uvicorn drops what is unread when the client goes, so all must be read while it is held."""
    unread, bodies = [b"x" * 65_536] * chunks, []

    async def app(scope, receive, send):
        body = b""
        while (message := await receive())["type"] == "http.request":
            body += message["body"]
            if not message["more_body"]:
                break
        bodies.append(len(body))

    async def receive():
        if not unread:
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": unread.pop(), "more_body": bool(unread)}

    async def request():
        guarded = Guardrail(app, clock=ManualClock())
        holding = guarded.guard._runtime.binder.overload.controllers["enforce"].limiter
        holding.limit = ConcurrencyLimit(guarded.guard._runtime.clock(), A_QUEUE, covered=9)
        holding.in_flight = 2
        holding.note_unheld(2)
        scope = {"type": "http", "method": "POST", "path": "/"}
        running = asyncio.create_task(guarded(scope, receive, None))
        async with asyncio.timeout(10):
            while unread:
                await asyncio.sleep(0)
        holding.limit = None
        await running

    asyncio.run(request())
    assert bodies == [65_536 * chunks]
