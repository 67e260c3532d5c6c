"""Redis's trouble is never the app's: limits go on per host, and Redis returns by itself."""

import itertools

import pytest

from guardrail import RateLimit, Rule
from guardrail.events import RequestRefused, StoreFailed, StoreRecovered
from guardrail.metrics import exposition
from tests.redis.support import delay_replies
from tests.support.redis_servers import PATIENT, RedisServer, new_name
from tests.support.waiting import eventually

RULES = {"/a": Rule(rate_limit=RateLimit("1/hour", per="client"))}
_clients = (f"10.0.{number // 256}.{number % 256}" for number in itertools.count())


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


class News(list):
    def add(self, event):
        if not isinstance(event, RequestRefused):
            self.append(event)

    def kinds(self):
        return [type(each) for each in self]


def count_as_one(first, second):
    client = next(_clients)
    return [each.call("/a", client=client).status for each in (first, second)] == [200, 429]


def configure(*setting):
    return lambda server: server.client.config_set(*setting)


@pytest.mark.parametrize(
    ("break_it", "mend_it"),
    [
        pytest.param(RedisServer.stop, RedisServer.start, id="stopped"),
        pytest.param(configure("maxmemory", 1), configure("maxmemory", 0), id="full"),
        pytest.param(
            configure("min-replicas-to-write", 1),
            configure("min-replicas-to-write", 0),
            id="read-only",
        ),
    ],
)
def test_an_outage_is_told_once_and_limits_go_on_per_host(server, host, break_it, mend_it):
    news, options = News(), {"redis": server.url, "name": "shop", "rules": RULES}
    first, second = host("asyncio", on_event=news.add, **options), host("wsgi", **options)
    assert first.call("/a").status == 200
    break_it(server)
    assert [first.call("/a").status for _ in range(5)] == [429] * 5  # not a fresh budget
    assert count_as_one(second, second)
    assert not count_as_one(first, second)
    circuit = first.guard._runtime.redis.store._circuit.record
    eventually(lambda: circuit.failed_rounds)
    assert news.kinds() == [StoreFailed]
    eventually(lambda: first.guard.snapshot().workers[0].redis_down)
    assert b'workers_with_redis_down{guard="shop"} 1.0' in exposition(first.guard)
    mend_it(server)
    eventually(lambda: not first.guard.snapshot().workers[0].redis_down)
    eventually(lambda: len(news) > 1 and count_as_one(first, second))
    assert (news[0].store, news[1:]) == ("redis", [StoreRecovered("redis")])


def test_a_paused_redis_is_taken_out_of_the_path_and_comes_back(server, host):
    news, options = News(), {"redis": server.bare_url, "name": "shop", "rules": RULES}
    first, second = host("asyncio", on_event=news.add, **options), host("wsgi", **options)
    eventually(lambda: count_as_one(first, second))
    server.pause()
    assert [first.call("/a").status for _ in range(4)] == [200, 429, 429, 429]
    assert eventually(news.kinds)[0] is StoreFailed
    assert not first.guard._runtime.redis.store.is_usable()
    server.resume()
    eventually(lambda: news.kinds()[-1] is StoreRecovered and count_as_one(first, second))


@pytest.mark.parametrize("adapter", ["asyncio", "trio"])
def test_the_event_loop_serves_others_while_a_request_waits_for_redis(server, host, adapter):
    service = host(adapter, redis=server.url, name="shop", rules=RULES)
    server.client.client_pause(60_000, all=False)
    waiting = service._request("/a", 200)
    waiting.may_answer.set()
    service._portal.start_task_soon(service._run_asgi, waiting)
    eventually(lambda: server.client.info("clients")["blocked_clients"])
    assert (service.call("/free").status, waiting.done) == (200, False)
    server.client.client_unpause()
    assert waiting.result().status == 200


def test_a_redis_that_answers_slowly_is_taken_out_of_the_path(redis_server, host, monkeypatch):
    news = News()
    service = host(redis=redis_server.url, name=new_name(), rules=RULES, on_event=news.add)
    service.guard._runtime.redis._poll = bool  # waiting behind one would run out the time-out
    service.call("/a")
    delay_replies(monkeypatch, tenths=6)
    eventually(lambda: service.call("/a", client=next(_clients)) and news)
    assert news == [StoreFailed("redis", "it takes more than 10000 ms to answer")]


def test_hosts_count_as_one_again_straight_after_a_flush(server, host):
    news, options = News(), {"redis": server.url, "name": "shop", "rules": RULES}
    first, second = host(on_event=news.add, **options), host(on_event=news.add, **options)
    assert count_as_one(first, second)
    server.client.flushall()
    server.client.script_flush()
    assert count_as_one(second, first)
    server.client.flushall()
    assert count_as_one(host(**options), first)  # the newcomer's secret wins
    assert count_as_one(first, second)
    assert not news


def test_an_app_starts_without_its_redis(server, host):
    server.stop()
    news, options = News(), {"redis": server.url, "name": "shop", "rules": RULES}
    first, second = host(on_event=news.add, **options), host(**options)
    assert count_as_one(first, first)
    eventually(lambda: news)
    server.start()
    eventually(lambda: count_as_one(first, second))


def test_no_message_holds_the_password(host, caplog):
    # A server that does not know a command quotes its arguments back.
    with RedisServer("--rename-command", "AUTH", "") as server:
        news, url = News(), f"redis://:hunter%402@127.0.0.1:{server.port}?{PATIENT}"
        service = host(redis=url, name="shop", rules=RULES, on_event=news.add)
        assert [service.call("/a").status for _ in range(3)] == [200, 429, 429]
        assert "'***'" in eventually(lambda: news)[0].problem
    assert "hunter" not in caplog.text + repr(news) + repr(service.guard.snapshot())
