import gc
import json
import re
import subprocess
import time
from contextlib import suppress

import httpx
import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest

from guardrail import Breaker, Dependency, Guard, RateLimit, Rule
from guardrail._shared.discovery import Server
from guardrail.metrics import GuardCollector, exposition, register
from tests.support.operating import Scrape
from tests.support.servers import ROOT, free_port
from tests.support.service import Service
from tests.support.tools import require_tool
from tests.support.waiting import eventually

ALERTS = ROOT / "examples/prometheus"


def scrape(service):
    return Scrape(service.call("/metrics").body)


@pytest.fixture
def busy(guarded):
    """A service on which something of every kind has happened."""
    rules = {
        "/slow": Rule(max_concurrency=1, max_queue_size=1, max_queueing_time=60),
        "/flaky": Rule(breaker=Breaker(error_count=1, slow_call_duration=0.1)),
        "/trial": Rule(rate_limit=RateLimit("1/hour", per="all"), mode="shadow"),
    }
    service = guarded(metrics_path="/metrics", rules=rules)
    service.call("/flaky", takes=0.2), service.call("/flaky", 500), service.call("/flaky")
    service.call("/trial"), service.call("/trial")
    service.start("/slow"), service.start("/slow"), service.call("/slow")
    service.guard.open("/off")
    service.call("/off")
    service.payments = Dependency("payments")
    service.payments.protect(lambda: None)()
    return service


def test_each_request_is_counted_once_and_scrapes_and_dependencies_are_not(busy):
    scrape(busy)
    metrics = scrape(busy)
    assert [metrics.total(name) for name in ("requests_total", "in_flight", "queued")] == [7, 1, 1]
    assert metrics.total("requests_total", outcome="refused") == 3
    assert metrics.total("requests_total", route="/trial", outcome="success") == 2
    assert metrics.total("shadow_refusals_total", route="/trial", reason="rate_limit") == 1
    assert metrics.total("refusals_total", route="/slow", reason="queue_full") == 1
    assert metrics.total("dependency_requests_total", dependency="payments") == 1


def test_limits_breakers_and_times_are_exported(busy):
    metrics = scrape(busy)
    assert metrics.values("concurrency_limit", route="/slow", kind="configured") == [1]
    assert [metrics.total(f"cap_{n}", rule="/slow") for n in ("limit", "in_flight")] == [1, 1]
    assert metrics.values("breaker_state", state="open") == [metrics.total("breaker_state")] == [1]
    assert metrics.values("breaker_transitions_total", route="/flaky", state="open") == [1]
    assert metrics.values("slow_calls_total") == metrics.values("overrides") == [1]
    assert metrics.values("forced", route="/off", action="open") == [1]
    buckets = [
        metrics.total("latency_seconds_bucket", route="/flaky", le=bound)
        for bound in ("0.1", "0.25", "+Inf")
    ]
    assert buckets == [1, 2, 2]
    assert metrics.total("latency_seconds_sum", route="/flaky") == pytest.approx(0.2)
    assert metrics.total("queueing_seconds_count", route="/flaky") == 2
    assert metrics.values("workers") == [1]


@pytest.mark.parametrize(
    "request_",
    [{"target": path} for path in ("/ops/metrics", "/ops/metrics/", "//ops//metrics")]
    + [{"target": "/ops/metrics", "prefix": "/shop"}],
    ids=str,
)
def test_a_scrape_is_never_refused(guarded, request_):
    service = guarded(max_concurrency=1, metrics_path="/ops/metrics")
    service.start()
    service.guard.open("*")
    answer = service.call(**request_)
    assert (answer.status, answer.headers["content-type"][:10]) == (200, "text/plain")
    assert Scrape(answer.body).total("in_flight") == 1
    assert {service.call(path).status for path in ("/metrics", "/ops/metrics/x")} == {503}


def test_route_names_stay_text(guarded):
    odd = '/a",outcome="x\\n ü'
    service = guarded(metrics_path="/metrics", rules={odd: Rule(max_concurrency=3)})
    service.call(odd)
    assert scrape(service).values("requests_total", route=odd, outcome="success") == [1]
    assert scrape(service).values("cap_limit", rule=odd) == [3]


def test_made_up_paths_and_methods_add_no_series(guarded):
    service = guarded(metrics_path="/metrics")
    service.call("/first")
    before = len(scrape(service).samples)
    for number in range(50):
        service.call(f'M{number} /{number}"')
    assert len(scrape(service).samples) == before


def test_routes_beyond_the_detailed_ones_keep_their_counts_and_share_a_histogram():
    rules = {f"/{name}": Rule(breaker=Breaker(error_count=1)) for name in "zyxw"}
    service = Service("wsgi", rules=rules, metrics_path="/metrics", metrics_detailed_routes=2)
    for path in rules:
        service.call(path)
    service.call("/w", 500), service.call("/w")
    metrics = scrape(service)
    assert metrics.total("requests_total") == 6
    assert metrics.values("requests_total", route="/x") == [1]
    assert metrics.values("refusals_total", route="/w") == [1]
    assert metrics.values("breaker_state", route="/w", state="closed") == [0]
    counts = [each for each in metrics.samples if each.name == "guardrail_latency_seconds_count"]
    by_route = {each.labels["route"]: each.value for each in counts}
    assert by_route == {"/z": 1, "/y": 1, "(remaining routes)": 3}


def test_a_scrape_of_2000_routes_stays_under_830_kb():
    paths = [f"/api/v1/area{number}/items" for number in range(2000)]
    service = Service("wsgi", rules=dict.fromkeys(paths, Rule()))
    for path in paths:
        service.call(path)
    assert Scrape(text := exposition(service.guard)).total("requests_total") == 2000
    assert len(text) < 830_000


def test_two_guards_in_one_process_export_apart(guarded):
    registry = CollectorRegistry()
    Counter("orders", "The app's own.", registry=registry).inc()
    names = ["shop", "shop", None, None]
    services = [guarded(name=name, metrics_path="/metrics") for name in names]
    for calls, service in enumerate(services, 1):
        register(service.guard, registry)
        register(service.guard, registry)
        for _ in range(calls):
            service.call()

    assert [scrape(each).total("requests_total") for each in services] == [1, 2, 3, 4]
    text = generate_latest(registry).decode()
    assert text.count("# TYPE guardrail_requests_total") == 1
    assert "orders_total 1.0" in text
    assert {
        sample.labels.get("guard"): sample.value
        for sample in Scrape(text).samples
        if sample.labels.get("outcome") == "success"
    } == {"shop": 1, "shop#2": 2, None: 3, "#2": 4}


def test_a_collector_does_not_keep_a_discarded_guard():
    kept, registry = Guard(name="kept"), CollectorRegistry()
    registry.register(GuardCollector(kept, Guard(name="discarded")))
    gc.collect()
    assert {each.labels["guard"] for each in Scrape(generate_latest(registry)).samples} == {"kept"}


def promtool(*arguments, **options):
    done = subprocess.run([require_tool("promtool"), *arguments], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("guarded", ["wsgi"], indirect=True)
class TestWithPrometheus:
    def test_promtool_finds_nothing_wrong_with_a_scrape(self, busy):
        promtool("check", "metrics", input=exposition(busy.guard))

    def test_alerts_name_only_series_that_exist(self, busy):
        samples = scrape(busy).samples
        rules = (ALERTS / "alerts.yml").read_text()
        selectors = re.findall(r'(guardrail_\w+)(?:\{(\w+)=~?"(.*?)"\})?', rules)
        assert len(selectors) > 10
        for name, label, values in selectors:
            exported = {each.labels.get(label, "") for each in samples if each.name == name}
            assert set(values.split("|")) <= exported, name

    def test_every_query_of_the_grafana_dashboard_finds_something(self, busy, tmp_path):
        now, lines = int(time.time()), []
        for moment in now - 60, now - 30:
            busy.clock.advance(10)
            busy.call("/flaky", 500), busy.call("/flaky"), busy.call("/trial")
            busy.payments.protect(lambda: None)()
            samples = (
                each for each in exposition(busy.guard).decode().splitlines() if each[0] != "#"
            )
            lines += [f"{each} {moment}\n" for each in samples]
        (tmp_path / "samples").write_text("".join(lines) + "# EOF\n")
        (tmp_path / "prometheus.yml").write_text("{}")
        promtool("tsdb", "create-blocks-from", "openmetrics", "samples", "data", cwd=tmp_path)
        address = f"127.0.0.1:{free_port()}"
        options = (
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        )
        panels = json.loads((ALERTS / "grafana.json").read_text())["panels"]

        def query(text):
            text = re.sub(r"\$job|\$route", ".*", text).replace("$__rate_interval", "2m")
            url = f"http://{address}/api/v1/query"
            with suppress(httpx.TransportError):
                response = httpx.get(
                    url, params={"query": text, "time": now}, timeout=30, verify=False
                )
                return response.is_success and response.json()["data"]["result"]

        with subprocess.Popen([require_tool("prometheus"), *options], cwd=tmp_path) as prometheus:
            try:
                eventually(lambda: query("guardrail_workers"), seconds=60)
                for target in (each for panel in panels for each in panel["targets"]):
                    values = [each["value"][1] for each in query(target["expr"]) or ()]
                    assert values and "NaN" not in values, target["expr"]
            finally:
                prometheus.kill()

    def test_the_manual_lists_every_metric(self, busy):
        manual = (ROOT / "docs/monitoring.md").read_text()
        for name in re.findall(r"# TYPE (\w+)", busy.call("/metrics").body.decode()):
            assert f"`{name.replace('dependency_', '')}`" in manual


def test_the_alerts_are_valid_and_fire_when_they_should():
    promtool("check", "rules", ALERTS / "alerts.yml")
    promtool("test", "rules", ALERTS / "alerts_test.yml")


def test_on_a_server_a_reload_can_add_the_path_and_take_it_away(guarded):
    service = guarded()
    service.guard._runtime.sharing.join(Server(None), "", lambda: "none")
    gate = service.guard._runtime
    for path in None, "/metrics", None:
        gate.reconfigure(gate.settings.model_copy(update={"metrics_path": path}))
        assert [service.call("/metrics").entered for _ in range(2)] == [path is None] * 2
