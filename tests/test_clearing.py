"""`guard.clear()` and `clear_all()` leave nothing of one test to the next."""

import weakref
from contextlib import suppress

import pytest
import redis
from fastapi import FastAPI

from guardrail import Breaker, Dependency, Guard, Guardrail, RateLimit, ResponseCache, Rule
from guardrail._runtime import clearing, forks
from guardrail._runtime.summaries import read_servers
from guardrail.testing import clear_all
from tests.support.raw_requests import call_asgi
from tests.support.servers import UVICORN, free_port, serve
from tests.support.waiting import eventually

ONCE = RateLimit("1/hour", per="client")


@pytest.fixture(autouse=True)
def _only_this_tests_guards(monkeypatch):
    """Earlier tests' have joined servers, or name a Redis that is gone."""
    monkeypatch.setattr(forks, "_objects", weakref.WeakSet())
    monkeypatch.setattr(clearing.dependencies, "data", set())
    monkeypatch.setattr(clearing, "_cleared", None)


def test_counts_breakers_overrides_and_figures_are_forgotten(guarded):
    rules = {"/rate": Rule(rate_limit=ONCE), "/breaker": Rule(breaker=Breaker(error_count=1))}
    service = guarded(rules=rules, limits={"named": ONCE})
    named, targets = service.guard.limit("named"), ("/rate", "/breaker", "/opened")
    for _ in range(2):
        named.spend("key")
        assert [service.call(each, answer=500).status for each in targets] == [500] * 3
        service.guard.open("/opened")
        assert [service.call(each).status for each in targets] == [429, 503, 503]
        service.guard.clear()
        snapshot = service.guard.snapshot()
        assert not (snapshot.routes or snapshot.overrides or snapshot.transitions)


def test_cached_responses_are_forgotten(guarded):
    service = guarded(rules={"/": Rule(cache=ResponseCache(per="all", fresh_for="1h"))})

    def with_a_length(raw):
        raw["test.request"].response = [("Content-Length", "1")], b"x"

    for _ in range(2):
        replies = [service.call(answer=with_a_length) for _ in range(2)]
        assert [each.entered for each in replies] == [True, False]
        service.guard.clear()


def test_a_request_in_flight_neither_keeps_a_slot_nor_frees_anothers(guarded):
    service = guarded(max_concurrency=1)
    before = service.start()
    service.guard.clear()
    assert service.start().entered
    assert before.finish().status == 200
    assert service.call().status == 503


def test_clear_all_reaches_a_guard_that_a_middleware_built():
    app = FastAPI()
    app.add_middleware(Guardrail, default_rule=Rule(rate_limit=ONCE))
    app.get("/")(lambda: None)
    for _ in range(2):
        assert [call_asgi(app, "GET /").status for _ in range(2)] == [200, 429]
        clear_all()


def test_clear_all_forgets_a_dependencys_state():
    db = Dependency("db", breaker=Breaker(error_count=1))

    @db.protect(last_good="1h")
    def read(results=[1]):  # noqa: B006
        return results.pop()

    assert [read(), read(), db.snapshot().breaker.state] == [1, 1, "open"]
    db._binding.hold_off(0, 3600)
    clear_all()
    assert not any(db.snapshot().outcomes.values())
    with pytest.raises(IndexError):
        read()


def test_its_keys_in_redis_go_and_no_other_guards(host, redis_server):
    ours, other = (host(redis=redis_server.url, name=x, rate_limit=ONCE) for x in ("clr", "clr2"))
    assert other.call().status == 200
    for _ in range(2):
        assert [ours.call().status for _ in range(4)] == [200, 429, 429, 429]
        ours.guard.open("*", everywhere=True)
        client = weakref.ref(ours.guard._runtime.redis)
        ours.guard.clear()
        assert client() is None  # and so its threads end
        ours.guard._runtime.redis.catch_up()
    with redis.Redis.from_url(redis_server.url) as direct:
        assert direct.keys("guardrail:{clr2}:v1:rate:*")
        assert not direct.keys("guardrail:{clr}:v1:rate:*")


def test_keys_go_too_for_a_guard_that_is_built_afterwards_and_only_once(host, redis_server):
    options = {"redis": redis_server.url, "name": "factory", "rate_limit": ONCE}
    for _ in range(2):
        forks._objects.clear()  # as in a new run of the tests
        clear_all()
        assert [host(**options).call().status for _ in range(2)] == [200, 429]


def test_without_its_redis_it_forgets_its_own_counts_and_says_so(host, own_log):
    service = host(redis=f"redis://127.0.0.1:{free_port()}", name="shop", rate_limit=ONCE)
    assert [service.call().status for _ in range(2)] == [200, 429]
    service.guard.clear()
    assert service.call().status == 200
    assert "could not be cleared" in own_log.text


def real_app():
    """For a server. Its one route tries both ways to clear."""
    app, guard = FastAPI(), Guard.from_env()
    app.add_middleware(Guardrail, guard=guard)

    @app.get("/clear")
    def clear():
        for attempt in guard.clear, clear_all:
            with suppress(RuntimeError):
                attempt()
                return "cleared"
        return "refused"

    return app


def test_a_real_server_cannot_be_cleared_from_inside_or_through_redis(redis_server):
    env = {"GUARDRAIL_REDIS": redis_server.url, "GUARDRAIL_NAME": "real"}
    with serve(f"{UVICORN} --factory", f"{__name__}:real_app", env=env) as server:
        assert server.get("/clear").json() == "refused"
        guard = Guard(redis=redis_server.url, name="real")
        connection = guard._runtime.redis.store.connection
        eventually(lambda: any(x.summary for x in connection.__enter__().call(read_servers())))
        with pytest.raises(RuntimeError, match="a real server on"):
            guard.clear()
