"""`guardrail limit`, for a rule that has no name and through Redis."""

from contextlib import suppress

import pytest

from guardrail import RateLimit, Rule
from tests.cli.support import as_json, guardrail
from tests.support.redis_servers import new_name
from tests.support.servers import GUNICORN, serve
from tests.support.waiting import eventually

SECRET = "sixteen characters or more"


def test_a_rule_goes_by_its_pattern(state_dir):
    with serve(GUNICORN, "tests.core.apps:wsgi") as server:
        assert [server.get("/daily").status_code for _ in range(3)] == [200, 200, 429]
        eventually(lambda: any(state_dir.rglob("counts-*")) and knows("/daily"))
        [rate] = as_json("limit", "show", "/daily/", "127.0.0.1")["rates"]
        assert (rate["limit"], rate["remaining"], round(rate["resets_in"], -3)) == (2, 0, 86_000)
        assert " 2 " in guardrail("limit", "show", "/daily", "192.0.2.9").stdout
        assert "spent nothing" in guardrail("limit", "reset", "/daily", "127.0.0.9").stdout
        assert "whole budget" in guardrail("limit", "reset", "/daily", "127.0.0.1").stdout
        assert server.get("/daily").status_code == 200


def knows(name, *options):
    with suppress(AssertionError):
        return guardrail("limit", "show", name, "a", *options)


@pytest.mark.parametrize("secret", [None, SECRET])
def test_through_redis(host, redis_server, monkeypatch, secret):
    rules = {"/a": Rule(rate_limit=RateLimit("1/hour", per="header:Authorization"))}
    service = host(redis=redis_server.url, name=(name := new_name()), secret=secret, rules=rules)
    where, key = ("--redis", redis_server.url, "--name", name), {"Authorization": "Bearer abc"}
    assert [service.call("/a", headers=key).status for _ in range(2)] == [200, 429]
    monkeypatch.setenv("GUARDRAIL_SECRET", SECRET)
    eventually(lambda: knows("/a", *where))
    assert as_json("limit", "show", "/a", "bearer abc", *where)["rates"][0]["remaining"] == 0
    guardrail("limit", "reset", "/a", "Bearer abc", *where)
    assert service.call("/a", headers=key).status == 200
    if secret:
        monkeypatch.delenv("GUARDRAIL_SECRET")
        assert "GUARDRAIL_SECRET" in guardrail("limit", "show", "/a", "a", *where, code=1).stderr


def test_a_pattern_may_end_in_a_bracket(host, redis_server):
    rules = {"/odata/People(1)": Rule(rate_limit=RateLimit("3/hour", per="client"))}
    service = host(redis=redis_server.url, name=(name := new_name()), rules=rules)
    where = "--redis", redis_server.url, "--name", name
    service.call("/odata/People(1)")
    eventually(lambda: knows("/odata/People(1)", *where))
    [rate] = as_json("limit", "show", "/odata/People(1)", "192.0.2.1", *where)["rates"]
    assert rate["remaining"] == 2
