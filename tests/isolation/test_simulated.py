"""Routes that share threads or a pool, of which one turns slow from 5 s to 25 s."""

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from guardrail.events import IsolationEnded, RouteIsolated
from tests.overload.simulation import Traffic, changing, constant, lognormal, simulate, steps, users

QUICK = lognormal(0.05, 0.3)


def slow_route(work, rate=30, name="slow", **options):
    return Traffic(
        steps((rate, 60)), changing(5, QUICK, changing(25, work, QUICK)), name, **options
    )


def incident(where, size, *slow, seed=1, **options):
    other, events = Traffic(steps((20, 60)), constant(0.01), "other"), []
    result = simulate(
        where, size, *slow, other, seed=seed, timeout=2, on_event=events.append, **options
    )
    result.events = [each for each in events if isinstance(each, RouteIsolated | IsolationEnded)]
    return result


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("patience", [2, 30])
@pytest.mark.parametrize(
    "work", [constant(3), lognormal(2, 0.5), constant(20)], ids=["slow", "uneven", "hung"]
)
@pytest.mark.parametrize("threads", [4, 8, 32])
def test_the_other_route_keeps_its_threads_and_both_recover(threads, work, patience, seed):
    result = incident("threads", threads, slow_route(work, timeout=patience), seed=seed)
    assert result.served(14, 25, "other") >= 0.95
    assert result.served(52, 60) == 1
    assert {each.route for each in result.events} == {"/slow"}
    assert isinstance(result.events[-1], IsolationEnded)


def test_without_the_guard_the_other_route_dies():
    result = incident("threads", 8, slow_route(constant(3)), adaptive=False)
    assert result.served(14, 25, "other") == 0


@pytest.mark.parametrize("seed", range(3))
def test_several_slow_routes_together_leave_a_thread(seed):
    slow = [slow_route(constant(3), 8, f"slow{number}") for number in range(4)]
    result = incident("threads", 8, *slow, seed=seed)
    assert result.served(16, 25, "other") >= 0.95
    assert result.served(45, 60) == 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("size", "seconds", "rate"), [(10, 2, 8), (20, 1, 30), (5, 0.6, 12)])
def test_a_pool_that_the_guard_cannot_see_is_shared_again(size, seconds, rate, seed):
    result = incident("pool", size, slow_route(constant(seconds), rate), seed=seed)
    assert result.served(17, 25, "other") >= 0.9
    assert result.served(40, 60) == 1


def test_an_isolated_route_is_still_served_on_most_of_the_threads():
    result = incident("threads", 16, slow_route(constant(1), timeout=30))
    assert result.goodput(14, 25, "slow") >= 0.6


@pytest.mark.parametrize(("count", "seconds"), [(7, 8), (8, 7), (7, 45)])
def test_long_requests_that_fit_are_all_served(count, seconds):
    long = Traffic(users(count, 2, 0.5), constant(seconds), "long", repeats_until=60)
    other = Traffic(steps((20 if count < 8 else 0, 60)), constant(0.01), "other")
    assert simulate("threads", 8, long, other, timeout=60).served() == 1


def test_a_batch_job_that_delays_another_route_by_seconds_is_served_whole():
    batch = Traffic(users(32, 2, 0.6), constant(2), "batch", method="POST")
    other = Traffic(steps((5, 15)), constant(0.01), "other")
    assert simulate("threads", 8, batch, other, timeout=30).served() == 1


@pytest.mark.parametrize("threads", [2, 4, 8])
def test_the_reserve_costs_a_busy_quick_route_next_to_nothing(threads):
    crowd = Traffic(users(threads), lognormal(0.04, 0.3), repeats_until=120)
    bare, guarded = (simulate("threads", threads, crowd, adaptive=each) for each in (False, True))
    assert len(guarded.requests) > 0.97 * len(bare.requests)


def test_a_routes_own_cap_stays_its_ceiling():
    slow = slow_route(constant(3), timeout=30, settings={"max_concurrency": 3})
    result = incident("threads", 8, slow)
    assert result.goodput(10, 25, "slow") <= 3 / 8
    assert result.served(route="other") == 1
    assert not result.events


def test_a_route_that_is_not_adaptive_is_never_isolated():
    result = incident("threads", 8, slow_route(constant(3), settings={"adaptive": False}))
    assert result.refused(route="slow") == 0


def test_shadow_mode_predicts_the_isolation_and_changes_nothing():
    bare = incident("threads", 8, slow_route(constant(3)), adaptive=False)
    shadow = incident("threads", 8, slow_route(constant(3)), mode="shadow")
    assert [each.answered for each in shadow.requests] == [each.answered for each in bare.requests]
    assert (shadow.events[0].route, shadow.events[0].shadow) == ("/slow", True)
    assert shadow.guards[0].snapshot().routes["/slow"].shadow_refusals["isolated"] > 100


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(["threads", "pool"]),
    st.sampled_from([2, 8, 40]),
    st.floats(0.2, 4),
    st.floats(0.1, 0.9),
    st.floats(0, 0.8),
    st.integers(0, 99),
)
@example("threads", 40, 3.0, 0.25, 0.0, 1)  # one jump in latency is no flood
@example("pool", 8, 3.7, 0.44, 0.0, 71)
def test_a_slow_route_that_fits_is_left_alone(where, size, seconds, load, sigma, seed):
    slow = Traffic(
        steps((load * size / seconds, 30)), changing(5, QUICK, lognormal(seconds, sigma)), "slow"
    )
    traffic = slow, Traffic(steps((10, 30)), constant(0.01), "other")
    bare = simulate(where, size, *traffic, seed=seed, timeout=10, adaptive=False)
    assume(bare.latency(0, 30, quantile=0.99999) < 5)
    assert simulate(where, size, *traffic, seed=seed, timeout=10).served() == 1
