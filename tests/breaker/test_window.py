"""A breaker has enough calls to judge by, however slowly they come."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail import Breaker, Dependency, Refused
from guardrail._breaker.history import History
from guardrail._breaker.window import FAILED, SLOW, TimeWindow, WindowRecord
from guardrail.testing import ManualClock
from tests.outbound.support import answer, attempt
from tests.support.fleet import Fleet


def window_of(min_calls):
    history = History(memoryview(bytearray(History.size(min_calls))), min_calls)
    return TimeWindow(WindowRecord(), 10, history)


def totals_of(calls):
    return len(calls), *(sum(bool(each & bit) for _, each in calls) for bit in (FAILED, SLOW))


gaps = st.sampled_from([1, 1, 2, 3, 9, 10, 11, 30, 200, 599, 600])
verdicts = st.sampled_from([0, FAILED, SLOW, FAILED | SLOW])


@settings(max_examples=150)
@given(st.integers(1, 25), st.lists(st.tuples(gaps, verdicts, st.integers(0, 4)), max_size=60))
def test_it_holds_the_last_ten_seconds_or_else_the_last_calls_of_ten_minutes(min_calls, seconds):
    window, calls, now = window_of(min_calls), [], 1000.5
    for gap, verdict, count in seconds:
        now += gap
        for _ in range(count):
            window.add(now, verdict)
            calls.append((now, verdict))
        recent = [each for each in calls if now - each[0] < 10]
        latest = [each for each in calls if now - each[0] < 600][-min_calls:]
        assert window.totals(now) == totals_of(max(recent, latest, key=len))


@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 14)), min_size=20, max_size=30))
def test_a_stream_that_breaks_off_is_one_failed_call_however_long_it_ran(streams):
    window, now = window_of(20), 1000.5
    for pause, length in streams:
        window.add(now := now + pause, 0)
        window.turn_to_failure(now := now + length)
    calls, failures, _ = window.totals(now)
    assert 20 <= calls == failures <= len(streams)


@pytest.mark.parametrize("gap", [1, 3, 30])
def test_a_quiet_route_that_always_fails_opens_after_min_calls(guarded, gap):
    service = guarded(breaker=Breaker())
    statuses = [service.call(answer=500, takes=gap).status for _ in range(21)]
    assert statuses == [500] * 20 + [503]


def test_workers_reach_back_over_each_others_calls():
    with Fleet("workers", None, {"breaker": Breaker()}) as app:
        for expected in [500] * 20 + [503] * 2:
            app.clock.advance(3)
            assert app.call(answer=500).status == expected
        assert app.services[0].guard.snapshot().routes["(other)"].breaker.failures == 20


def test_a_dependency_that_always_times_out_opens_after_min_calls():
    db = Dependency("db", clock=(clock := ManualClock()))
    call = db.protect(lambda: (clock.advance(3), answer(TimeoutError())))
    assert [type(attempt(call)) for _ in range(21)] == [TimeoutError] * 20 + [Refused]


@pytest.mark.parametrize(("breaker", "gap"), [(Breaker(window=10), 1), (Breaker(), 60)])
def test_it_never_reaches_past_a_window_that_is_set_or_past_its_bound(guarded, breaker, gap):
    service = guarded(breaker=breaker)
    assert all(service.call(answer=500, takes=gap).entered for _ in range(40))


def test_an_override_reaches_back_too(guarded):
    service = guarded(breaker=Breaker(window=10))
    service.guard.set("*", breaker={"min_calls": 3})
    assert [service.call(answer=500, takes=20).status for _ in range(4)] == [500] * 3 + [503]


def test_a_good_call_after_an_outage_has_ended_opens_nothing(guarded):
    service = guarded(breaker=Breaker())
    for _ in range(19):
        service.call(answer=500)
    service.clock.advance(60)
    assert [service.call().status for _ in range(25)] == [200] * 25


def test_closing_forgets_the_calls_that_it_had_reached_back_for(guarded):
    service = guarded(breaker=Breaker(min_calls=3, probes=1))
    for _ in range(3):
        service.call(answer=500, takes=20)
    service.clock.advance(10)
    assert [service.call(answer=each).status for each in (200, 500, 200)] == [200, 500, 200]


def test_earlier_successes_do_not_dilute_enough_calls_that_hang(guarded):
    service = guarded(breaker=Breaker(min_calls=3, slow_call_duration=1, slow_call_rate=1))
    for _ in range(3):
        service.call()
    service.clock.advance(20)
    for _ in range(3):
        service.start()
    service.clock.advance(2)
    assert service.call().status == 503


def test_a_window_that_is_set_differs_from_the_default():
    assert Breaker(window=10) != Breaker() == Breaker(min_calls=20)
