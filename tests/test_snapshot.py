import time
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Breaker, Cap, RateLimit, Refused, Rule, mark_ignored
from guardrail._core.counters import claim_counters
from guardrail._core.recent import PERIOD, RefusalLog, RefusalRing, read_recent_refusals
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


def test_it_keeps_a_minute_of_refusals_with_the_limits_that_made_them(guarded):
    rules = {
        "/login": Rule(rate_limit=RateLimit("1/15 minutes", per="client")),
        "/export": Rule(limits="db"),
    }
    service = guarded(rules=rules, limits={"db": Cap(1)})

    def recent():
        return {
            (name, each.reason, each.rule, each.limit): sum(each.counts.values())
            for name, route in service.guard.snapshot().routes.items()
            for each in route.recent_refusals
        }

    for _ in range(4):
        service.call("/login")
    service.clock.advance(55)
    service.start("/export"), service.call("/export")
    login = "/login", "rate_limit", "/login", "1/15 minutes for each client"
    export = {("/export", "concurrency", "/export", "db"): 1}
    assert recent() == {login: 3} | export
    [second] = service.guard.snapshot().routes["/login"].recent_refusals[0].counts
    assert second < time.time() - 54
    service.clock.advance(6)
    assert recent() == export


def test_a_named_cap_counts_its_refusals_even_if_the_app_catches_them(guarded):
    service = guarded(limits={"db": Cap(1)})
    db = service.guard.limit("db")
    with db.hold():
        for _ in range(3):
            with suppress(Refused), db.hold():
                pytest.fail("the cap is full")
    assert service.guard.snapshot().caps["limit:db"].refusals == 3


@given(st.integers(-100, 10**9), st.lists(st.integers(0, 130)), st.integers(0, 70))
def test_the_period_holds_exactly_the_refusals_that_were_made_in_it(second, pauses, later):
    ring, made = RefusalRing(), Counter()
    for pause in pauses:
        ring.add(second := second + pause)
        made[second] += 1
    now = second + later
    assert ring.up_to(now) == {each: n for each, n in made.items() if each > now - PERIOD}


def test_recent_refusals_add_up_over_workers_and_outlive_them(join):
    observer, workers = join(), [join(), join()]
    for store in workers:
        RefusalLog(store).add(("/a", 0, False, None, None), 100.0)
        store.run_deferred()
    workers[0].close()
    [refusals] = read_recent_refusals(observer, 130.0)["/a"]
    assert [*refusals.counts.values()] == [2]
