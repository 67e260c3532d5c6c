"""The multi-tenant example, on two workers, with the command that support staff use."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.support import as_json, guardrail
from tests.support.servers import UVICORN, serve
from tests.support.waiting import eventually


def at_once(count, request):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: request(), range(count)))


def bearer(plan):
    return {"Authorization": f"Bearer {plan}-token"}


@pytest.fixture
def api(state_dir):
    with serve(f"{UVICORN} --workers 2", "examples.saas_api.app:app") as server:

        def both_have_joined():
            at_once(8, lambda: server.get("/missing"))
            return len(as_json("status")["servers"][0]["workers"]) == 2

        eventually(both_have_joined, seconds=60)
        yield server


def test_plans_a_lock_out_and_a_cap_hold_across_workers(api):
    def search(plan):
        return api.get("/search", headers=bearer(plan))

    def log_in(password):
        return api.client.post("/login", json={"name": "demo", "password": password}).status_code

    assert Counter(r.status_code for r in at_once(25, lambda: search("free"))) == {200: 10, 429: 15}
    assert search("paid").headers["x-ratelimit-limit"] == "600"
    assert "x-ratelimit-limit" not in search("staff").headers
    rates = as_json("limit", "show", "api", "tenant-1")["rates"]
    assert [(each["plan"], each["remaining"]) for each in rates] == [("free", 0), ("paid", 590)]

    assert [log_in("demo-password") for _ in range(8)] == [200] * 8
    assert Counter(at_once(100, lambda: log_in("wrong"))) == {401: 5, 429: 95}
    assert log_in("demo-password") == 429
    assert "did you mean 'logins'" in guardrail("limit", "reset", "login", "demo", code=1).stderr
    guardrail("limit", "reset", "logins", "demo")
    assert log_in("demo-password") == 200

    reasons = set()

    def export():
        reply = api.client.post("/exports", headers=bearer("paid"))
        reasons.add(reply.headers.get("guardrail-reason"))

    eventually(lambda: at_once(6, export) and "rate_limit" in reasons)
    assert reasons == {None, "client_concurrency", "rate_limit"}
