import pytest

from guardrail import Breaker, Rule, mark_ignored
from guardrail._core.counters import claim_counters
from guardrail._runtime.route_status import RouteStatus
from guardrail._runtime.snapshots import take_snapshot
from guardrail._shared.shared import SharedStore
from guardrail.snapshot import CapSnapshot
from tests.support.waiting import eventually


def filled(histogram):
    return {b: n for b, n in zip((*histogram.bounds, None), histogram.counts, strict=True) if n}


def test_it_counts_outcomes_and_latencies(guarded):
    service = guarded(rules={"/a": Rule(breaker=Breaker(slow_call_duration=1, window="1h"))})
    service.call("/a", takes=0.02)
    service.call("/a", 500, takes=0.02)
    service.call("/a", mark_ignored, takes=0.02)
    service.call("/a", takes=100)
    route = service.guard.snapshot().routes["/a"]
    assert route.outcomes == {"success": 2, "failure": 1, "ignored": 1, "abandoned": 0}
    assert filled(route.latency) == {0.025: 3, None: 1}
    assert route.latency.sum == pytest.approx(100.06)
    assert (route.breaker.calls, route.breaker.failures, route.breaker.slow_calls) == (3, 1, 1)


def test_it_shows_who_runs_and_who_waits_and_does_not_change_afterwards(guarded):
    service = guarded(
        max_concurrency=9, max_queueing_time=60, rules={"/a": Rule(max_concurrency=1)}
    )
    first, second = service.start("/a"), service.start("/a")
    service.start("/b")
    busy = service.guard.snapshot()
    service.clock.advance(2)
    first.finish()
    eventually(lambda: second.entered)

    assert (busy.in_flight, busy.queued) == (2, 1)
    assert busy.caps == {"*": CapSnapshot(9, 2, 0), "/a": CapSnapshot(1, 1, 1)}
    assert {name: each.max_concurrency for name, each in busy.routes.items()} == {
        "(other)": 9,
        "/a": 1,
    }
    assert filled(service.guard.snapshot().routes["/a"].queueing_time) == {0.001: 1, 2.5: 1}


def test_it_shows_what_time_alone_has_done_to_a_breaker(guarded):
    service = guarded(max_concurrency=1, breaker=Breaker(slow_call_duration=1))
    service.start()
    states = []
    for seconds in 0, 2, 4, 6:
        service.clock.advance(seconds)
        breaker = service.guard.snapshot().routes["(other)"].breaker
        states.append((breaker.state, breaker.retry_in))
    assert states == [("closed", 0), ("open", 10), ("open", 6), ("half_open", 0)]


@pytest.mark.parametrize(("worker", "abandoned"), [("dead", 1), ("living", 0), ("joining", 0)])
def test_only_a_worker_that_is_dead_has_abandoned_its_requests(join, worker, abandoned):
    def start_a_request():
        claim_counters(store := join(), "/a").started = 1
        return store

    def living_before_it_joins():
        living = SharedStore.living_workers(observer)
        if worker == "joining" and len(living) == 1:
            start_a_request()
        return living

    (observer := join()).record(RouteStatus, "/a")
    observer.living_workers = living_before_it_joins
    if worker != "joining" and (store := start_a_request()) and worker == "dead":
        store.close()
    route = take_snapshot(observer, 0).routes["/a"]
    assert (route.outcomes["abandoned"], route.in_flight) == (abandoned, 1 - abandoned)
