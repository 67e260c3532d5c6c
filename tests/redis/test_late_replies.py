"""A request may go on, or end, before Redis has answered. What it spent is still settled."""

import asyncio

import pytest

from guardrail import RateLimit, Rule
from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually

OPTIONS = {
    "name": "shop",
    "limits": {"logins": RateLimit("5/hour", per="all", count_statuses=[401])},
    "rules": {"/login": Rule(limits="logins")},
}


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def left(server, host):
    """What is left in Redis, as another server finds it."""
    limit = host(redis=server.url, **OPTIONS).guard.limit("logins")
    return lambda: limit.usage().remaining


def note_operations(service, kind):
    connection, noted = service.guard._runtime.redis_store.connection, []

    def submit(operations, on_done, real=connection.submit):
        noted.extend(each for each in operations if each.call[:2] == ["rates.apply", kind])
        real(operations, on_done)

    connection.submit = submit
    return noted


@pytest.mark.parametrize("adapter", ["asyncio", "wsgi"])
def test_a_spend_that_redis_runs_late_is_refunded(server, host, left, adapter):
    service = host(adapter, redis=server.bare_url, **OPTIONS)
    spends, store = note_operations(service, "spend"), service.guard._runtime.redis_store

    def spend_during_a_pause():
        eventually(lambda: service.call("/login") and store.is_usable() and spends[-1].result)
        server.pause()
        assert service.call("/login").status == 200
        server.resume()
        return spends[-1].error and spends[-1].may_have_run

    eventually(spend_during_a_pause)
    eventually(lambda: spends[-1]._settled)
    eventually(lambda: left() == 5)


def test_a_refund_that_could_not_be_sent_goes_later(server, host, left):
    service = host(redis=server.url, **OPTIONS)
    request, store = service.start("/login"), service.guard._runtime.redis_store
    assert left() == 4
    server.client.config_set("requirepass", "locked")
    store.connection._batcher().disconnect()
    assert request.finish().status == 200
    assert store._settled_at  # something has failed
    server.client.config_set("requirepass", "")
    eventually(lambda: left() == 5)


def test_a_spend_whose_task_is_cancelled_is_refunded(server, host, left):
    async def main():
        task = asyncio.create_task(service.guard.limit("logins").aspend())
        while not spends:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    service = host(redis=server.url, **OPTIONS)
    spends = note_operations(service, "spend")
    server.pause()
    asyncio.run(main())
    server.resume()
    assert eventually(lambda: spends[0].result).decision.remaining == 4
    eventually(lambda: left() == 5)
