"""News comes through a channel, so a worker that has nothing to say sends nothing."""

import pytest

from guardrail import Cap
from guardrail._runtime import redis as client
from guardrail._runtime import summaries
from guardrail._shared.status import FleetRecord
from guardrail.cluster import broadcast
from tests.support.redis_servers import PATIENT, RedisServer
from tests.support.waiting import eventually


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "_POLL_EVERY", 0.005)
    monkeypatch.setattr(summaries, "_EVERY", 0.0)
    monkeypatch.setattr(summaries, "_MOST_TIME", 1.0)
    with RedisServer() as server:
        yield server


def calls_in_ticks(server, service, ticks=20):
    def calls():
        return server.client.info("commandstats")["cmdstat_evalsha"]["calls"]

    redis, before = service.guard._runtime.redis, calls()
    for _ in range(ticks):
        eventually(lambda last=redis._poll_at: redis._poll_at != last)
    return calls() - before


def test_an_idle_server_sends_only_heartbeats_and_still_hears_news(server, host, monkeypatch):
    monkeypatch.setattr(client, "HEARTBEAT_EVERY", 3600)
    service = host(redis=server.url, name="shop", max_concurrency=Cap(5, scope="cluster"))
    record = service.guard._runtime.store.record(FleetRecord, "")

    def summary():
        return server.client.hget("guardrail:{shop}:v1:summaries", record.id)

    service.call()
    eventually(lambda: summary() and calls_in_ticks(server, service) == 0)
    before = summary()
    service.call()
    eventually(lambda: summary() != before)

    eventually(lambda: calls_in_ticks(server, service) == 0)
    broadcast(server.url, "shop", "/a", "open")
    eventually(lambda: service.guard.snapshot().overrides)

    eventually(lambda: calls_in_ticks(server, service) == 0)
    server.client.flushall()
    record.published_at -= 3600
    eventually(summary)

    host(redis=server.url, name="shop").call()
    eventually(lambda: record.servers == 2)


def test_without_channels_it_says_so_once_and_polls(server, host, caplog, monkeypatch):
    monkeypatch.setattr(client, "_POLL_WITHOUT_CHANNELS_EVERY", 0.05)
    acl = "ACL SETUSER shop on >PASSWORD ~guardrail:* resetchannels +@all"
    server.client.execute_command(*acl.split())
    url, events = f"redis://shop:PASSWORD@127.0.0.1:{server.port}?{PATIENT}", []
    cap = {"max_concurrency": Cap(1, scope="cluster"), "max_queueing_time": 60}
    service = host(redis=url, name="shop", on_event=events.append, **cap)
    running, waiter = service.start(), service.start()
    eventually(lambda: "no channels" in caplog.text)
    connections = server.client.info("stats")["total_connections_received"]
    running.finish()
    eventually(lambda: waiter.entered)
    calls_in_ticks(server, service)
    assert server.client.info("stats")["total_connections_received"] == connections
    broadcast(url, "shop", "/a", "open")
    eventually(lambda: service.guard.snapshot().overrides)
    assert caplog.text.count("no channels") == 1 and not events
