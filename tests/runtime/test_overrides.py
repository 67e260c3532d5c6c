import pytest

from guardrail import Breaker, ConfigError, Guard, Rule, WSGIGuardrail
from guardrail._routing.overrides import make_override
from tests.support.waiting import eventually

FALLBACK = {"json": [], "status": 200}


def test_an_opened_route_is_refused_until_its_time_is_up(guarded):
    service = guarded()
    service.guard.open("get /reports/<id>", for_="1m")
    refused = service.call("/reports/7")
    assert (refused.status, refused.reason) == (503, "circuit_open")
    assert refused.retry_after >= 60
    assert service.call("/products").status == 200
    assert service.guard.snapshot().routes["GET /reports/<id>"].forced == "open"

    service.clock.advance(60)
    assert service.call("/reports/7").status == 200
    snapshot = service.guard.snapshot()
    assert snapshot.overrides == ()
    assert not any(route.forced for route in snapshot.routes.values())


def test_an_opened_route_answers_with_its_fallback(guarded):
    service = guarded(rules={"/a": Rule(fallback=FALLBACK)})
    service.guard.open("/a")
    assert (service.call("/a").status, service.call("/a").json()) == (200, [])


def test_opening_the_whole_app_spares_health_checks_and_what_is_exempt_or_closed(guarded):
    service = guarded(rules={"/admin": Rule(exempt=True)})
    service.guard.close("/checkout")
    service.guard.open("*")
    statuses = [service.call(path).status for path in ("/a", "/healthz", "/admin", "/checkout")]
    assert statuses == [503, 200, 200, 200]


def test_a_closed_breaker_stays_closed_and_then_judges_afresh(guarded):
    service = guarded(rules={"/a": Rule(breaker=Breaker(error_count=2))})
    assert [service.call("/a", 500).status for _ in range(3)] == [500, 500, 503]
    service.guard.close("/a", for_=5)
    assert service.guard.snapshot().transitions[-1].cause == "manual"
    assert {service.call("/a", 500).status for _ in range(5)} == {500}
    service.clock.advance(5)
    assert [service.call("/a", 500).status for _ in range(3)] == [500, 500, 503]


def test_reset_closes_only_the_breakers_that_it_names(guarded):
    service = guarded(breaker=Breaker(error_count=1), rules={"/a": Rule(), "/b": Rule()})
    service.call("/a", 500), service.call("/b", 500)
    service.guard.reset("/a")
    assert [service.call(path).status for path in ("/a", "/b")] == [200, 503]


@pytest.mark.parametrize(
    ("route", "left"),
    [
        ("get /admin/<n>", ["/admin/*", "/b", "dependency:pay"]),
        ("/admin/{n}", ["/admin/*", "/b", "dependency:pay"]),
        ("POST /admin/{n}", ["GET /admin/{id}", "/admin/*", "/b", "dependency:pay"]),
        ("/admin/*", ["/b", "dependency:pay"]),
        ("dependency:pay", ["GET /admin/{id}", "/admin/*", "/b"]),
        ("*", []),
    ],
)
def test_reset_drops_the_overrides_at_and_below_its_route(route, left):
    guard = Guard()
    for each in "GET /admin/{id}", "/admin/*", "/b", "dependency:pay":
        guard.open(each)
    guard.reset(route)
    assert [override.route for override in guard.snapshot().overrides] == left


def test_a_raised_cap_admits_waiters_and_keeps_the_rules_other_settings(guarded):
    service = guarded(rules={"/a": Rule(max_concurrency=1, max_queueing_time=60)})
    service.start("/a")
    second = service.start("/a")
    service.guard.set("/a", max_concurrency=2)
    eventually(lambda: second.entered)
    third = service.start("/a")
    assert (third.entered, third.done) == (False, False)


def test_a_lowered_cap_counts_what_is_running(guarded):
    service = guarded(max_concurrency=5)
    first, second = service.start(), service.start()
    service.guard.set("*", max_concurrency=1)
    assert first.finish().status == 200
    assert service.call().reason == "concurrency"
    second.finish()
    assert service.call().status == 200


def test_an_earlier_setting_holds_again_after_a_later_one(guarded):
    service = guarded(rules={"/a": Rule(max_concurrency=9)})
    service.call("/a")
    service.guard.set("/a", max_concurrency=4)
    service.guard.set("/a", max_concurrency=2, for_="10m")
    assert service.guard.snapshot().routes["/a"].max_concurrency == 2
    service.clock.advance(600)
    assert service.guard.snapshot().routes["/a"].max_concurrency == 4


def test_a_rate_limit_can_be_put_on_an_exempt_route(guarded):
    service = guarded(rules={"/a": Rule(exempt=True)})
    service.guard.set("/a", rate_limit={"rate": "1/hour", "per": "all"})
    assert [service.call("/a").status for _ in range(2)] == [200, 429]


def test_the_log_tells_when_an_override_begins_and_ends(guarded, own_log):
    service = guarded()
    service.guard.set("/a", max_concurrency=4, for_=30)
    service.clock.advance(30)
    service.call()
    assert own_log.messages == [
        "override in force for 30 s: set '/a' max_concurrency=4",
        "override ended: set '/a' max_concurrency=4",
    ]


@pytest.mark.parametrize(
    ("route", "settings", "message"),
    [
        ("reports", {"max_concurrency": 1}, "route: 'reports' is not a pattern"),
        (None, {"max_concurrency": 1}, "route: None is not a route"),
        ("dependency:", {"max_concurrency": 1}, "is not a route"),
        ("/a", {}, "nothing to set"),
        ("/a", {"max_concurency": 1}, "did you mean 'max_concurrency'"),
        ("/a", {"max_concurrency": 0}, "max_concurrency: 0"),
        ("/a", {"max_concurrency": 1, "for_": "soon"}, "for: 'soon' is not a duration"),
        ("/a", {"breaker": Breaker()}, "as in a rules file"),
        ("*", {"exempt": True}, 'use mode="off"'),
        ("/a", {"fallback": {"body": "x" * 40_000}}, "too many overrides"),
    ],
)
def test_a_bad_override_is_refused_and_changes_nothing(route, settings, message):
    guard = Guard()
    with pytest.raises(ConfigError, match=message):
        guard.set(route, **settings)
    assert guard.snapshot().overrides == ()


def test_what_wsgi_cannot_do_is_refused_or_else_logged(caplog):
    guard = WSGIGuardrail(lambda environ, start_response: []).guard
    with pytest.raises(ConfigError, match="a WSGI handler cannot be cancelled"):
        guard.set("/a", response_timeout=1)

    from_outside = make_override(0, "/a", "set", settings={"response_timeout": 1})
    guard._runtime.overrides.apply(0, from_outside)
    guard.snapshot()
    assert "part of that override has no effect" in caplog.text


def test_a_waiter_does_not_enter_a_route_that_was_opened_meanwhile(guarded):
    service = guarded(max_concurrency=1, max_queueing_time=30)
    running, waiting = service.start("/reports"), service.start("/reports")
    service.guard.open("*", for_=60)
    running.finish()
    assert (waiting.result().reason, waiting.entered) == ("circuit_open", False)
    assert service.guard.snapshot().caps["*"].in_flight == 0


@pytest.mark.parametrize(
    ("reset", "opened", "is_dropped"),
    [
        ("GET /reports/{id}", "GET /reports/7", True),
        ("GET /reports/{id}", "HEAD /reports/{id:int}", True),
        ("/reports/{id:int}", "GET /reports/7", True),
        ("/reports/{id}/*", "/reports/7/pages/1", True),
        ("/files/{name:path}", "/files/a/b", True),
        ("/files/{name:path}", "/files/*", False),
        ("/reports/{id:int}", "/reports/latest", False),
        ("GET /reports/{id}", "/reports/7", False),
        ("/reports/{id}", "/reports/*", False),
        ("/reports/{id}", "/reports/7/pages", False),
        ("/reports/7", "/reports/{id}", False),
    ],
)
def test_reset_drops_the_overrides_that_its_pattern_includes(reset, opened, is_dropped):
    guard = Guard()
    guard.open(opened)
    guard.reset(reset)
    assert len(guard.snapshot().overrides) == (0 if is_dropped else 1)
