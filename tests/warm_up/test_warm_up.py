"""A cold route gets a third of its caps and total rates, and the whole once it is warm."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Breaker, Cap, Guard, RateLimit, Rule
from guardrail._samples import samples
from guardrail._shared.status import FleetRecord
from guardrail._warm_up.allowance import Allowance
from guardrail.testing import ManualClock
from tests.support.permits import From, admit, permit_for
from tests.support.redis_servers import new_name
from tests.support.service import Service
from tests.support.waiting import eventually

BREAKER = Breaker(error_count=2, probes=1)


def room(guard, path="/", request=None):
    """Returns how many requests may run at once."""
    permits = [permit_for(guard, path, request) for _ in range(40)]
    admitted = [each for each in permits if admit(each) is None]
    for each in permits:
        each.release()
    return len(admitted)


def passing(service, count=40, path="/"):
    return [service.call(path).status for _ in range(count)].count(200)


def open_and_close(service, path="/"):
    for client in "192.0.2.1", "192.0.2.2":
        service.call(path, 500, client=client)
    service.clock.advance(10)
    assert service.call(path).status == 200


def test_a_cap_rises_from_the_first_request_that_is_no_health_check(guarded):
    service = guarded(max_concurrency=30, warm_up="30s")
    service.call("/healthz")
    service.clock.advance(1000)
    sizes = []
    for _ in range(4):
        sizes.append(room(service.guard))
        service.clock.advance(15)
    assert sizes == [10, 20, 30, 30]


@pytest.mark.parametrize(("cap", "first"), [(1, 1), (2, 1), (Cap(9, per="client"), 3)])
def test_every_cap_rises_and_none_falls_below_one(cap, first):
    guard = Guard(clock=ManualClock(), warm_up=30, rules={"/": Rule(max_concurrency=cap)})
    assert room(guard, request=From("192.0.2.1")) == first


def test_waiters_are_let_in_as_the_cap_rises(guarded):
    service = guarded(max_concurrency=3, max_queue_size=5, max_queueing_time=100, warm_up=30)
    first, second, third = (service.start() for _ in range(3))
    assert first.entered and service.guard.snapshot().caps["*"].queued == 2
    service.clock.advance(15)
    assert service.guard.snapshot().caps["*"].queued == 1
    eventually(lambda: second.entered)
    service.clock.advance(15)
    first.finish()
    eventually(lambda: third.entered)


def test_workers_share_the_ramp_and_a_new_worker_does_not_restart_it(join):
    clock = ManualClock()

    def worker():
        guard = Guard(clock=clock, max_concurrency=30, warm_up=30)
        guard._runtime.use(join(), None)
        return guard

    held = permit_for(worker())
    assert admit(held) is None and room(worker()) == 9
    clock.advance(30)
    assert room(worker()) == 29


def test_a_closing_breaker_warms_its_route_and_takes_nothing_from_others(guarded):
    rules = {"/a": Rule(breaker=BREAKER), "/b": Rule(breaker=BREAKER)}
    service = guarded(max_concurrency=30, warm_up=30, rules=rules)
    service.call("/a")
    service.clock.advance(100)
    open_and_close(service, "/a")
    assert (room(service.guard, "/a"), room(service.guard, "/b")) == (10, 30)
    assert service.guard.snapshot().routes["/a"].warm_up_share == pytest.approx(1 / 3)
    service.clock.advance(30)
    assert room(service.guard, "/a") == 30


def test_a_breaker_that_was_open_for_one_client_starts_no_warm_up(guarded):
    service = guarded(max_concurrency=30, warm_up=30, breaker=BREAKER, rules={"/": Rule()})
    service.call(client="192.0.2.9")
    service.clock.advance(100)
    service.call(client="192.0.2.9")
    service.call("/", 500), service.call("/", 500)
    assert service.guard.snapshot().routes["/"].breaker.one_client
    service.clock.advance(10)
    assert service.call().status == 200 and room(service.guard) == 30


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (RateLimit("30/second", per="all"), [10, 20, 30]),
        (RateLimit("30/second", per="all", cost=lambda request: 5), [2, 4, 6]),
        (RateLimit("3/second", per="all", burst=30), [10, 20, 30]),
        (RateLimit("30/second", per="client"), [30, 30, 30]),
        (RateLimit("30/hour", per="all"), [30, 0, 0]),
    ],
)
def test_total_rates_rise_but_no_quota_and_no_clients_own(guarded, limit, expected):
    service, passed = guarded(rate_limit=limit, warm_up=30), []
    for _ in expected:
        passed.append(passing(service, 32))
        service.clock.advance(15)
    assert passed == expected


def test_a_paced_rate_spaces_requests_further():
    limit = RateLimit("3/second", per="all", max_wait=1.5)
    guard = Guard(clock=ManualClock(), rate_limit=limit, warm_up=30)
    first, second, third = (admit(permit_for(guard)) for _ in range(3))
    assert first is None and second.seconds == pytest.approx(1) and third.retry_after == 1


def test_a_request_that_a_cap_refuses_spends_nothing_of_the_rate(guarded):
    service = guarded(rate_limit=RateLimit("9/minute", per="all"), max_concurrency=1, warm_up=30)
    running = service.start()
    assert {service.call().reason for _ in range(5)} == {"concurrency"}
    running.finish()
    assert passing(service, 5) == 2


@given(st.lists(st.tuples(st.floats(0, 0.7), st.integers(1, 3)), max_size=60))
def test_no_span_of_a_period_holds_more_than_the_allowance(arrivals):
    allowance, now, spent = Allowance(), 0.0, []
    for gap, cost in arrivals:
        now += gap
        if not allowance.wait_in_window(now, cost, 5):
            allowance.spend(now, cost, 2.0)
            spent.append((now, cost))
            assert sum(n for at, n in spent if at > now - 2.0 + 1e-6) <= 5


def test_slow_calls_count_only_once_it_is_warm(guarded):
    breaker = Breaker(slow_call_duration=1, min_calls=2, window_calls=2)
    service = guarded(breaker=breaker, warm_up=30, rules={"/": Rule()})
    assert [service.call(takes=5).status for _ in range(6)] == [200] * 6
    assert service.guard.snapshot().routes["/"].slow_calls == 0
    service.call(takes=5)
    assert service.call().reason == "circuit_open"


def test_a_call_that_hangs_through_the_warm_up_is_slow_after_it(guarded):
    breaker = Breaker(slow_call_duration=1)
    service = guarded(breaker=breaker, max_concurrency=1, warm_up=30, rules={"/": Rule()})
    service.start()
    service.clock.advance(30)
    assert service.call().reason == "concurrency"
    service.clock.advance(2)
    assert service.call().reason == "circuit_open"


@pytest.mark.parametrize("cap_mode", ["shadow", "enforce"])
def test_shadow_mode_only_counts_what_it_would_refuse(guarded, cap_mode):
    rules = {"/": Rule(warm_up=30, mode="shadow")}
    service = guarded(max_concurrency=Cap(3, mode=cap_mode), rules=rules)
    assert all(service.start().entered for _ in range(3))
    assert service.guard.snapshot().routes["/"].shadow_refusals["concurrency"] == 2


def test_a_reload_neither_restarts_a_warm_up_nor_cools_a_warm_server(guarded):
    rules = {"/a": Rule(max_concurrency=30, warm_up=30), "/b": Rule(max_concurrency=30)}
    service = guarded(rules=rules)
    service.call("/a"), service.call("/b")
    service.clock.advance(15)
    service.guard.set("/a", max_concurrency=15)
    service.guard.set("/b", warm_up=30)
    assert (room(service.guard, "/a"), room(service.guard, "/b")) == (10, 30)


def test_a_cold_server_takes_a_third_of_its_share_and_leaves_the_rest(redis_server):
    clock, name = ManualClock(), new_name()
    rules = {
        "/cap": Rule(max_concurrency=Cap(18, scope="cluster")),
        "/rate": Rule(rate_limit=RateLimit("18/minute", per="all")),
    }
    options = {"clock": clock, "name": name, "redis": redis_server.url, "rules": rules}
    with (
        closing(Service("wsgi", warm_up=30, **options)) as warm,
        closing(Service("asyncio", warm_up=30, **options)) as cold,
    ):
        warm.call(), cold.call("/healthz")
        clock.advance(30)
        eventually(lambda: cold.guard._runtime.store.record(FleetRecord, "").servers == 2)
        assert (passing(cold, 20, "/rate"), passing(warm, 20, "/rate")) == (3, 15)
        assert (room(warm.guard, "/cap"), room(cold.guard, "/rate")) == (18, 0)
        eventually(lambda: room(cold.guard, "/cap") == 3)


def test_it_is_read_from_a_file_and_shows_in_metrics(tmp_path):
    (path := tmp_path / "rules.toml").write_text(
        'version = 1\n[rules."/"]\nmax_concurrency = 9\nwarm_up = "30s"\n'
    )
    guard = Guard.from_file(path, clock=ManualClock())
    assert room(guard) == 3
    sample = "warm_up_share", {"route": "/", "mode": "enforce"}, 1 / 3
    assert sample in list(samples(guard.snapshot(), 10))


def test_a_warm_up_with_nothing_to_act_on_is_logged(guarded, own_log):
    service = guarded(warm_up=30, rate_limit=RateLimit("5/day", per="all"))
    assert passing(service, 2) == 2 and own_log.text.count("nothing to act on") == 1
