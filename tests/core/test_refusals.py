"""What a refused request is told."""

import pytest

from guardrail import Breaker, Fallback, RateLimit, Refused, Rule

PAGE = "https://app.example"
PREFLIGHT = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}


def full(guarded, **options):
    service = guarded(max_concurrency=1, **options)
    service.start("/holder")
    return service


def test_the_default_is_a_small_problem_document_that_echoes_nothing(guarded):
    refused = full(guarded).call("/<script>")
    assert refused.json() == {
        "title": "Service Unavailable",
        "status": 503,
        "reason": "concurrency",
    }
    assert len(refused.body) < 100
    assert refused.headers == {
        "content-type": "application/problem+json",
        "content-length": str(len(refused.body)),
        "cache-control": "no-store",
        "guardrail-reason": "concurrency",
        "retry-after": str(refused.retry_after),
    }


def test_head_gets_the_headers_and_no_body(guarded):
    service = full(guarded)
    head, get = service.call("HEAD /"), service.call()
    assert (head.body, head.headers["content-length"]) == (b"", str(len(get.body)))


def test_retry_after_is_spread_out(guarded):
    service = full(guarded)
    assert {service.call().retry_after for _ in range(100)} == {1, 2, 3}


def test_retry_after_is_never_shorter_than_the_cool_down(guarded):
    service = guarded(breaker=Breaker(error_count=1))
    service.call(answer=500)
    service.clock.advance(2.5)
    assert {service.call().retry_after for _ in range(100)} == {8, 9, 10}
    service.clock.advance(7.49)
    assert service.call().retry_after == 1


@pytest.mark.parametrize(
    ("fallback", "status", "content_type", "body"),
    [
        (Fallback(json={"a": []}, status=200), 200, "application/json", b'{"a":[]}'),
        (Fallback(json=None), 503, "application/json", b"null"),
        (Fallback(body="später"), 503, "text/plain; charset=utf-8", "später".encode()),
        (Fallback(body=b"<p>", content_type="text/html"), 503, "text/html", b"<p>"),
        (Fallback(status=204), 204, None, b""),
    ],
)
def test_a_fallback_stands_in(guarded, fallback, status, content_type, body):
    refused = full(guarded, fallback=fallback).call()
    assert (refused.status, refused.body) == (status, body)
    assert refused.headers.get("content-type") == content_type
    assert refused.reason == "concurrency" and refused.retry_after >= 1


def test_a_dropped_write_is_never_acknowledged(guarded):
    service = full(guarded, fallback=Fallback(json=[], status=200, headers={"X-Stale": "1"}))
    assert service.call("HEAD /").headers["x-stale"] == "1"
    for method in ("POST", "PUT", "PATCH", "DELETE", "OPTIONS", "MADEUP"):
        assert service.call(f"{method} /").json()["status"] == 503


def test_a_rule_can_replace_or_drop_an_inherited_fallback(guarded):
    rules = {"/own": Rule(fallback=Fallback(body="own")), "/none": Rule(fallback=False)}
    service = full(guarded, fallback=Fallback(body="outer"), rules=rules)
    assert (service.call().body, service.call("/own").body) == (b"outer", b"own")
    assert service.call("/none").json()["status"] == 503


def test_a_503_spends_no_rate_limit(guarded):
    service = guarded(max_concurrency=1, rate_limit=RateLimit("2/minute", per="all"))
    holder = service.start()
    assert {service.call().status for _ in range(5)} == {503}
    holder.finish()
    assert [service.call().status for _ in range(2)] == [200, 429]


def test_only_listed_origins_can_read_a_refusal(guarded):
    service = full(guarded, cors_origins=[PAGE])
    listed = service.call(headers={"Origin": PAGE}).headers
    assert listed["access-control-allow-origin"] == PAGE
    assert "Retry-After" in listed["access-control-expose-headers"]
    other = service.call(headers={"Origin": f"{PAGE}.evil.example"}).headers
    assert "access-control-allow-origin" not in other
    assert listed["vary"] == other["vary"] == "Origin"


def test_any_origin_never_comes_with_credentials(guarded):
    headers = full(guarded, cors_origins="*").call(headers={"Origin": PAGE}).headers
    assert headers["access-control-allow-origin"] == "*"
    assert "access-control-allow-credentials" not in headers


@pytest.mark.parametrize("origins", [None, PAGE])
@pytest.mark.parametrize("breaker", [None, Breaker()])
@pytest.mark.parametrize("opened", ["/reports", "*"])
def test_a_preflight_passes_a_route_that_was_forced_open(guarded, origins, breaker, opened):
    service = guarded(cors_origins=origins, breaker=breaker)
    service.guard.open(opened)
    assert service.call("OPTIONS /reports", headers=PREFLIGHT).status == 200
    assert service.call("OPTIONS /reports").reason == "circuit_open"


def test_with_cors_origins_a_preflight_passes_a_full_cap_untouched(guarded):
    service = full(guarded, cors_origins=PAGE)
    assert service.call("OPTIONS /", headers=PREFLIGHT).headers == {"content-type": "text/plain"}
    assert service.call("OPTIONS /").status == 503


def test_a_dependencys_refusal_is_passed_on_and_is_no_failure(guarded):
    service = guarded(breaker=Breaker(error_count=1))
    passed_on = service.call(answer=Refused("circuit_open", 7, "billing"))
    assert (passed_on.status, passed_on.retry_after, passed_on.error) == (503, 7, None)
    assert service.call().status == 200


def test_an_inner_guards_refusal_is_no_failure_of_the_outer(guarded):
    service = full(guarded)
    outer = type(service.app)(service.app, breaker=Breaker(error_count=1))
    service.app = outer
    assert [service.call().reason for _ in range(2)] == ["concurrency"] * 2
    assert outer.guard.snapshot().routes["(other)"].outcomes["ignored"] == 2


def test_a_failure_of_the_guards_own_is_logged_once_and_serving_goes_on(guarded, caplog):
    readings = []

    def clock():
        if readings:
            raise OSError("no clock")
        return 0.0

    service = guarded(max_concurrency=1, clock=clock)
    service.call()
    readings.append("broken")
    assert [service.call().status for _ in range(3)] == [200] * 3
    assert caplog.text.count("may have run unguarded") == 1


def test_a_task_groups_refusals_are_passed_on_unless_something_else_failed_too(guarded):
    service, refusals = guarded(), [Refused("concurrency", 2), Refused("circuit_open", 7)]
    assert service.call(answer=ExceptionGroup("", refusals)).retry_after == 7
    mixed = ExceptionGroup("", [*refusals, KeyError()])
    assert service.call(answer=mixed).error is mixed
