"""Requests under an adaptive limit of one, through both adapters."""

import asyncio

import pytest

from guardrail import Guardrail, Rule
from guardrail._overload.estimate import RouteLoad, Ticket
from guardrail._overload.limiter import AdaptiveLimiter, State
from guardrail.testing import ManualClock
from tests.support.waiting import eventually


def limit_to_one(guard):
    limiter = guard._runtime.binder.overload.controllers["enforce"].limiter
    limiter.state, limiter.limit, limiter._unqueued = State.PROBING, 1, 0.5
    limiter._needed_at = guard._runtime.clock()
    return limiter


@pytest.fixture
def limited(guarded):
    service = guarded(rules={"/pay": Rule(priority="high")})
    service.call("/healthz")
    service.holding = limit_to_one(service.guard)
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
    limited.holding.limit = 0
    eventually(lambda: all(each.entered for each in requests))
    assert limited.guard.snapshot().queued == 0


def test_the_snapshot_shows_the_limit(limited):
    limited.start("/a"), limited.start("/a")
    assert limited.guard.snapshot().routes["(other)"].adaptive_limit == 1


def test_a_route_that_is_on_time_passes_them(guarded):
    service = guarded()
    for _ in range(10):
        service.call("/quick", takes=0.01)
    limit_to_one(service.guard)
    service.clock.advance(0.1)
    entered = [service.start(path).entered for path in ("/a", "/a", "/quick", "/quick")]
    assert entered == [True, False, True, True]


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
        holding = limit_to_one(guarded.guard)
        holding.note_start(guarded.guard._runtime.clock(), RouteLoad())
        scope = {"type": "http", "method": "POST", "path": "/"}
        running = asyncio.create_task(guarded(scope, receive, None))
        async with asyncio.timeout(10):
            while unread:
                await asyncio.sleep(0)
        holding.limit = 0
        await running

    asyncio.run(request())
    assert bodies == [65_536 * chunks]


def test_a_low_round_that_still_queues_corrects_a_capacity_that_was_guessed_too_high():
    limiter, load = AdaptiveLimiter(lambda function: None), RouteLoad()
    limiter.state, limiter._capacity, limiter._before = State.PROBING, 400, 4.0
    limiter.inside.baseline, limiter.inside.length = 0.04, 110
    limiter._begin_round(0.0, until_low=0)
    crowd = limiter.limit
    for _ in range(12):  # the pool does 50 a second
        limiter._note_sample(3.0, Ticket(load, 2.0, crowd, crowd), crowd / 50)
    assert limiter.state is State.ON
    assert crowd < limiter.limit < 50  # under a second's work
