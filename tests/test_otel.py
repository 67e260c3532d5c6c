"""OpenTelemetry, with the real SDK."""

from collections import Counter

from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from guardrail import Breaker, Dependency, Guard, RateLimit, Rule
from guardrail.metrics import exposition
from guardrail.otel import instrument
from tests.support.operating import Scrape
from tests.support.service import Service

RULES = {
    "/slow": Rule(max_concurrency=1, max_queue_size=1, max_queueing_time=60),
    "/flaky": Rule(breaker=Breaker(error_count=1, open_for="1h")),
    "/trial": Rule(rate_limit=RateLimit("1/hour", per="all"), mode="shadow"),
    "/healthz": Rule(exempt=True),
}


def reader_of(guard):
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    instrument(guard, provider), instrument(guard, provider)
    return reader


def exported(*readers):
    """The sum over workers, under the names that Prometheus's translation gives."""
    found = Counter()
    for data in filter(None, (each.get_metrics_data() for each in readers)):
        for metric in data.resource_metrics[0].scope_metrics[0].metrics:
            name = metric.name.replace(".", "_") + {"s": "_seconds", "": ""}[metric.unit]
            name += {"Sum": "_total", "Histogram": "_count", "Gauge": ""}[
                type(metric.data).__name__
            ]
            for point in metric.data.data_points:
                value = point.count if name.endswith("_count") else point.value
                found[name, frozenset(point.attributes.items())] += value
    return +found


def scraped(guard):
    samples = (
        s for s in Scrape(exposition(guard)).samples if not s.name.endswith(("_bucket", "_sum"))
    )
    return +Counter({(s.name, frozenset(s.labels.items())): s.value for s in samples})


def test_it_exports_what_prometheus_gets(guarded):
    service = guarded(name="shop", rules=RULES, limits={"api": RateLimit("1/hour", per="all")})
    reader, db = reader_of(service.guard), Dependency("db", rate_limit="1/hour")
    for _ in range(2):
        service.call("/flaky", 500), service.call("/trial"), service.call("/healthz")
        service.call(answer=lambda request: db.protect(bool)())
        service.call(answer=lambda request: service.guard.limit("api").spend())
    running, waiting = service.start("/slow"), service.start("/slow")
    service.call("/slow"), running.finish(), waiting.finish()
    assert len(scraped(service.guard)) > 20
    assert exported(reader) == scraped(service.guard)


def test_workers_together_count_everything_once_also_when_one_dies(join):
    def worker():
        guard = Guard(name="shop", rules=RULES, adaptive=False)
        guard._runtime.use(store := join(), None)
        return Service("wsgi", guard=guard), reader_of(guard), store

    services, readers, stores = zip(worker(), worker(), strict=True)
    for service in services:
        service.call("/flaky", 500), service.call("/slow")
    master = reader_of(Guard(name="shop"))
    assert exported(*readers, master) == scraped(services[0].guard)

    stores[0].close()
    stores[1].reap()
    names = {name for name, _ in exported(readers[1])}
    assert "guardrail_workers" in names and "guardrail_breaker_transitions_total" not in names


def test_the_requests_span_gets_the_reason_and_the_queueing_time(guarded):
    def traced(app):
        def wsgi(*arguments):
            with tracer.start_as_current_span("request") as span:
                spans.append(span)
                return app(*arguments)

        async def asgi(*arguments):
            with tracer.start_as_current_span("request") as span:
                spans.append(span)
                await app(*arguments)

        return wsgi if service.adapter == "wsgi" else asgi

    service, spans = guarded(rules=RULES), []
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    service.app, _ = traced(service.app), reader_of(service.guard)
    running, waiting = service.start("/slow"), service.start("/slow")
    service.call("/slow")
    service.clock.advance(2)
    running.finish(), waiting.finish()
    service.call("/trial"), service.call("/trial")
    _, waited, refused, _, tried = (dict(each.attributes) for each in spans)
    assert waited == {"guardrail.route": "/slow", "guardrail.queueing_time": 2}
    assert refused["guardrail.reason"] == "queue_full"
    assert tried["guardrail.shadow_reason"] == "rate_limit" and "guardrail.reason" not in tried


def test_an_exporter_that_fails_lifts_no_limit(guarded, monkeypatch):
    service = guarded(rate_limit=RateLimit("1/hour", per="all"))
    reader_of(service.guard)
    monkeypatch.setattr(trace, "get_current_span", None)
    assert [service.call().status for _ in range(2)] == [200, 429]
