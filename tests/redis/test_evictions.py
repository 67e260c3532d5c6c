"""Redis may drop a count. A server that has seen it restores it, and says so."""

from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail import Guard, RateLimit, Refused, Rule
from guardrail.events import CountsDropped
from guardrail.metrics import exposition
from guardrail.testing import ManualClock
from tests.support.redis_servers import RedisServer, new_name

KINDS = [{}, {"burst": 3}, {"window": "calendar"}]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=["sliding", "tokens", "calendar"])


def evict(server, name):
    if keys := server.keys(name, "rate:"):
        server.client.delete(*keys)


@pytest.fixture
def new_hosts(redis_server, host):
    def build(kind, url=redis_server.url, **options):
        limits = {"quota": RateLimit("3/day", per="client", **kind)}
        options |= {"limits": limits, "rules": {"/*": Rule(limits="quota")}, "name": new_name()}
        options |= {"redis": url, "clock": ManualClock(1000)}
        return options["name"], [host(each, **options) for each in ("asyncio", "wsgi", "trio")]

    return build


def test_a_quota_that_redis_evicts_stays_spent_and_is_reported(new_hosts, caplog):
    events = []
    with RedisServer("--maxmemory-policy", "volatile-lru") as server:
        name, (service, *_) = new_hosts({}, server.url, on_event=events.append)
        assert [service.call().status for _ in range(3)] == [200] * 3
        server.client.config_set("maxmemory", 1)
        server.client.config_set("maxmemory", 0)
        assert not server.keys(name, "rate:")
        refused = service.call()
    assert (refused.status, refused.retry_after) == (429, 86400)
    (event,) = (each for each in events if isinstance(each, CountsDropped))
    assert (event.clients, event.store) == (1, "redis")
    assert "Redis has dropped counts" in caplog.text
    assert f'rule="{event.rule}"}} 1.0'.encode() in exposition(service.guard)


@every_kind
def test_the_server_that_saw_most_prevails_even_if_others_come_first(new_hosts, redis_server, kind):
    name, (early, late, newcomer) = new_hosts(kind)
    assert [each.call().status for each in (early, late, late)] == [200] * 3
    evict(redis_server, name)
    assert late.guard.limit("quota").usage("192.0.2.1").remaining == 0
    assert [each.call().status for each in (newcomer, early)] == [200, 200]
    assert [each.call().status for each in (late, early, newcomer)] == [429] * 3


@every_kind
@pytest.mark.parametrize("was_evicted", [False, True])
def test_a_reset_from_another_server_is_no_eviction(new_hosts, redis_server, kind, was_evicted):
    name, (here, there, _) = new_hosts(kind)
    assert [here.call().status for _ in range(3)] == [200] * 3
    if was_evicted:
        evict(redis_server, name)
    there.guard.limit("quota").reset("192.0.2.1")
    assert [each.call().status for each in (there, here, here, here)] == [200, 200, 200, 429]
    assert not any(here.guard.snapshot().dropped_counts.values())


@pytest.mark.parametrize("kind", KINDS[:2], ids=["sliding", "tokens"])
def test_a_refund_leaves_the_key_in_place_and_is_not_restored(redis_server, host, kind):
    name, limit = new_name(), RateLimit("3/day", per="all", count_statuses=[401], **kind)
    service = host(redis=redis_server.url, name=name, rate_limit=limit)
    assert service.call().status == 200
    assert redis_server.client.ttl(*redis_server.keys(name, "rate:")) > 28000
    evict(redis_server, name)
    assert [service.call("/", 401).status for _ in range(4)] == [401, 401, 401, 429]


@settings(max_examples=30)
@given(
    kind=st.sampled_from(KINDS),
    steps=st.lists(st.sampled_from(["spend"] * 4 + ["evict", "evict", "reset", 7, 40000, 90000])),
)
def test_evictions_change_nothing_for_a_server_that_sees_every_request(redis_server, kind, steps):
    def is_allowed(guard):
        try:
            guard.limit("quota").spend("ann")
        except Refused:
            return False
        return True

    clock, name, limits = ManualClock(1000), new_name(), {"quota": RateLimit("2/day", **kind)}
    with ExitStack() as stack:
        guards = [
            Guard(redis=redis_server.url, name=each, clock=clock, limits=limits)
            for each in (name, new_name())
        ]
        for guard in guards:
            stack.callback(guard._runtime.redis_store.connection.close)
        for step in [*steps, "evict", "spend", "spend"]:
            if step == "spend":
                assert is_allowed(guards[0]) == is_allowed(guards[1])
            elif step == "evict":
                evict(redis_server, name)
            elif step == "reset":
                for guard in guards:
                    guard.limit("quota").reset("ann")
            else:
                clock.advance(step)
