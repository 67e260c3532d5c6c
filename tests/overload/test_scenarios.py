"""The shapes of traffic that other limiters get wrong. Capacity is 100 requests a second."""

import pytest

from tests.overload.scenarios import (
    HEAVY_BAR,
    SCENARIOS,
    SERVERS,
    UNLIMITED,
    WORK,
    cold_surge,
    flood,
)
from tests.overload.simulation import (
    PLACES,
    Traffic,
    changing,
    constant,
    heavy_tailed,
    lognormal,
    simulate,
    steps,
    users,
)

_STEADY = constant(0.1)
everywhere = pytest.mark.parametrize("where", PLACES)
in_front = pytest.mark.parametrize("where", ["workers", "threads"])


def with_burst(arrivals, at, size):
    return lambda dice: sorted([*arrivals(dice), *[at] * size])


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda each: f"{each.name}-{each.where}")
def test_a_scenario_meets_its_bar(scenario, seed):
    assert scenario.figure(seed) >= scenario.bar


@pytest.mark.parametrize("first", range(0, 50, 10))
def test_no_seed_of_fifty_leaves_a_pool_with_heavy_tails_idle(first):
    seeds, work = range(first, first + 10), heavy_tailed(0.1)
    assert min(flood("pool", seed, servers=10, work=work) for seed in seeds) >= 0.7


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("servers", "seconds", "timeout"), [(2, 1, 5), (4, 0.5, 3)])
def test_a_pool_that_serves_a_few_requests_a_second_is_kept_busy(servers, seconds, timeout, seed):
    capacity = servers / seconds
    traffic = Traffic(steps((capacity / 2, 4), (3 * capacity, 56)), constant(seconds))
    assert simulate("pool", servers, traffic, seed=seed, timeout=timeout).goodput(25, 60) >= 0.9


@pytest.mark.parametrize("seed", range(3))
def test_holding_times_nobody_out_when_a_dependency_slows_gradually(seed):
    traffic = Traffic(steps((100, 20)), lambda dice, now: min(1.5, 0.05 + max(0, now - 5) / 5))
    assert simulate("pool", UNLIMITED, traffic, seed=seed, timeout=2).served() == 1


@pytest.mark.parametrize("seed", [4, 5, 6])
@pytest.mark.parametrize(("seconds", "timeout"), [(1, 10), (3, 10), (3, 30)])
def test_threads_stay_busy_and_all_get_an_answer_when_the_only_route_slows(seconds, timeout, seed):
    work = changing(5, lognormal(0.01, 0.3), lognormal(seconds, 0.1))
    result = simulate("threads", 8, Traffic(steps((40, 45)), work), seed=seed, timeout=timeout)
    assert result.goodput(5, 45) > 0.9
    assert sum(each.latency > timeout for each in result.requests) < 0.02 * len(result.requests)


@pytest.mark.parametrize(("top", "client_timeout"), [(5, None), (8, None), (8, 30), (1.5, 2)])
def test_a_slower_dependency_that_is_still_in_time_is_left_alone(top, client_timeout):
    def work(dice, now):
        return min(top, 0.05 + max(0, now - 5) * top / 8) * dice.lognormvariate(0, 0.05)

    traffic, timeout = Traffic(steps((10, 60)), work), client_timeout or 10
    result = simulate("pool", UNLIMITED, traffic, timeout=timeout, client_timeout=client_timeout)
    assert result.served() == 1


@pytest.mark.parametrize("seed", [1019, 1026, 1037])  # a trial wrongly finds a queue in these
def test_a_limit_that_chance_has_confirmed_errs_on_the_high_side(seed):
    assert cold_surge("pool", seed) == 1


def test_long_polls_on_a_route_that_was_quick_are_no_queue():
    quick = Traffic(steps((40, 4)), constant(0.005))
    polls = Traffic(users(150, 4, 3), constant(12), repeats_until=60)
    result = simulate("pool", UNLIMITED, quick, polls, timeout=30)
    assert result.latency(0, 60, 0.999) < 12.1


@everywhere
@pytest.mark.parametrize("work", [WORK, heavy_tailed(0.04)], ids=["constant", "heavy"])
def test_latency_does_not_creep_up_over_minutes_of_mild_overload(where, work):
    result = simulate(where, SERVERS, Traffic(steps((50, 5), (130, 150)), work), timeout=1)
    early, late = result.latency(20, 70, 0.5), result.latency(100, 150, 0.5)
    assert late < 1.5 * early
    assert late < 1 / 3
    assert result.goodput(20, 150) >= 0.9


@everywhere
@pytest.mark.parametrize("work", [WORK, heavy_tailed(0.04)], ids=["constant", "heavy"])
def test_half_load_is_never_refused_however_long(where, work):
    assert simulate(where, SERVERS, Traffic(steps((50, 300)), work)).served() == 1


@everywhere
def test_a_past_of_cache_hits_does_not_make_healthy_traffic_look_slow(where):
    work = changing(20, constant(0.001), constant(0.1))
    assert simulate(where, 10, Traffic(steps((500, 20), (60, 60)), work)).served() == 1


@everywhere
def test_a_past_of_cache_hits_does_not_throttle_an_overloaded_route(where):
    work = changing(20, constant(0.001), constant(0.1))
    result = simulate(where, 10, Traffic(steps((500, 20), (300, 40)), work), timeout=1)
    assert result.goodput(35, 60) >= 0.9


def test_cache_hits_among_the_answers_do_not_hide_a_queue():
    def work(dice, now):
        return 0 if dice.random() < 0.5 else 0.04

    result = simulate("pool", SERVERS, Traffic(steps((100, 5), (600, 40)), work), timeout=1)
    assert result.goodput(20, 45) >= 0.9


@everywhere
@pytest.mark.parametrize("size", [60, 150])
def test_a_burst_is_served_whole(where, size):
    traffic = Traffic(with_burst(steps((10, 20)), at=5, size=size), WORK)
    assert simulate(where, SERVERS, traffic).served() == 1


@everywhere
def test_the_queue_behind_a_stall_is_served_whole(where):
    stalls = iter([4.0])

    def work(dice, now):
        return next(stalls, 0.01) if now > 10 else 0.01

    assert simulate(where, 1, Traffic(steps((50, 40)), work)).served() == 1


@everywhere
def test_nothing_is_refused_soon_after_the_overload_ends(where):
    traffic = Traffic(steps((50, 2), (300, 8), (50, 20)), WORK)
    result = simulate(where, SERVERS, traffic, timeout=1)
    assert result.refused(5, 10) > 0.5
    assert result.refused(13) == 0
    assert not any(guard.snapshot().workers[0].overloaded for guard in result.guards)


@in_front
@pytest.mark.parametrize("timeout", [0.3, 1, 3])
def test_overload_is_noticed_whatever_the_clients_patience(where, timeout):
    result = simulate(where, SERVERS, Traffic(steps((50, 2), (300, 20)), WORK), timeout=timeout)
    assert result.goodput(12, 22) >= 0.95
    assert result.latency(12, 22) < timeout / 2


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("rate", [10, 100, 500])
@pytest.mark.parametrize(
    "slower",
    [
        constant(1.5),
        constant(5),
        lognormal(1.5, 0.3),
        lognormal(1.5, 0.6),
        heavy_tailed(1.5),
        lambda dice, now: min(1.5, 0.05 + 0.2 * (now - 5)),
    ],
    ids=["1.5s", "5s", "narrow", "wide", "heavy", "gradual"],
)
def test_a_slower_dependency_is_not_overload(slower, rate, seed):
    traffic = Traffic(steps((rate, 15)), changing(5, constant(0.05), slower))
    assert simulate("pool", UNLIMITED, traffic, seed=seed).served() == 1


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "work", [constant(2), lognormal(2, 0.5), heavy_tailed(2), lognormal(2, 1.5)]
)
@pytest.mark.parametrize("before", [0, 5])
def test_a_surge_on_a_route_that_scales_is_not_overload(work, before, seed):
    traffic = Traffic(steps((before, 10), (200, 20)), work)
    assert simulate("pool", UNLIMITED, traffic, seed=seed).served() == 1


@everywhere
@pytest.mark.parametrize(("before", "after"), [(0.04, 0.12), (0.12, 0.04)])
def test_a_change_of_capacity_under_overload_is_followed(where, before, after):
    work = changing(20, constant(before), constant(after))
    result = simulate(where, SERVERS, Traffic(steps((15, 3), (200, 77)), work), timeout=2)
    assert result.goodput(45, 80) >= 0.9
    assert result.latency(45, 80) < 1


@everywhere
def test_a_slower_database_under_unchanged_traffic_is_overload(where):
    work = changing(10, WORK, constant(0.12))
    result = simulate(where, SERVERS, Traffic(steps((70, 60)), work), timeout=2)
    assert result.goodput(30, 60) >= 0.9


@everywhere
def test_the_flooded_route_is_shed_before_its_cheap_neighbour(where):
    heavy = Traffic(steps((50, 2), (300, 20)), WORK, "flood")
    cheap = Traffic(steps((50, 22)), constant(0.0005), "cheap")
    result = simulate(where, SERVERS, heavy, cheap, timeout=1)
    assert result.refused(6, 22, "cheap") <= 0.01
    assert result.goodput(6, 22, "flood") >= 0.9


@everywhere
@pytest.mark.parametrize(("kept", "shed"), [("normal", "low"), ("high", "normal"), ("high", "low")])
@pytest.mark.parametrize("shed_rate", [70, 250])
def test_the_lower_priority_is_shed_first(where, kept, shed, shed_rate):
    important = Traffic(steps((20, 3), (60, 37)), WORK, "important", kept)
    other = Traffic(steps((20, 3), (shed_rate, 37)), WORK, "other", shed)
    result = simulate(where, SERVERS, important, other, timeout=1)
    assert result.refused(15, 40, "important") <= 0.05
    assert result.goodput(15, 40) >= 0.85


@in_front
@pytest.mark.parametrize("skew", [0.2, 5])
def test_a_wait_that_is_no_queue_sheds_nothing_and_hides_no_overload(where, skew):
    result = simulate(where, SERVERS, Traffic(steps((60, 60), (300, 30)), WORK), skew=skew)
    assert result.refused(0, 60) == 0
    assert result.goodput(70, 90) >= 0.9
    assert result.latency(70, 90) < 0.5


@everywhere
def test_steady_low_priority_traffic_gives_way_to_a_flood_of_high_priority(where):
    heavy = Traffic(steps((20, 5), (300, 35)), WORK, "flood", "high")
    other = Traffic(steps((40, 40)), WORK, "other", "low")
    result = simulate(where, SERVERS, heavy, other, timeout=1)
    assert result.goodput(15, 40, "flood") >= 0.75
    assert result.refused(15, 40, "other") > 0.4


@pytest.mark.parametrize("work", [_STEADY, heavy_tailed(0.1)], ids=["constant", "heavy"])
@pytest.mark.parametrize("load", [1.5, 3])
@pytest.mark.parametrize(("routes", "servers"), [(2, 10), (5, 10), (12, 20)])
def test_routes_that_share_a_pool_do_not_bid_each_other_up(routes, servers, load, work):
    each = servers * 10 / routes
    arrivals = steps((each / 2, 10), (each * load, 40))
    traffic = [Traffic(arrivals, work, str(number)) for number in range(routes)]
    result = simulate("pool", servers, *traffic, timeout=1)
    assert result.goodput(25, 50) >= (0.9 if work is _STEADY else HEAVY_BAR)
    assert result.latency(40, 50, 0.5) < 0.5
    assert min(result.goodput(25, 50, each.name) for each in traffic) > 0.4 / routes


@pytest.mark.parametrize("load", [0.7, 3])
@pytest.mark.parametrize(
    "popularity", [lambda rank: 1, lambda rank: 1 / rank], ids=["even", "zipf"]
)
@pytest.mark.parametrize("routes", [30, 200])
def test_a_queue_that_is_spread_over_many_routes_is_found(routes, popularity, load):
    weights = [popularity(rank) for rank in range(1, routes + 1)]
    rates = [100 * weight / sum(weights) for weight in weights]
    traffic = [
        Traffic(steps((rate / 2, 20), (rate * load, 30)), lognormal(0.1, 0.5), str(number))
        for number, rate in enumerate(rates)
    ]
    cheap = Traffic(steps((20, 50)), constant(0), "cheap")
    result = simulate("pool", 10, *traffic, cheap, timeout=1)
    assert result.refused(route="cheap") == 0
    assert result.refused() == 0 if load < 1 else result.goodput(30, 50) >= 0.9


@pytest.mark.parametrize("seed", [1])
@pytest.mark.parametrize("slow", [2, 5, 10])
@pytest.mark.parametrize("routes", [1, 10])
def test_a_dependency_that_slows_some_of_the_calls_is_not_overload(routes, slow, seed):
    def work(dice, now):
        return lognormal(slow, 0.5)(dice, now) if now > 20 and dice.random() < 0.3 else 0.02

    traffic = [Traffic(steps((200 / routes, 45)), work, str(number)) for number in range(routes)]
    assert simulate("pool", UNLIMITED, *traffic, seed=seed).served() == 1


@pytest.mark.parametrize("hung", [8, 40])
def test_requests_that_hang_do_not_use_up_the_limit(hung):
    hanging = Traffic(lambda dice: [1.0] * hung, constant(float("inf")))
    result = simulate(
        "pool", SERVERS, hanging, Traffic(steps((50, 20), (150, 60)), WORK), timeout=1
    )
    assert result.goodput(35, 80) >= 0.9


@in_front
@pytest.mark.parametrize(
    "arrivals",
    [
        lambda dice: [1.6 * burst for burst in range(30) for _ in range(120)],
        lambda dice: [10 * burst + n / 400 for burst in range(5) for n in range(200)],
    ],
    ids=["at once", "within half a second"],
)
def test_bursts_that_drain_in_between_are_served_whole(where, arrivals):
    assert simulate(where, SERVERS, Traffic(arrivals, WORK)).served() == 1


@in_front
def test_a_pause_does_not_turn_a_level_queue_into_overload(where):
    """As with a fixed number of clients, each of which asks again when it is answered."""
    pauses = iter([0.3])

    def work(dice, now):
        return next(pauses, 0.01) if now > 40 else 0.01

    def arrivals(dice):
        return [n / 200 for n in range(160)] + [0.8 + n / 100 for n in range(6000)]

    assert simulate(where, 1, Traffic(arrivals, work)).served() == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_queue_that_some_requests_jump_is_found_within_seconds(seed):
    traffic = Traffic(steps((50, 2), (300, 10)), constant(0.1))
    result = simulate("pool", 10, traffic, timeout=1, unfair=0.05, seed=seed)
    assert result.goodput(6, 12) >= 0.9


@everywhere
def test_client_timeout_brings_refusals_sooner(where):
    def refused(**options):
        traffic = Traffic(steps((50, 2), (200, 4), (50, 6)), WORK)
        return simulate(where, SERVERS, traffic, timeout=30, **options).refused()

    assert refused() == 0
    assert refused(client_timeout="1s") > 0.15


@everywhere
def test_client_timeout_lets_a_longer_queue_stand(where):
    def refused(**options):
        traffic = Traffic(users(800, over=10), WORK, repeats_until=30)
        return simulate(where, SERVERS, traffic, timeout=60, **options).refused()

    assert refused() > 0
    assert refused(client_timeout="1m") == 0


@everywhere
def test_a_closed_loop_is_served_again_once_its_database_has_recovered(where):
    work = changing(3, WORK, changing(12, constant(0.16), WORK))
    traffic = Traffic(users(100, over=2), work, repeats_until=36, clients=60)
    assert simulate(where, SERVERS, traffic, timeout=2).served(30, 36) == 1


@everywhere
def test_no_write_is_dropped_short_of_overload_though_its_client_has_gone(where):
    batch = Traffic(users(100, over=2), WORK, repeats_until=10)
    beacons = Traffic(steps((5, 10)), WORK, "beacon", method="POST", timeout=0.1)
    gone = simulate(where, SERVERS, batch, beacons, timeout=30).between(route="beacon")
    assert sum(request.latency > 0.1 for request in gone) > 20
    assert not any(request.refused for request in gone)


def test_a_slow_route_that_scales_is_not_held_with_one_that_queues():
    heavy = Traffic(steps((50, 6), (300, 14)), constant(0.1))
    slow = Traffic(steps((200, 20)), lognormal(2, 0.3), "slow", has_own_pool=True, timeout=30)
    result = simulate("pool", 10, heavy, slow, timeout=1)
    assert result.goodput(9, 20) >= 0.9
    assert result.served(route="slow") == 1


@everywhere
def test_shadow_mode_holds_and_refuses_nothing_but_says_what_it_would(where):
    traffic = Traffic(steps((50, 2), (300, 6)), WORK)
    bare = simulate(where, SERVERS, traffic, timeout=1, adaptive=False)
    shadow = simulate(where, SERVERS, traffic, timeout=1, mode="shadow")
    assert [each.answered for each in shadow.requests] == [each.answered for each in bare.requests]
    assert shadow.guards[0].snapshot().routes["/work"].shadow_refusals["overload"] > 100


def test_a_flood_in_shadow_mode_gets_no_other_route_refused():
    heavy = Traffic(steps((50, 2), (200, 20)), WORK, settings={"mode": "shadow"})
    other = Traffic(steps((1, 22)), WORK, "other", has_own_pool=True)
    assert simulate("pool", SERVERS, heavy, other, timeout=1).served(route="other") == 1


@in_front
def test_a_rules_short_client_timeout_holds_for_its_route_alone(where):
    batch = Traffic(users(150, over=4), WORK, repeats_until=16)
    hurried = Traffic(steps((6, 16)), WORK, "hurried", settings={"client_timeout": "0.5s"})
    result = simulate(where, SERVERS, batch, hurried, timeout=30)
    assert result.served(route="work") == 1
    assert result.refused(6, 16, "hurried") > 0.5
