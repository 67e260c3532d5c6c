"""`guardrail status --redis`: every server of one name."""

import time

import pytest

from guardrail import Cap, Rule
from guardrail._runtime import summaries
from guardrail._shared.status import FleetRecord
from guardrail.cli import fleet as fleet_module
from tests.cli.support import as_json, guardrail
from tests.support.redis_servers import new_name
from tests.support.servers import free_port
from tests.support.waiting import eventually

RULES = {"/chat": Rule(max_concurrency=Cap(2, scope="cluster")), "/own": Rule(max_concurrency=3)}


@pytest.fixture
def fleet(redis_server, host, monkeypatch):
    monkeypatch.setattr(summaries, "_EVERY", 0.0)
    monkeypatch.setattr(fleet_module, "GONE_AFTER", 60)  # not by a busy machine
    name = new_name()
    hosts = [host(redis=redis_server.url, name=name, rules=RULES) for _ in range(2)]
    return hosts, ("--redis", redis_server.url, "--name", name)


def test_it_adds_the_servers_up_and_counts_a_cluster_cap_once(fleet, redis_server):
    hosts, where = fleet
    assert "one appears with its first request" in guardrail("status", *where, code=1).stderr
    for each in hosts:
        each.start("/chat"), each.call("/own")
    hosts[0].call("/chat")
    eventually(lambda: redis_server.keys(where[-1], "summaries"))
    expected = (
        "1 concurrency",
        "2 of 2 taken, 0 queued; one cap for all",
        "0 of 6 taken",
        "2 servers",
    )
    eventually(lambda: all(each in guardrail("status", *where).stdout for each in expected))
    assert as_json("status", *where)["total"]["routes"]["/own"]["outcomes"]["success"] == 2


def test_it_says_who_has_applied_an_override_and_who_has_gone(fleet, redis_server):
    hosts, where = fleet
    hosts[1].guard._runtime.redis._follower.follow = lambda *_: None
    for each in hosts:
        each.call("/own")
    eventually(lambda: redis_server.keys(where[-1], "summaries"))
    eventually(
        lambda: sum("/own" in s["routes"] for s in as_json("status", *where)["servers"]) == 2
    )
    assert "did you mean '/own'" in guardrail("open", "/onw", "--for", "1h", *where).stderr
    hosts[1].guard.set("/own", max_concurrency=1)
    expected = "applied by 1 of 2 servers, not by", "max_concurrency = 1, until reset; on"
    eventually(lambda: all(each in guardrail("status", *where).stdout for each in expected))

    runtime = hosts[1].guard._runtime
    runtime.redis._poll = lambda *_: None
    (key,), server = (
        redis_server.keys(where[-1], "servers"),
        runtime.store.record(FleetRecord, "").id,
    )

    def is_shown_as_gone():
        redis_server.client.zadd(key, {server: time.time() - 180})
        report = guardrail("status", *where).stdout
        return "gone; last heard of 3 min ago" in report and "applied by 1 of 1 server" in report

    eventually(is_shown_as_gone)


def test_a_summary_stays_small_and_loses_no_count(host, monkeypatch):
    monkeypatch.setattr(summaries, "_MOST_ROUTES", 5)
    service = host(rules={f"/{number}": Rule(max_concurrency=1) for number in range(20)})
    for number in [*range(20), 7]:
        service.call(f"/{number}")
    summary = summaries.Summary("web", service.guard.snapshot())
    routes = summaries._decoded(summaries._encoded(summary)).snapshot.routes
    assert len(routes) == 6 and "/7" in routes
    assert sum(each.outcomes["success"] for each in routes.values()) == 21


def test_a_redis_that_is_down_is_a_plain_error():
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    error = guardrail("status", "--redis", url, "--name", "shop", code=1).stderr
    assert "Redis cannot be used" in error and "hunter2" not in error
    assert "--redis with --name" in guardrail("status", "--redis", url, code=2).stderr
