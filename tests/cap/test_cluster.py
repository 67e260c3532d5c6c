"""Caps that hosts share, as leases in a real Redis."""

import subprocess
import sys
import time

import pytest

from guardrail import Cap, ConfigError, Dependency, Guard, RateLimit, Refused, Rule
from guardrail._cap import leases as _leases
from guardrail._runtime import redis_store as _store
from guardrail._runtime.serving import serving
from guardrail._shared.status import FleetRecord
from tests.support.redis_servers import RedisServer, new_name
from tests.support.servers import ROOT
from tests.support.waiting import eventually

QUEUE = {"max_queueing_time": 60, "max_queue_size": 10}


def cluster(limit, **options):
    return Cap(limit, scope="cluster", **options)


@pytest.fixture
def hosts(redis_server, host):
    """Three, one for each adapter."""

    def build(url=redis_server.url, **options):
        options |= {"redis": url, "name": new_name()}
        return [host(adapter, **options) for adapter in ("asyncio", "wsgi", "trio")]

    return build


def leases(server, service, kind="leases"):
    """When each expires, on all caps."""
    keys = server.keys(service.guard.snapshot().name, f"{kind}:")
    return {(k, id): at for k in keys for id, at in server.client.zrange(k, 0, -1, withscores=True)}


def fleet_record(runtime):
    return runtime.store.record(FleetRecord, "")


def wait_in_line(service, target="/", **details):
    request = service.start(target, **details)
    assert not (request.entered or request.done)
    return request


def test_three_hosts_hold_the_cap_between_them_and_leave_nothing(hosts, redis_server):
    fleet = hosts(max_concurrency=cluster(2))
    first, second = fleet[0].start(), fleet[1].start()
    assert [each.call().reason for each in fleet] == ["concurrency"] * 3
    caps = [each.guard.snapshot().caps["*"] for each in fleet]
    assert [(cap.in_flight, cap.queued) for cap in caps] == [(1, 0), (1, 0), (0, 0)]
    assert {(cap.limit, cap.scope) for cap in caps} == {(2, "cluster")}
    first.finish(), second.finish()
    eventually(lambda: not leases(redis_server, fleet[0]))


def test_a_client_that_asks_again_at_once_finds_its_slot_free(hosts, monkeypatch):
    monkeypatch.setattr("guardrail._cap.cluster._HANDOVER", 20)  # for a busy machine
    fleet = hosts(max_concurrency=cluster(1, per="client"))
    assert {each.call().status for each in fleet * 20} == {200}


def test_each_key_has_its_own_slots(hosts, redis_server):
    fleet = hosts(max_concurrency=[cluster(3), cluster(1, per="header:X-Key")])
    fleet[0].start(headers={"X-Key": "private"})
    refused = fleet[1].call(headers={"X-Key": "private"})
    assert (refused.status, refused.reason) == (429, "client_concurrency")
    assert fleet[1].call(headers={"X-Key": "other"}).status == 200
    assert b"private" not in b"".join(key for key, _ in leases(redis_server, fleet[0]))


def test_waiters_are_told_in_order_across_hosts_and_need_not_ask(hosts, monkeypatch):
    monkeypatch.setattr(_leases, "_RENEW_WAITERS_EVERY", 3600)
    monkeypatch.setattr(_leases, "_RENEW_EVERY", 3600)
    monkeypatch.setattr(_leases, "LIFETIME", 7200)
    rules = {"/urgent": Rule(priority="high")}
    fleet = hosts(max_concurrency=cluster(1), rules=rules, **QUEUE)
    running = fleet[0].start()
    line = [wait_in_line(fleet[number]) for number in (1, 2, 0, 2, 1)]
    line.insert(0, wait_in_line(fleet[2], "/urgent"))
    cap = fleet[2].guard.snapshot().caps["*"]
    assert (cap.in_flight, cap.queued) == (0, 3)
    for number, request in enumerate(line):
        assert running.finish().status == 200
        eventually(lambda request=request: request.entered)
        assert not any(each.entered for each in line[number + 1 :])
        running = request
    assert [each.guard.snapshot().queued for each in fleet] == [0, 0, 0]


def test_a_full_queue_refuses_or_displaces_a_lower_priority(hosts):
    rules = {"/low": Rule(priority="low"), "/hasty": Rule(max_queueing_time="20ms")}
    fleet = hosts(max_concurrency=cluster(1), rules=rules, max_queueing_time=60, max_queue_size=1)
    fleet[0].start()
    assert fleet[1].call("/hasty").reason == "queue_timeout"
    low = eventually(lambda: (r := fleet[1].start("/low")) and not r.done and r)
    assert fleet[2].call("/low").reason == "queue_full"
    wait_in_line(fleet[2])
    assert low.result().reason == "queue_full"


def test_a_waiter_whose_client_leaves_gives_up_its_place(hosts, redis_server):
    fleet = hosts(max_concurrency=cluster(1), **QUEUE)
    fleet[1].start()
    waiter = wait_in_line(fleet[0])
    waiter.left = True
    assert not waiter.result().entered
    eventually(lambda: len(leases(redis_server, fleet[0])) == 1)
    assert fleet[0].guard.snapshot().caps["*"].queued == fleet[0].guard.snapshot().queued == 0


def test_a_refusal_by_the_cap_spends_no_rate(hosts):
    fleet = hosts(max_concurrency=cluster(1), rate_limit=RateLimit("2/hour", per="all"))
    running = fleet[0].start()
    assert fleet[1].call().reason == "concurrency"
    running.finish()
    eventually(lambda: fleet[2].call().status == 200)
    assert fleet[1].call().reason == "rate_limit"


def test_a_living_worker_renews_its_leases_and_a_dead_ones_expire(hosts, redis_server, monkeypatch):
    monkeypatch.setattr(_leases, "_RENEW_EVERY", 0.1)
    fleet = hosts(max_concurrency=cluster(1), **QUEUE)
    fleet[0].start()
    ((key, lease), expiry), *_ = leases(redis_server, fleet[0]).items()
    assert expiry <= time.time() + 10
    eventually(lambda: leases(redis_server, fleet[0])[key, lease] > expiry)
    waiter = wait_in_line(fleet[1])
    fleet[0].guard._runtime.redis.store.send_what_is_due = bool
    eventually(lambda: redis_server.client.zadd(key, {lease: 1}, xx=True) or waiter.entered)


def test_a_worker_that_stands_still_loses_its_turn_and_takes_no_slot_on_old_news(
    hosts, redis_server, monkeypatch
):
    monkeypatch.setattr(_leases, "_RENEW_WAITERS_EVERY", 0.1)
    monkeypatch.setattr(_leases, "LIFETIME", 7200)
    fleet = hosts(max_concurrency=cluster(1), **QUEUE)
    running = fleet[0].start()
    stopped = [wait_in_line(fleet[1]) for _ in range(3)]
    behind, store, unread = wait_in_line(fleet[2]), fleet[1].guard._runtime.redis_store, []
    store.send_what_is_due, store.leases.hear = bool, unread.append
    eventually(lambda: not store._last_sent or store._last_sent.is_set())
    running.finish()
    eventually(lambda: behind.entered)
    own = fleet[2].guard._runtime.redis_store.leases._worker.encode()
    eventually(  # until it has claimed the slot
        lambda: any(
            lease.startswith(own) and expiry > time.time() + 3600
            for (_, lease), expiry in leases(redis_server, fleet[0]).items()
        )
    )

    del store.leases.hear
    for message in unread:
        store.leases.hear(message)
    del store.send_what_is_due
    eventually(lambda: len(leases(redis_server, fleet[0], "queue")) == 3)
    assert not any(each.entered or each.done for each in stopped)
    behind.finish()
    eventually(lambda: sum(each.entered for each in stopped) == 1)


@pytest.mark.parametrize("adapter", ["asyncio", "trio", "wsgi"])
def test_a_rate_and_all_caps_share_one_round_trip(redis_server, host, adapter):
    caps = [cluster(5), cluster(2, per="client"), Cap(3, per="header:X-Key")]
    options = {"max_concurrency": caps, "rate_limit": RateLimit("1/hour", per="all")}
    service, asked = host(adapter, redis=redis_server.url, name=new_name(), **options), []
    submit = (connection := service.guard._runtime.redis_store.connection).submit
    connection.submit = lambda ops, done: (asked.append(ops), submit(ops, done))
    service.start()
    assert len(leases(redis_server, service)) == 2
    assert service.call().reason == "rate_limit"
    trips = [[each for each in ops if each.call[0] != "rates.meanings"] for ops in asked]
    trips = [ops for ops in trips if ops and ops[0].call[0] in ("rates.apply", "leases.acquire")]
    assert [[each.result for each in ops[1:]] for ops in trips] == [["held"] * 2, ["skipped"] * 2]


def test_a_waiter_for_one_cap_holds_no_slot_of_the_next(hosts, redis_server):
    rules = {"/a": Rule(max_concurrency=cluster(1), **QUEUE)}
    fleet = hosts(max_concurrency=cluster(1), rules=rules, **QUEUE)
    running, waiter = fleet[0].start("/a"), wait_in_line(fleet[1], "/a")
    assert len(leases(redis_server, fleet[0])) == 3
    running.finish()
    eventually(lambda: waiter.entered)
    assert len(leases(redis_server, fleet[0])) == 2


@pytest.mark.parametrize("refusing", range(3))
def test_a_refusals_refund_is_in_redis_before_its_response(hosts, refusing):
    fleet = hosts(max_concurrency=cluster(1), rate_limit=RateLimit("2/hour", per="all"))
    fleet[0].start()
    fleet[refusing].guard._runtime.redis_store.later = None  # the thread may come too late
    assert [fleet[refusing].call().reason for _ in range(3)] == ["concurrency"] * 3


def test_a_named_cap_and_its_usage_count_on_all_hosts(hosts):
    fleet = hosts(limits={"exports": cluster(1), "gpu": cluster(1, per="all")})
    for name, reason in ("exports", "client_concurrency"), ("gpu", "concurrency"):
        here, there = (each.guard.limit(name) for each in fleet[:2])
        with here.hold("ann"):
            assert there.usage("ann").remaining == 0
            with pytest.raises(Refused, match=reason), there.hold("ann"):
                pass
        eventually(lambda there=there: there.usage("ann").remaining == 1)


def test_a_dependencys_cap_rate_and_retry_after_hold_on_all_hosts(hosts):
    def on(service, **options):
        dependency = Dependency("model", **options)
        dependency._binding._choose_runtime = lambda: service.guard._runtime
        service.call()
        return dependency

    def reason(dependency):
        try:
            with dependency.guarded():
                return None
        except Refused as refused:
            return refused.reason

    here, there = (
        on(each, max_concurrency=cluster(1), rate_limit="3/hour") for each in hosts()[:2]
    )
    with here.guarded():
        assert reason(there) == "concurrency"
    for _ in range(2):
        eventually(lambda: reason(there) is None)
    assert reason(here) == "rate_limit"

    here, there = map(on, hosts()[:2])
    here._binding.hold_off(0, 600)
    eventually(lambda: reason(there) == "rate_limit")


def test_a_dependency_outside_any_request_uses_the_guards_redis(redis_server, monkeypatch):
    monkeypatch.setattr(serving, "_runtime", None)  # an earlier test's
    guard = Guard(redis=redis_server.url, name=new_name())
    with Dependency("model", rate_limit="1/hour").guarded():
        assert redis_server.keys(guard.snapshot().name, "rate:")


def test_shadow_mode_predicts_refusals_across_hosts(hosts):
    fleet = hosts(max_concurrency=cluster(1, mode="shadow"))
    fleet[0].start()
    assert fleet[1].call().status == 200
    eventually(lambda: fleet[1].guard.snapshot().routes["(other)"].shadow_refusals["concurrency"])


def test_an_override_of_the_number_keeps_the_scope_and_the_other_caps(hosts):
    fleet = hosts(max_concurrency=[cluster(8), Cap(1, per="client")])
    for each in fleet:
        each.guard.set("*", max_concurrency=2)
    fleet[0].start(client="192.0.2.1"), fleet[1].start(client="192.0.2.2")
    assert fleet[0].call(client="192.0.2.1").reason == "client_concurrency"
    assert fleet[2].call(client="192.0.2.3").reason == "concurrency"


def test_without_redis_each_server_takes_its_share_and_it_counts_afterwards(hosts, monkeypatch):
    monkeypatch.setattr(_store, "_SETTLES_IN", 0.3)
    monkeypatch.setattr("guardrail._runtime.summaries._ALIVE_FOR", 600)
    with RedisServer() as server:
        rules = {"/patient": Rule(max_queueing_time=60)}
        fleet = hosts(server.url, max_concurrency=cluster(7), rules=rules)
        runtimes = [each.guard._runtime for each in fleet if each.call()]
        eventually(lambda: [fleet_record(each).servers for each in runtimes] == [3] * 3)
        running = [fleet[0].start() for _ in range(7)]
        waiter = wait_in_line(fleet[1], "/patient")

        server.stop()
        eventually(lambda: waiter.entered)
        assert [fleet[1].start().entered for _ in range(2)] == [True, False]
        assert [fleet[2].start().entered for _ in range(3)] == [True, True, False]
        for request in running[1:]:
            request.finish()

        server.start()
        eventually(lambda: all(each.redis_store.is_settled() for each in runtimes))
        eventually(lambda: len(leases(server, fleet[0])) == 5)
        assert [fleet[2].start().entered for _ in range(3)] == [True, True, False]


def test_a_new_limit_applies_to_those_who_wait_and_a_removed_one_lets_them_in(hosts):
    service = hosts(max_concurrency=cluster(2), **QUEUE)[0]
    running = [service.start() for _ in range(2)]
    line = [wait_in_line(service) for _ in range(4)]
    service.guard.set("*", max_concurrency=1)
    for request in running:
        request.finish()
    eventually(lambda: line[0].entered and service.guard.snapshot().queued == 3)
    service.guard.set("*", max_concurrency=2)
    eventually(lambda: line[1].entered)
    assert not line[2].entered
    service.guard.set("*", max_concurrency=[4])
    eventually(lambda: line[2].entered and line[3].entered)


JOBS = """
import os, sys
from guardrail import Cap, Dependency, Guard

guard = Guard(name=sys.argv[2], redis=sys.argv[1])
gpu = Dependency("gpu", max_concurrency=Cap(1, scope="cluster"))

def job(work):
    if not (child := os.fork()):
        try:
            gpu.protect(work)()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0

with gpu.guarded():
    if child := os.fork():
        os.waitpid(child, 0)
        print(job(int))  # the child has left the block, and the slot is still its parent's
if not child:
    os._exit(0)
print([job(int), job(int), job(lambda: gpu._binding.hold_off(0, 600)), job(int)])
"""


def test_forked_jobs_free_their_slots_and_hear_of_a_retry_after(redis_server):
    command = [sys.executable, "-c", JOBS, redis_server.url, new_name()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "False\n[True, True, True, False]\n", done.stderr


def test_a_request_waits_for_a_silent_redis_only_once_and_then_keeps_to_the_share(host):
    rate, caps = RateLimit("99999/hour", per="all"), [cluster(2), cluster(2, per="client")]
    with RedisServer() as server:
        service = host(redis=server.bare_url, name="shop", rate_limit=rate, max_concurrency=caps)
        runtime, asked = service.guard._runtime, []
        eventually(
            lambda: (
                service.call() and runtime.redis_store.is_settled() and runtime.redis._has_polled
            )
        )
        server.pause()
        fleet_record(runtime).servers = 2
        run = (connection := runtime.redis_store.connection).run
        connection.run = lambda *operations: asked.append(run(*operations))
        assert [service.start(client=f"192.0.2.{n}").entered for n in (1, 2)] == [True, False]
        assert len(asked) == 1


def test_a_cluster_cap_needs_redis():
    with pytest.raises(ConfigError, match=r"scope.*give the guard redis="):
        Guard(rules={"/a": Rule(max_concurrency=cluster(1))})
