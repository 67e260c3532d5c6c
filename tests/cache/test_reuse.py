"""A 200 is reused while it is fresh, and then stands in for errors and refusals."""

import asyncio
import gc
import tracemalloc

import pytest

from guardrail import (
    Breaker,
    ConfigError,
    Fallback,
    Guard,
    Guardrail,
    RateLimit,
    Refused,
    ResponseCache,
    Rule,
    mark_failure,
)
from guardrail._core.pools import ServerPool
from guardrail._rules.settings import Settings
from guardrail.metrics import exposition
from tests.cache.support import cached, results, says, start
from tests.support.operating import Scrape
from tests.support.raw_requests import call_asgi


def test_it_is_reused_for_so_long(guarded):
    service = guarded(**cached(fresh_for=5))
    service.call(answer=says("one"))
    service.clock.advance(4.5)
    hit = service.call(answer=says("two"))
    assert (hit.body, hit.headers["age"], hit.reason) == (b"one", "4", None)
    service.clock.advance(0.5)
    assert service.call(answer=says("two")).body == b"two"
    [route] = service.guard.snapshot().routes.values()
    assert (route.outcomes["success"], route.in_flight, route.cache["hit"]) == (3, 0, 1)


@pytest.mark.parametrize(
    "answer",
    [
        says("", 404),
        says("", 302),
        says("", Cache_Control="max-age=0"),
        says("", Cache_Control="max-age=60", Age="60"),
        says("", Cache_Control="no-cache"),
        says("", Expires="0"),
        says("", Expires="Thu, 01 Jan 2015 00:00:00 GMT"),
        says("x" * (2**20 + 1)),
        lambda raw: mark_failure(raw) or says("")(raw),
    ],
)
def test_these_are_not(guarded, answer):
    service = guarded(**cached(fresh_for=5))
    assert all(service.call(answer=answer).entered for _ in range(2))


def test_a_write_that_works_ends_its_paths_responses_and_those_being_made(guarded):
    service = guarded(**cached(fresh_for=5))
    for path in "/a", "/b":
        service.call(path, says("old"))
    service.call("PUT /b", 403), service.call("PUT /a")
    began_before = start(service, "/a")
    service.call("PUT /a")
    began_before.finish(says("old"))
    assert [service.call(path, says("new")).body for path in ("/a", "/b")] == [b"new", b"old"]


def test_rate_limits_apply_first_and_each_client_sees_its_own(guarded):
    limit = RateLimit("3/hour", per="client")
    service = guarded(**cached(fresh_for=5, stale_for=60), rate_limit=limit)
    left = [service.call(answer=says("one")).headers["x-ratelimit-remaining"] for _ in range(2)]
    service.clock.advance(6)
    service.guard.open("*")
    stale, refused, other = service.call(), service.call(), service.call(client="192.0.2.2")
    assert [*left, stale.headers["x-ratelimit-remaining"]] == ["2", "1", "0"]
    assert (stale.body, refused.status, other.headers["x-ratelimit-remaining"]) == (
        b"one",
        429,
        "2",
    )


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (500, "error"),
        (503, "error"),
        (KeyError(), "error"),
        (Refused("concurrency", 1), "concurrency"),
    ],
)
def test_a_stale_one_stands_in_for_so_long(guarded, trouble, reason):
    rule = {"fallback": Fallback(json=[], status=200, on_error=True)}
    service = guarded(**cached(fresh_for=1, stale_for=60, rule=rule))
    service.call(answer=says("one"))
    service.clock.advance(61)
    stale = service.call(answer=trouble)
    assert (stale.status, stale.body, stale.error) == (200, b"one", None)
    assert (stale.reason, stale.headers["age"]) == (reason, "61")
    service.clock.advance(1)
    assert service.call(answer=trouble).body == b"[]"


def test_the_breaker_sees_each_failure_and_no_hit_is_its_probe(guarded, caplog):
    breaker = Breaker(error_count=2, probes=1)
    service = guarded(**cached(fresh_for=15, stale_for=600, rule={"breaker": breaker}))
    service.call(answer=says("one"))
    service.clock.advance(15)
    service.call("/fresh", says("fresh"))
    replies = [service.call(answer=KeyError("lost"), client=f"192.0.2.{n}") for n in range(3)]
    assert [(each.body, each.reason) for each in replies] == [
        *[(b"one", "error")] * 2,
        (b"one", "circuit_open"),
    ]
    assert caplog.text.count("KeyError: 'lost'") == 2
    service.clock.advance(11)
    assert service.call("/fresh").body == b"fresh"
    assert service.call(answer=500).entered
    assert service.call("/unknown").status == 503


@pytest.mark.parametrize(
    "last", [says("", 404), says("", 403), says("two", Cache_Control="must-revalidate")]
)
def test_what_is_gone_or_must_be_checked_does_not_stand_in(guarded, last):
    service = guarded(**cached(stale_for=60))
    service.call(answer=says("one")), service.call(answer=last)
    assert service.call(answer=500).status == 500


@pytest.mark.parametrize("odd", [says("", 422), says("two", Set_Cookie="a=1")])
def test_one_odd_request_does_not_take_it_from_the_others(guarded, odd):
    service = guarded(**cached(stale_for=60))
    service.call(answer=says("one")), service.call(answer=odd)
    assert service.call(answer=500).body == b"one"


@pytest.mark.parametrize("guarded", ["wsgi"], indirect=True)
def test_the_last_threads_get_it_in_place_of_a_long_wait(guarded):
    service = guarded(**cached(stale_for=60))
    service.call(answer=says("one"))
    service.guard._runtime.context.pool = ServerPool("threads", lambda: 4)
    start(service)
    service.clock.advance(1)
    assert [start(service).done for _ in range(4)] == [False, False, True, True]


def test_those_that_wait_for_a_leader_that_fails_get_the_stale_one(guarded):
    service = guarded(**cached(stale_for=60))
    service.call(answer=says("one"))
    requests = [start(service) for _ in range(3)]
    requests[0].finish(500)
    assert {(each.result().body, each.reason) for each in requests} == {(b"one", "error")}
    assert [each.entered for each in requests] == [True, False, False]


def test_it_stands_in_for_a_response_timeout():
    async def app(scope, receive, send):
        await asyncio.sleep(delays.pop())
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"one"})

    delays, guard = [60, 0], Guard(**cached(stale_for=60))
    assert call_asgi(Guardrail(app, guard=guard), "GET /").status == 200
    guard.set("/{path:path}", response_timeout="1ms")
    reply = call_asgi(Guardrail(app, guard=guard), "GET /")
    assert (reply.status, reply.headers["guardrail-reason"]) == (200, "response_timeout")


def test_on_trial_it_counts_what_it_would_do(guarded):
    service = guarded(**cached(fresh_for=5, stale_for=60, rule={"mode": "shadow"}))
    first, second = start(service), start(service)
    assert first.finish(says("one")).entered and second.finish().entered
    assert service.call(answer=says("two")).body == b"two"
    service.clock.advance(6)
    assert service.call(answer=500).status == 500
    assert results(service) == {"miss": 1, "coalesced": 1, "hit": 1, "stale": 1}
    assert Scrape(exposition(service.guard)).total("cache_total", mode="shadow", result="hit") == 1


def test_responses_outlive_a_reload_unless_per_changes(guarded):
    service = guarded(**cached(fresh_for=5))

    def reload(**options):
        service.guard._runtime.reconfigure(Settings.read(cached(**options)))

    service.call(answer=says("one"))
    service.clock.advance(6)
    reload(fresh_for=10)
    assert not service.call().entered
    reload(fresh_for=10, per="client")
    assert service.call().entered


def test_a_narrower_rule_can_turn_it_off(guarded):
    rules = {"/*": Rule(cache=ResponseCache(per="all", fresh_for=5)), "/me": Rule(cache=False)}
    service = guarded(rules=rules)
    paths = "/a", "/a", "/me", "/me"
    assert [service.call(path, says("")).entered for path in paths] == [True, False, True, True]


@pytest.mark.parametrize("guarded", ["wsgi"], indirect=True)
@pytest.mark.parametrize(("path", "body"), [(1, 1), (3000, 1), (1, 30_000)])
def test_its_memory_is_bounded(guarded, path, body):
    service = guarded(**cached(fresh_for=60, max_size="256KiB"))
    service.call()
    tracemalloc.start()
    try:
        for number in range(600):
            service.call(f"/{'a' * (300 + path)}{number}", says("x" * body))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1.2 * 2**18
    finally:
        tracemalloc.stop()
    assert not service.call(f"/{'a' * (300 + path)}599").entered


@pytest.mark.parametrize(
    ("cache", "problem"),
    [
        ({"fresh_for": 1}, "per: say who may share a response"),
        ({"per": "all", "max_size": "lots"}, "max_size: 'lots' is not a size"),
        ({"per": "function:user"}, "there is no function named 'user'"),
    ],
)
def test_a_mistake_is_named(cache, problem):
    with pytest.raises(ConfigError, match=problem):
        Guard(rules={"/": {"cache": cache}})
