import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from guardrail import Guard, Rule
from guardrail._core.counters import BUCKETS, OUTCOMES
from guardrail.cli.formatting import toml
from guardrail.cli.load_generator import send_traffic
from guardrail.cli.route_metrics import metrics_since, percentile
from guardrail.cli.suggest import TrafficObserver, as_toml
from guardrail.snapshot import Histogram, RouteSnapshot
from tests.cli.support import guardrail, snapshot_of
from tests.support.waiting import eventually


def route(calls, latency=0.2, in_flight=0, refused=0, client_timeout=None):
    """Returns a snapshot of a route whose calls all took the same time."""
    counts = [0] * (len(BUCKETS) + 1)
    counts[sum(bound < latency for bound in BUCKETS)] = calls
    histogram = Histogram(BUCKETS, tuple(counts), calls * latency)
    outcomes = dict.fromkeys(OUTCOMES, 0) | {"success": calls}
    refusals = {"concurrency": refused}
    counted = outcomes, refusals, {}, 0, histogram, histogram
    return RouteSnapshot(
        in_flight, 0, None, None, None, None, *counted, client_timeout=client_timeout
    )


def suggested(*seconds):
    blank = Guard().snapshot()
    first, *rest = (replace(blank, now=now, routes=routes) for now, routes in enumerate(seconds))
    observer = TrafficObserver(first)
    for snapshot in rest:
        observer.add(snapshot)
    return "\n".join(as_toml(*observer.suggestions(), observer.seconds))


def test_the_cap_is_the_peak_rate_times_the_mean_latency_with_headroom():
    output = suggested(*({"GET /a": route(calls)} for calls in (9000, 9010, 9062, 9070)))

    assert "# peak 52.0/s x mean 200 ms x 1.2 = 12.48, from 70 calls" in output
    rule = tomllib.loads(output)["rules"]["GET /a"]
    assert "10.40 + 3 x sqrt(10.40) = 20.07" in output
    assert rule["max_concurrency"] == 21
    assert rule["breaker"] == {"slow_call_duration": "8000ms"}


def test_a_busy_route_needs_no_more_than_the_headroom():
    output = suggested({}, {"GET /a": route(501, latency=1)})

    assert tomllib.loads(output)["rules"]["GET /a"]["max_concurrency"] == 602
    assert "sqrt" not in output


def test_a_fast_route_gets_room_for_a_bunch_of_clients():
    output = suggested({}, {"GET /a": route(23, latency=0.03)})

    assert tomllib.loads(output)["rules"]["GET /a"]["max_concurrency"] == 4
    assert "no cap goes below 4" in output


def test_streams_get_a_cap_for_what_ran_at_once():
    output = suggested({}, {"GET /a": route(30, latency=0.001, in_flight=50, refused=3)})

    rule = tomllib.loads(output)["rules"]["GET /a"]
    assert (rule["max_concurrency"], rule["breaker"]["slow_call_duration"]) == (60, "8000ms")
    assert "3 requests were refused" in output


def suggested_rule(*seconds):
    return Rule.read(tomllib.loads(suggested(*seconds))["rules"]["GET /a"])


def test_a_cached_route_is_served_after_a_restart_with_a_cold_cache(guarded):
    rule = suggested_rule({}, {"GET /a": route(40, latency=0.002)})
    service = guarded(rules={"/a": rule}, adaptive=False)
    for _ in range(3):
        misses = [service.start("/a") for _ in range(24)]  # 40 a second, of 600 ms each
        assert all(each.entered for each in misses)
        service.clock.advance(0.6)
        assert {each.finish().status for each in misses} == {200}


@given(st.floats(0.0001, 200), st.none() | st.floats(0.01, 100), st.integers(20, 5000))
def test_a_wait_and_a_slow_call_fit_in_the_client_timeout(latency, timeout, calls):
    rule = suggested_rule({}, {"GET /a": route(calls, latency, client_timeout=timeout)})
    slow = rule.breaker.slow_call_duration
    assert rule.max_queueing_time + (slow or 0) <= (timeout or max(10, 10 * latency)) + 1e-9
    assert slow is None or slow >= latency * 0.99


def test_it_learns_a_routes_client_timeout(guarded):
    service = guarded(client_timeout=3, rules={"/a": Rule(client_timeout=1), "/b": Rule()})
    service.call("/a"), service.call("/b")
    assert [each.client_timeout for each in service.guard.snapshot().routes.values()] == [1, 3]


@given(st.lists(st.floats(0.0001, 500), min_size=1))
def test_the_p99_is_never_above_the_slowest_call(latencies):
    counts = [0] * (len(BUCKETS) + 1)
    for latency in latencies:
        counts[sum(bound < latency for bound in BUCKETS)] += 1
    p99 = percentile(Histogram(BUCKETS, tuple(counts), sum(latencies)), 0.99)
    assert 0 < p99 <= max(latencies) + 1e-6


def test_the_p99_of_calls_that_take_alike_is_their_latency():
    assert "p99 is about 1.1 s" in suggested({}, {"GET /a": route(30, latency=1.1)})


def test_the_breaker_of_a_quiet_route_can_open(guarded):
    rule = suggested_rule(*({"GET /a": route(second // 60)} for second in range(1260)))
    service = guarded(rules={"/a": rule})
    for _ in range(10):
        service.clock.advance(60)
        service.call("/a", 500)
    assert service.call("/a").reason == "circuit_open"


def test_what_should_or_can_have_no_rule_gets_a_comment():
    names = "GET /healthz", "(other)", 'dependency:a\n[rules."/x"]'
    output = suggested({}, dict.fromkeys(names, route(99)) | {"GET /rare": route(19)})

    assert tomllib.loads(output) == {"version": 1}
    assert output.count("# Nothing for") == 4


def test_a_restarted_server_is_counted_from_zero():
    assert metrics_since(route(5), before=route(900)).served == 5


@given(st.text())
def test_any_name_survives_as_toml(name):
    written = toml({name: [name]})
    assert written.isprintable()
    assert tomllib.loads(f"a = {written}") == {"a": {name: [name]}}


def test_what_it_prints_for_real_traffic_is_a_valid_rules_file(shop, tmp_path):
    with ThreadPoolExecutor() as pool:
        stop, flowing = threading.Event(), threading.Event()
        options = {"stop": stop, "on_progress": lambda _, records: records and flowing.set()}
        pool.submit(send_traffic, f"{shop.url}/slow", [(100, 60)], **options)
        try:
            assert flowing.wait(30)
            output = guardrail("suggest", "--duration", "2s").stdout
        finally:
            stop.set()

    assert tomllib.loads(output)["rules"]["GET /slow"]["max_concurrency"] > 4
    (file := tmp_path / "suggested.toml").write_text(output)
    guardrail("check", file)


def test_without_traffic_it_says_so(shop):
    eventually(lambda: not snapshot_of(shop)["in_flight"])
    assert "too little traffic" in guardrail("suggest", "--duration", "1ms", code=1).stderr
