"""Neither Redis's clock nor the servers' clocks need be right."""

import time
from types import SimpleNamespace

from guardrail import RateLimit
from tests.support.redis_servers import new_name
from tests.support.waiting import eventually

MIDNIGHT = 20_000 * 86400


def test_a_calendar_day_begins_once_however_the_servers_clocks_differ(
    redis_server, host, monkeypatch
):
    def server(adapter, behind):
        clock = SimpleNamespace(time=lambda: now - behind)
        monkeypatch.setattr("guardrail._rate_limit.rates.time", clock)
        service = host(adapter, redis=redis_server.url, name=name, rate_limit=limit)
        service.call(client="192.0.2.9")  # it takes its clock as it binds the limit
        return service

    def served(service):
        return sum(service.call().status == 200 for _ in range(11))

    monkeypatch.setattr("guardrail._rate_limit.in_redis._REMEMBERED_FOR", 0)
    name, limit = new_name(), RateLimit("10/day", per="client", window="calendar")
    now = MIDNIGHT - 0.001  # so Redis's clock passes it at once
    ahead, behind = server("wsgi", 0), server("asyncio", 2)
    assert served(ahead) == 10
    now = MIDNIGHT + 0.3
    assert served(behind) == 0
    assert [ahead.call().status, served(behind)] == [200, 9]
    now = MIDNIGHT + 3
    assert served(behind) == served(ahead) == 0
    assert behind.call(client="192.0.2.9").status == 200


def test_a_window_goes_on_when_redis_clock_is_set_back(redis_server, host):
    name, limit = new_name(), RateLimit("1/100ms", per="all")
    old, new = (host(redis=redis_server.url, name=name, rate_limit=limit) for _ in range(2))
    script = old.guard._runtime.redis_store.connection.script
    script._time = time.time() + 3600, time.monotonic()  # as if Redis had said so
    assert old.call().status == 200
    (key,) = redis_server.keys(name, "clock")
    assert 3590 < float(redis_server.client.get(key)) < 3610
    for service in new, old:
        eventually(lambda service=service: service.call().status == 200)
        refused = eventually(lambda service=service: (r := service.call()).status == 429 and r)
        assert refused.retry_after == 1
