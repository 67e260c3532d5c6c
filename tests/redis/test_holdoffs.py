"""A provider's Retry-After reaches every host."""

import httpx

from guardrail import Dependency
from guardrail._runtime.serving import serving
from guardrail.outbound.httpx import GuardedTransport
from tests.support.redis_servers import new_name
from tests.support.waiting import eventually


def test_other_hosts_hold_off_that_account_and_no_other(redis_server, host, monkeypatch):
    monkeypatch.setattr(serving, "on_a_server", False)
    name = new_name()
    here, there = (host(redis=redis_server.url, name=name) for _ in range(2))

    def calling(token, status=200):
        mock = httpx.MockTransport(lambda _: httpx.Response(status, headers={"Retry-After": "60"}))
        client = httpx.Client(transport=GuardedTransport(Dependency("api"), mock))
        return lambda _: client.get("http://127.0.0.1/", params={"key": token}).status_code

    assert here.call(answer=calling("ann", 429)).status == 429
    eventually(lambda: there.call(answer=calling("ann")).reason == "rate_limit")
    assert there.call(answer=calling("bob")).status == 200
