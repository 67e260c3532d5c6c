"""One suite for counts kept in a process, shared by workers, and kept in Redis."""

import time
from math import ceil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail import Fallback, RateLimit, Rule
from guardrail._core.waits import Pause
from tests.support.waiting import eventually


def limit(rate, per="client", **options):
    return RateLimit(rate, per=per, **options)


def cost_of(request):
    return request["test.request"].sent_headers["cost"].count("x")


def costing(count):
    return {"headers": {"cost": "x" * count}}


@pytest.fixture
def pauses(monkeypatch):
    """The waits that requests are told to make, which then take no time."""
    seconds = []

    def pause(store, wait):
        seconds.append(round(wait, 4))
        return Pause(store, 0)

    monkeypatch.setattr("guardrail._rate_limit.gate.Pause", pause)
    return seconds


def test_no_third_request_passes_within_a_second_across_a_windows_edge(fleet):
    app = fleet(rate_limit=limit("2/second"))
    app.clock.advance(0.95)
    assert app.statuses(3) == [200, 200, 429]
    for _ in range(9):
        app.clock.advance(0.111)
        assert app.call().status == 429
    app.clock.advance(0.001)
    assert app.statuses(3) == [200, 200, 429]


@pytest.mark.parametrize("options", [{}, {"burst": 3}])
@pytest.mark.parametrize("start", [0, 4.4, 77.7, 12345.678])
def test_retry_after_is_exactly_long_enough(fleet, options, start):
    app = fleet(rate_limit=limit("3/minute", **options))
    app.clock.advance(start)
    *admitted, refused = (app.call() for _ in range(4))
    assert [each.status for each in admitted] == [200] * 3
    assert (refused.status, refused.reason, refused.entered) == (429, "rate_limit", False)
    assert refused.retry_after == (20 if options else 60)
    app.clock.advance(refused.retry_after - 1)
    assert app.call().retry_after == 1
    app.clock.advance(1)
    assert app.call().status == 200


def test_retry_after_is_that_of_the_limit_which_frees_last(fleet):
    app = fleet(rate_limit=limit("1/second;1/hour;1/minute"))
    app.call()
    assert app.call().retry_after == 3600


def test_headers_count_down_the_tightest_limit(fleet):
    app = fleet(rate_limit=[limit("100/hour", per="all"), limit("2/minute")])
    before = time.time()
    answers = [app.call().headers for _ in range(3)]
    assert [each["x-ratelimit-limit"] for each in answers] == ["2"] * 3
    assert [each["x-ratelimit-remaining"] for each in answers] == ["1", "0", "0"]
    for each in answers:
        assert before + 59.9 <= int(each["x-ratelimit-reset"]) <= time.time() + 61


def test_a_free_request_gets_no_headers_and_does_not_put_the_reset_off(fleet):
    app = fleet(rate_limit=limit("1/minute", cost=cost_of))
    assert "x-ratelimit-limit" not in app.call(**costing(0)).headers
    app.call(**costing(1))
    app.clock.advance(2)
    assert app.call(**costing(0)).status == 200
    assert app.call(**costing(1)).retry_after == 58


def test_a_slow_answer_does_not_put_the_reset_off(guarded, monkeypatch):
    service = guarded(rate_limit=limit("2/minute"))
    began = service.clock()
    monkeypatch.setattr("guardrail._rate_limit.gate.time", lambda: 5000 + service.clock() - began)
    assert service.call(takes=30).headers["x-ratelimit-reset"] == "5060"


def test_a_request_refused_by_one_limit_spends_none_of_the_others(fleet):
    app = fleet(
        rate_limit=limit("3/minute", per="all"), rules={"/a": Rule(rate_limit=limit("1/minute"))}
    )
    assert app.statuses(5, "/a") == [200, 429, 429, 429, 429]
    assert app.statuses(3, "/b") == [200, 200, 429]


def test_clients_and_rules_count_apart_and_a_rules_methods_and_parameters_together(fleet):
    rule = Rule(rate_limit=limit("1/minute"))
    app = fleet(rules={"/users/{id}": rule, "/other": rule})
    assert app.call("/users/1").status == 200
    assert app.call("POST /users/2").status == 429
    assert app.call("/users/1", client="192.0.2.2").status == 200
    assert app.call("/other").status == 200


def test_two_limits_of_one_period_keep_their_own_counts(fleet):
    app = fleet(rate_limit=[limit("4/minute"), limit("3/minute")])
    assert app.statuses(4) == [200, 200, 200, 429]


def test_a_bucket_allows_its_burst_and_refills_evenly_up_to_it(fleet):
    app = fleet(rate_limit=limit("10/second", burst=3))
    answers = [app.call().headers for _ in range(3)]
    assert [each["x-ratelimit-remaining"] for each in answers] == ["2", "1", "0"]
    assert (answers[0]["x-ratelimit-limit"], app.call().status) == ("3", 429)
    app.clock.advance(0.1)
    assert app.statuses(2) == [200, 429]
    app.clock.advance(60)
    assert app.statuses(4) == [200, 200, 200, 429]


def test_pacing_spaces_requests_and_refuses_those_that_would_wait_too_long(fleet, pauses):
    app = fleet(rate_limit=limit("1/2 seconds", max_wait=6))
    assert app.statuses(4) == [200] * 4
    assert pauses == [2, 4, 6]
    assert app.call().retry_after == 2
    app.clock.advance(2)
    assert (app.call().status, pauses[3:]) == (200, [6])


def test_a_paced_request_meets_a_cap_only_at_its_turn(fleet, monkeypatch):
    app = fleet(rate_limit=limit("1/2 seconds", max_wait=6), max_concurrency=1, stall_timeout=False)
    holder = app.services[0].start()
    monkeypatch.setattr(Pause, "block", lambda pause: holder.finish())
    assert app.services[0].call().status == 200


def test_pacing_begins_after_the_burst(fleet, pauses):
    app = fleet(rate_limit=limit("1/second", burst=2, max_wait=1))
    assert (app.statuses(4), pauses) == ([200, 200, 200, 429], [1])


@pytest.mark.parametrize("options", [{}, {"burst": 10}])
def test_a_request_spends_its_cost(fleet, options):
    app = fleet(rate_limit=limit("10/hour", cost=cost_of, **options))
    statuses = [app.call(**costing(cost)).status for cost in (11, 6, 5, 4, 1, 0)]
    assert statuses == [429, 200, 429, 200, 429, 200]


@pytest.mark.parametrize("options", [{}, {"burst": 2}])
def test_a_request_that_gets_a_503_spends_nothing(fleet, options):
    app = fleet(rate_limit=limit("2/hour", **options), max_concurrency=1, max_queueing_time="5ms")
    service = app.services[0]
    holder = service.start()
    assert service.call().reason == "queue_timeout"
    holder.finish()
    eventually(lambda: app.call().status == 200)  # Redis refunds in the background
    assert app.call().status == 429


def test_a_late_refund_does_not_give_a_later_requests_token_back(fleet):
    bucket = Rule(rate_limit=limit("1/second", burst=1))
    marker = limit("2/hour", per="all")
    capped = Rule(max_concurrency=1, max_queueing_time=30, rate_limit=marker)
    app = fleet(rules={"/a/*": bucket, "/a/capped": capped})
    service = app.services[1]
    holder = service.start("/a/capped", client="192.0.2.2")
    waiter = service.start("/a/capped")
    app.clock.advance(5)
    assert app.call("/a/free").status == 200
    waiter.left = True
    waiter.result()
    holder.finish()
    eventually(lambda: app.call("/a/capped", client="192.0.2.3").status == 200)  # refunded
    assert app.call("/a/free").status == 429


def test_a_limits_own_fallback_is_the_answer(fleet):
    app = fleet(rate_limit=limit("1/minute", fallback=Fallback(json={"slow": "down"})))
    app.call()
    refused = app.call()
    assert (refused.status, refused.json(), refused.retry_after) == (429, {"slow": "down"}, 60)


def test_shadow_mode_refuses_nothing_and_adds_no_headers(fleet):
    events = []
    app = fleet(rate_limit=limit("1/minute"), mode="shadow", on_event=events.append)
    answers = [app.call() for _ in range(2)]
    assert [(each.status, list(each.headers)) for each in answers] == [(200, ["content-type"])] * 2
    assert [(each.reason, each.shadow) for each in events] == [("rate_limit", True)]


@pytest.mark.parametrize(("count", "tries_a_period"), [(1, 30), (5, 5), (20, 20), (20, 50)])
def test_a_steady_client_gets_nine_tenths_of_its_rate(fleet, count, tries_a_period):
    app, periods, admitted = fleet(rate_limit=limit(f"{count}/minute")), 12, 0
    for _ in range(periods * tries_a_period):
        admitted += app.call().status == 200
        app.clock.advance(60 / tries_a_period)
    assert 0.9 * count * periods <= admitted <= count * periods


_PERIOD = 15_000  # in milliseconds, so that the models are exact
_STEPS = st.lists(
    st.tuples(
        st.sampled_from([0, 0, 1, 999, 1000, 14_000, 14_999, 15_000]) | st.integers(0, 6000),
        st.sampled_from(["192.0.2.1", "192.0.2.2"]),
        st.integers(1, 3),
    ),
    min_size=15,
    max_size=40,
)


@settings(max_examples=30)
@given(count=st.integers(3, 8), requests=_STEPS)
def test_a_window_agrees_with_a_list_of_timestamps(new_fleet, count, requests):
    def wait(times, now, cost, remembered_for):
        blocking = times[: max(0, len(times) + cost - count)]
        return max(0, blocking[-1] + remembered_for - now) if blocking else 0

    now, admitted = 0, {}
    with new_fleet(rate_limit=limit(f"{count}/15 seconds", cost=cost_of)) as app:
        for pause, client, cost in requests:
            app.clock.advance(pause / 1000)
            now, times = now + pause, admitted.setdefault(client, [])
            answer = app.call(client=client, **costing(cost))
            least = wait(times, now, cost, _PERIOD)
            most = wait(times, now, cost, _PERIOD * 16 // 15)
            if answer.status == 200:
                assert least == 0
                times += [now] * cost
            else:
                assert max(1, ceil(least / 1000)) <= answer.retry_after <= ceil(most / 1000)


@settings(max_examples=20)
@given(burst=st.integers(3, 8), requests=_STEPS)
def test_a_bucket_agrees_with_a_list_of_timestamps(new_fleet, burst, requests):
    now, admitted, interval = 0, {}, _PERIOD // 5
    with new_fleet(rate_limit=limit("5/15 seconds", burst=burst, cost=cost_of)) as app:
        for pause, client, cost in requests:
            app.clock.advance(pause / 1000)
            now, times = now + pause, admitted.setdefault(client, [])
            # No span holds more than the burst and what grows back in it.
            waits = (
                since + (len(times) - place + cost - burst) * interval - now
                for place, since in enumerate(times)
            )
            wait, answer = max(waits, default=0), app.call(client=client, **costing(cost))
            if wait <= 0:
                assert answer.status == 200
                times += [now] * cost
            else:
                assert (answer.status, answer.retry_after) == (429, ceil(wait / 1000))


def test_raising_a_token_buckets_rate_helps_those_who_have_emptied_it(fleet):
    app = fleet(rate_limit=limit("2/day", burst=2))
    assert app.statuses(3) == [200, 200, 429]
    for service in app.services:
        service.guard.set("*", rate_limit={"rate": "86400/day", "per": "client", "burst": 2})
    assert app.call().retry_after == 1
