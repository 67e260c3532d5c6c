"""The primary changes, a name is slow to look up, or the worker itself is slow."""

import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
import redis

from guardrail import Cap, RateLimit, Rule
from guardrail._redis.script import Script
from guardrail.events import StoreFailed
from tests.cli.support import guardrail
from tests.support.failover import fail_over, with_a_cluster, with_sentinel
from tests.support.redis_servers import PATIENT, RedisServer, new_name
from tests.support.servers import GUNICORN, ROOT, UVICORN, serve
from tests.support.waiting import eventually

RULES = {"/a": Rule(rate_limit=RateLimit("1/hour", per="client"))}


@pytest.mark.parametrize(
    ("set_up", "end_primary"),
    [(with_sentinel, RedisServer.pause), (with_a_cluster, RedisServer.stop)],
    ids=["sentinel", "cluster"],
)
def test_a_real_failover_under_load_fails_no_request_and_limits_are_shared_again(
    set_up, end_primary
):
    with set_up() as setup:
        assert set(fail_over(setup, end_primary).statuses) == {200}
        assert setup.replica.keys("shop", "rate:")


@pytest.fixture
def name_server(monkeypatch):
    """Resolves "cache.test" to its `port` on loopback, once it `may_answer`."""

    def look_up(host, port, *rest, real=socket.getaddrinfo, **named):
        if host == "cache.test":
            look_up.may_answer.wait()
            host, port = "127.0.0.1", look_up.port
        return real(host, port, *rest, **named)

    look_up.may_answer = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    yield look_up
    look_up.may_answer.set()


@pytest.mark.parametrize("adapter", ["asyncio", "wsgi"])
def test_a_name_that_moves_to_a_new_primary_is_followed(name_server, host, adapter):
    with RedisServer() as old, RedisServer() as new:
        name_server.port = old.port
        name_server.may_answer.set()
        service = host(adapter, redis=f"redis://cache.test?{PATIENT}", name="shop", rules=RULES)
        assert service.call("/a").status == 200 and old.keys("shop", "rate:")
        name_server.port = new.port
        old.client.replicaof("127.0.0.1", new.port)
        clients = (f"10.0.{number // 256}.{number % 256}" for number in range(65536))
        eventually(lambda: service.call("/a", client=next(clients)) and new.keys("shop", "rate:"))


@pytest.mark.parametrize("adapter", ["asyncio", "trio", "wsgi"])
def test_no_request_waits_for_a_name_to_be_looked_up(name_server, redis_server, host, adapter):
    name_server.port, name = redis_server.port, new_name()
    service = host(adapter, redis="redis://cache.test", name=name, rules=RULES)
    assert [service.call("/a").status for _ in range(2)] == [200, 429]
    name_server.may_answer.set()
    eventually(lambda: redis_server.keys(name, "servers"))


@pytest.mark.parametrize(
    ("command", "app"),
    [(f"{GUNICORN} -k gevent", "wsgi"), (f"{GUNICORN} --threads 16", "wsgi"), (UVICORN, "asgi")],
    ids=["gevent", "threads", "asyncio"],
)
def test_a_busy_worker_does_not_blame_redis(redis_server, host, command, app):
    name, app = new_name(), f"tests.rate_limit.apps:{app}"
    rules = {"/fifty": Rule(rate_limit=RateLimit("50/hour", per="all"))}
    elsewhere = host(redis=redis_server.url, name=name, rules=rules)
    assert {elsewhere.call("/fifty").status for _ in range(50)} == {200}
    env = {"REDIS_URL": redis_server.bare_url, "NAME": name}
    with serve(command, app, env) as server, ThreadPoolExecutor(24) as pool:
        server.get("/")
        eventually(lambda: redis_server.client.zcard(f"guardrail:{{{name}}}:v1:servers") == 2)
        answers = list(pool.map(server.get, ["/busy", "/busy", "/fifty"] * 20))
        assert [each.status_code for each in answers] == [200, 200, 429] * 20
        assert "Redis cannot be used" not in server.log()


@pytest.mark.parametrize("adapter", ["asyncio", "wsgi"])
def test_concurrent_requests_share_round_trips_and_stay_exact(host, adapter, monkeypatch):
    def command(script, batch, with_source, real=Script.command):
        batches.append(sum(each.call[0] == "rates.apply" for each in batch))
        return real(script, batch, with_source)

    async def all_at_once():
        async with anyio.create_task_group() as tasks:
            for request in requests:
                tasks.start_soon(service._run_asgi, request)

    batches, limit = [], RateLimit("30/hour", per="all")
    with RedisServer() as server:
        service = host(adapter, redis=server.url, name="shop", rate_limit=limit)
        service.call()
        monkeypatch.setattr(Script, "command", command)
        requests = [service._request("/", 200) for _ in range(40)]
        for request in requests:
            request.may_answer.set()
        if adapter == "asyncio":
            monkeypatch.setattr(anyio.to_thread, "run_sync", None)
            service._portal.call(all_at_once)
        else:
            server.pause()
            with ThreadPoolExecutor(40) as pool:
                pool.map(service._run_wsgi, requests)
                queue = service.guard._runtime.redis.store.connection._batcher()._queue
                eventually(
                    lambda: (
                        sum(op.call[0] == "rates.apply" for op in list(queue)) + sum(batches) == 40
                    )
                )
                server.resume()
    assert sorted(each.status for each in requests) == [200] * 29 + [429] * 11
    assert len([size for size in batches if size]) <= 2


def test_a_flood_over_its_limit_is_refused_without_asking_until_a_reset(
    redis_server, host, monkeypatch
):
    monkeypatch.setattr("guardrail._rate_limit.in_redis._REMEMBERED_FOR", 600)
    limits, rules = {"api": RateLimit("1/hour", per="client")}, {"/*": Rule(limits="api")}
    name = new_name()
    service = host(redis=redis_server.url, name=name, limits=limits, rules=rules)
    assert [service.call().status for _ in range(3)] == [200, 429, 429]
    redis_server.client.delete(*redis_server.keys(name, "rate:"))  # Redis would now allow it
    assert {service.call().status for _ in range(20)} == {429}
    assert 3500 < service.call().retry_after <= 3600
    assert service.call(client="192.0.2.2").status == 200
    service.guard.limit("api").reset("192.0.2.1")
    assert service.call().status == 200


def test_the_documented_acl_allows_all_that_is_used_and_no_more(host):
    page = Path(ROOT, "docs/redis.md").read_text()
    acl = re.search(r"ACL SETUSER (.*?)```", page, re.S)[1].split()
    rules = {**RULES, "/b": Rule(max_concurrency=Cap(1, scope="cluster"), max_queueing_time=60)}
    with RedisServer() as server:
        server.client.execute_command("ACL", "SETUSER", *acl)
        url, events = f"redis://shop:PASSWORD@127.0.0.1:{server.port}/1?{PATIENT}", []
        options = {"redis": url, "name": "shop", "rules": rules, "on_event": events.append}
        first, second = host("asyncio", **options), host(**options)
        own = redis.Redis("127.0.0.1", server.port, db=1)
        own.zadd("guardrail:{shop}:v1:servers", {"long gone": time.time() - 3600})
        assert [each.call("/a").status for each in (first, second)] == [200, 429]
        running, waiter = first.start("/b"), second.start("/b")
        eventually(lambda: server.client.pubsub_channels())
        eventually(lambda: "cmdstat_zscore" in server.client.info("commandstats"))
        running.finish()
        eventually(lambda: waiter.entered)
        where = "--redis", url, "--name", "shop"
        eventually(lambda: own.keys("*:limits"))
        guardrail("limit", "reset", "/a", "192.0.2.1", *where)
        guardrail("open", "/c", *where)
        guardrail("status", *where)
        stats = server.client.info("commandstats")
        own.close()
        used = {name.removeprefix("cmdstat_") for name in stats}
        assert {each[1:] for each in acl if each.startswith("+")} <= used
        denied = {each["object"] for each in server.client.acl_log()}
        assert denied <= {"client|setinfo"}  # redis-py goes on without it
    assert not any(isinstance(each, StoreFailed) for each in events)
