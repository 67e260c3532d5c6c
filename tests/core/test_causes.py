"""What `RequestRefused` says of a refusal, and the facts in log records."""

import pickle

import pytest

from guardrail import Breaker, Cap, Dependency, RateLimit, Refused, Rule
from guardrail.events import RequestRefused

SECRET = {"X-Key": "sk-secret"}


def why(events):
    (event,) = (each for each in events if isinstance(each, RequestRefused))
    return event.rule, event.limit, event.key


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_concurrency": 1}, ("1 at once", "192.0.2.1")),
        ({"max_concurrency": 1, "max_queueing_time": "1ms"}, ("1 at once", "192.0.2.1")),
        (
            {"max_concurrency": Cap(1, per="header:X-Key")},
            ("1 at once for each x-key", "192.0.2.1"),
        ),
        ({"max_concurrency": Cap(1, per=lambda request: 7)}, ("1 at once for each key", "7")),
        (
            {"rate_limit": RateLimit("1/hour", per="header:X-Key")},
            ("1/hour for each x-key", "192.0.2.1"),
        ),
        (
            {"rate_limit": RateLimit("1/5s", per=lambda request: "ann")},
            ("1/5 seconds for each key", "ann"),
        ),
        ({"limits": "named"}, ("named", "192.0.2.1")),
    ],
)
def test_it_names_the_rule_that_refused_and_never_a_headers_value(
    guarded, own_log, settings, expected
):
    events, roomy = [], Rule(max_concurrency=9, rate_limit=RateLimit("9/hour", per="all"))
    limits = {"named": RateLimit("1/hour", per="header:X-Key")}
    rules = {"/api/*": Rule(**settings), "/api/items/{id}": roomy}
    service = guarded(rules=rules, limits=limits, on_event=events.append)
    service.start("POST /api/items/1", headers=SECRET)
    service.call("POST /api/items/2", headers=SECRET)
    assert why(events) == ("/api/*", *expected)
    assert (events[0].method, events[0].path) == ("POST", "/api/items/2")
    assert "sk-secret" not in repr(events) + own_log.text + repr(service.guard.snapshot())


def test_a_breaker_is_its_givers_and_an_override_its_own(guarded):
    service = guarded(
        breaker=Breaker(error_count=1), rules={"/a/b": Rule()}, on_event=(events := []).append
    )
    service.call("/a/b", 500), service.call("/a/b")
    assert why(events) == ("*", None, "192.0.2.1")
    events.clear()
    service.guard.open("/a/*")
    service.call("/a/b")
    assert why(events)[0] == "/a/*"


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_a_handlers_key_comes_as_it_was_given_and_goes_no_further(guarded, mode):
    service = guarded(
        limits={"api": RateLimit("1/hour", mode=mode)}, on_event=(events := []).append
    )
    api = service.guard.limit("api")
    for _ in range(2):
        service.call(answer=lambda request: api.spend(("acme", 7)))
    assert why(events) == (None, "api", ("acme", 7))
    if mode == "enforce":
        with pytest.raises(Refused) as caught:
            api.spend(("acme", 7))
        assert b"acme" not in pickle.dumps(caught.value)


def test_a_dependencys_refusal_has_no_request(guarded):
    service, db = guarded(on_event=(events := []).append), Dependency("db", rate_limit="1/hour")
    for _ in range(2):
        service.call(answer=lambda request: db.protect(bool)())
    assert (*why(events), events[0].path) == ("dependency:db", "1/hour", None, None)


def test_log_records_carry_their_facts_as_fields(guarded, own_log):
    service = guarded(breaker=Breaker(error_count=1))
    service.call(answer=500)
    service.guard.set("/a", max_concurrency=2)
    opened, overridden = own_log.records
    assert (opened.guardrail_event, opened.route, opened.new, opened.failures) == (
        "BreakerChanged",
        "(other)",
        "open",
        1,
    )
    assert (overridden.route, overridden.action, overridden.settings) == (
        "/a",
        "set",
        {"max_concurrency": 2},
    )
