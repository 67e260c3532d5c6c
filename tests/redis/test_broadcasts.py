"""Overrides that reach every host."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from guardrail import ConfigError, Guard
from guardrail._shared.shared import SharedStore
from guardrail.cluster import broadcast
from tests.support.redis_servers import RedisServer, new_name
from tests.support.waiting import eventually


@pytest.fixture
def name():
    return new_name()


@pytest.fixture
def new_host(redis_server, host, name):
    return partial(host, redis=redis_server.url, name=name)


@pytest.fixture
def send(redis_server, name):
    return partial(broadcast, redis_server.url, name)


def answers(service, path, status):
    return eventually(lambda: service.call(path).status == status)


def test_every_action_holds_here_at_once_and_reaches_the_other_hosts(new_host):
    here, there = new_host(), new_host("asyncio")
    here.guard.open("/a", everywhere=True)
    assert here.call("/a").status == 503
    answers(there, "/a", 503)
    here.guard.close("/a", everywhere=True)
    answers(there, "/a", 200)
    here.guard.set("/a", rate_limit={"rate": "1/hour", "per": "all"}, everywhere=True)
    answers(there, "/a", 429)
    assert here.call("/a").status == 429
    here.guard.reset("/a", everywhere=True)
    answers(there, "/a", 200)
    assert not here.guard.snapshot().overrides and not there.guard.snapshot().overrides


def test_other_services_and_local_overrides_stay_apart(new_host, send):
    here, there, other = new_host(), new_host(), new_host(name=new_name())
    here.guard.open("/local")
    send("/a", "open")
    other.guard.open("/b", everywhere=True)
    answers(there, "/a", 503)
    assert (there.call("/local").status, other.call("/a").status) == (200, 200)


def test_a_broadcast_does_not_undo_a_later_local_change(new_host, send):
    service = new_host()
    send("/a", "open")
    answers(service, "/a", 503)
    service.guard.reset("/a")
    send("/b", "open")
    answers(service, "/b", 503)
    assert service.call("/a").status == 200


def test_a_new_worker_does_not_apply_again_what_its_host_has_applied(new_host, send, name):
    old, new = new_host(), new_host()
    with (
        closing(SharedStore.join(name, name, 0)) as first,
        closing(SharedStore.join(name, name, 0)) as second,
    ):
        old.guard._runtime.use(first, None)
        old.guard.open("/a", everywhere=True)
        old.guard.reset("/a")
        new.guard._runtime.use(second, None)
        new.guard.open("/b", everywhere=True)
        assert (new.call("/a").status, new.call("/b").status) == (200, 503)


def test_a_host_that_starts_later_gets_only_what_is_in_force(new_host, send):
    send("/dropped", "open")
    send("/dropped", "reset")
    send("/own", "reset")
    send("/own", "close", "1ms")
    send("/timed", "open", "10m")
    send("/a", "open")
    late = new_host()
    late.guard._runtime.redis._follower._born += 30  # clearly later, however busy the machine
    late.guard.open("/own")
    answers(late, "/a", 503)
    assert [late.call(path).status for path in ("/dropped", "/own")] == [200, 503]
    assert 500 < late.call("/timed").retry_after <= 750


def test_a_new_worker_applies_a_reset_that_its_host_has_missed(new_host, send, name):
    with closing(SharedStore.join(name, name, 0)) as store:
        old = new_host()
        old.guard._runtime.use(store, None)
        old.guard.open("/a", everywhere=True)
        send("/a", "reset")
        new = new_host()
        new.guard._runtime.redis._follower._born += 30
        new.guard._runtime.use(store, None)
        answers(new, "/a", 200)


def test_a_host_that_missed_several_changes_ends_up_like_the_others(new_host, send):
    service = new_host()  # it does not look before its first request
    service.guard.set("/a", max_concurrency=1, everywhere=True)
    service.guard.open("/b", everywhere=True)
    send("/a", "reset")
    send("/a", "open")
    send("/b", "open", "1ms")
    answers(service, "/b", 200)
    overrides = service.guard.snapshot().overrides
    assert [(each.route, each.action) for each in overrides] == [("/a", "open")]


def test_broadcasts_at_the_same_time_all_arrive(new_host, send):
    paths = [f"/{number}" for number in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda path: send(path, "open"), paths))
    service = new_host()
    for path in paths:
        answers(service, path, 503)


def test_an_override_that_this_host_cannot_apply_holds_up_no_other(new_host, send, caplog):
    send("/a", "set", None, {"response_timeout": 1})
    send("/b", "open")
    answers(new_host("wsgi"), "/b", 503)
    assert "cannot be applied on this server" in caplog.text


def test_the_log_stays_small(redis_server, send, name):
    for number in range(110):
        send(f"/{number}", "reset")
    send("/a", "set", None, {"fallback": {"body": "x" * 20_000}})
    with pytest.raises(ConfigError, match="too many overrides"):
        send("/b", "set", None, {"fallback": {"body": "x" * 20_000}})
    (key,) = redis_server.keys(name)
    assert len(json.loads(redis_server.client.hget(key, "log"))) == 101


def test_a_flush_drops_no_override_and_an_outage_is_an_error(host):
    with RedisServer() as server:
        service = host(redis=server.url, name="shop")
        service.guard.open("/a", everywhere=True)
        server.client.flushall()
        broadcast(server.url, "shop", "/b", "open")
        answers(service, "/b", 503)
        server.stop()
        with pytest.raises(OSError, match="ConnectionError"):
            service.guard.reset("/a", everywhere=True)
        assert service.call("/a").status == 503


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (("a", "open"), "route"),
        (("/a", "shut"), "no action"),
        (("/a", "open", "soon"), "for"),
        (("/a", "set", None, {"max_concurrency": -1}), "max_concurrency"),
    ],
)
def test_a_bad_override_is_not_sent(redis_server, send, name, arguments, remedy):
    with pytest.raises(ConfigError, match=remedy):
        send(*arguments)
    assert not redis_server.keys(name)


def test_everywhere_needs_redis():
    with pytest.raises(ConfigError, match="set redis="):
        Guard().open("/a", everywhere=True)
