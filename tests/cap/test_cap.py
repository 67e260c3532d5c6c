"""Caps and their queues, through every adapter."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from guardrail import Breaker, Rule
from tests.support.waiting import eventually

PRIORITIES = {"/high": Rule(priority="high"), "/low": Rule(priority="low")}


def test_a_full_cap_refuses_at_once_and_recovers(guarded):
    service = guarded(max_concurrency=2)
    first, _ = service.start(), service.start()
    refused = service.call()
    assert (refused.status, refused.reason, refused.entered) == (503, "concurrency", False)
    first.finish()
    assert service.call().body == b"from the app"


def test_an_error_frees_its_slot_and_reaches_the_server(guarded):
    service, error = guarded(max_concurrency=1), KeyError("the app's own")
    assert service.call(answer=error).error is error
    assert service.call().status == 200


def test_waiters_that_time_out_leave_nothing_behind(guarded):
    service = guarded(max_concurrency=1, max_queue_size=20, max_queueing_time="20ms")
    holder = service.start()
    with ThreadPoolExecutor(20) as pool:
        waiters = list(pool.map(lambda _: service.call(), range(20)))
    assert {(each.status, each.reason) for each in waiters} == {(503, "queue_timeout")}
    holder.finish()
    assert service.call().status == 200
    cap = service.guard.snapshot().caps["*"]
    assert (cap.in_flight, cap.queued) == (0, 0)


def test_the_queue_serves_by_priority_then_arrival(guarded):
    service = guarded(max_concurrency=1, max_queue_size=9, max_queueing_time=60, rules=PRIORITIES)
    running = service.start()
    low, normal, high, later_normal, later_high = map(
        service.start, ("/low", "/", "/high", "/", "/high")
    )
    waiting = [high, later_high, normal, later_normal, low]
    while waiting:
        running.finish()
        eventually(lambda: any(each.entered for each in waiting))
        running = waiting.pop(0)
        assert running.entered
        assert not any(each.entered for each in waiting)


def test_a_full_queue_refuses_unless_it_holds_a_lower_priority(guarded):
    service = guarded(max_concurrency=1, max_queue_size=1, max_queueing_time=60, rules=PRIORITIES)
    holder, low = service.start(), service.start("/low")
    assert service.call("/low").reason == "queue_full"
    with ThreadPoolExecutor(1) as pool:
        high = pool.submit(service.call, "/high")
        assert low.result().reason == "queue_full"
        holder.finish()
        assert high.result().status == 200


def test_fewer_may_wait_by_default_where_a_waiter_takes_a_thread(guarded):
    service = guarded(max_concurrency=2, max_queueing_time=60)
    room = 2 if service.adapter == "wsgi" else 20
    for _ in range(2 + room):
        service.start()
    assert service.guard.snapshot().queued == room
    assert service.call().reason == "queue_full"


def test_one_deadline_covers_the_waits_for_every_cap(guarded):
    rules = {"/a": Rule(max_concurrency=1), "/a/*": Rule(max_concurrency=1)}
    service = guarded(max_queueing_time=60, rules=rules)
    first = service.start("/a")
    rival, waiter = service.start("/a/b"), service.start("/a")
    service.clock.advance(60)
    first.finish()
    assert waiter.result().reason == "queue_timeout"
    rival.finish()
    assert {cap.in_flight for cap in service.guard.snapshot().caps.values()} == {0}


def test_time_in_the_queue_is_not_latency(guarded):
    breaker = Breaker(slow_call_duration=1)
    service = guarded(max_concurrency=1, max_queueing_time=60, rules={"/b": Rule(breaker=breaker)})
    holder, waiter = service.start("/a"), service.start("/b")
    service.clock.advance(5)
    holder.finish(), waiter.finish()
    route = service.guard.snapshot().routes["/b"]
    assert (route.slow_calls, route.latency.sum, route.queueing_time.sum) == (0, 0, 5)


def test_admitted_requests_run_side_by_side(guarded):
    service = guarded(max_concurrency=10)
    assert all(service.start().entered for _ in range(10))
    assert service.guard.snapshot().in_flight == 10


def test_an_exempt_route_is_neither_refused_nor_counted(guarded):
    service = guarded(max_concurrency=1, rules={"/ping": Rule(exempt=True)})
    service.start("/ping")
    assert service.start().entered
    assert service.call("/ping").status == 200
    assert list(service.guard.snapshot().routes) == ["(other)"]


def test_a_guard_that_is_off_does_nothing(guarded):
    service = guarded(max_concurrency=1, mode="off")
    assert service.start().entered and service.start().entered
    assert not service.guard.snapshot().routes


def test_shadow_mode_reports_what_it_would_refuse(guarded):
    events = []
    service = guarded(max_concurrency=1, mode="shadow", on_event=events.append)
    holder = service.start()
    assert service.call().status == 200
    holder.finish()
    assert service.call().status == 200
    route = service.guard.snapshot().routes["(other)"]
    assert (route.shadow_refusals["concurrency"], sum(route.refusals.values())) == (1, 0)
    assert (route.outcomes["success"], route.in_flight) == (3, 0)
    assert [(event.reason, event.shadow) for event in events] == [("concurrency", True)]


def test_shadow_mode_delays_nothing_and_counts_only_what_overflows_the_queue(guarded):
    service = guarded(max_concurrency=1, max_queue_size=1, max_queueing_time=60, mode="shadow")
    requests = [service.start() for _ in range(3)]
    assert all(each.entered for each in requests)
    for each in requests:
        each.finish()
    snapshot = service.guard.snapshot()
    assert snapshot.routes["(other)"].shadow_refusals["queue_full"] == 1
    assert snapshot.caps["*"].in_flight == 0


@pytest.mark.parametrize("guarded", ["wsgi"], indirect=True)
def test_64_threads_never_overfill_a_cap_of_8(guarded):
    service = guarded(max_concurrency=8, max_queue_size=64, max_queueing_time=60, clock=None)
    inside, seen, together = [], [], threading.Barrier(8, timeout=60)
    filled = threading.Event()

    def handler(environ):
        inside.append(1)
        seen.append(len(inside))
        if not filled.is_set():
            together.wait()
            filled.set()
        time.sleep(0.0002)  # lets the other threads in
        inside.pop()

    def client(_):
        return {service.call(answer=handler).status for _ in range(25)}

    with ThreadPoolExecutor(64) as pool:
        assert set().union(*pool.map(client, range(64))) == {200}
    assert max(seen) == 8
    assert service.guard.snapshot().caps["*"].in_flight == 0
