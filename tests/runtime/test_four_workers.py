"""Metrics, overrides and reloads hold for a whole server, whichever worker is asked."""

import os
import re
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.operating import Scrape, save
from tests.support.servers import GUNICORN, UVICORN, serve
from tests.support.waiting import eventually

SERVERS = {"wsgi": f"{GUNICORN} --workers 4 --preload", "asgi": f"{UVICORN} --workers 4"}
RULES = """
metrics_path = "/metrics"
adaptive = false
[rules]
"/ok" = {}
"/fail" = {}
"/limited" = { rate_limit = { rate = "5/hour", per = "all" } }
"""


def send(server, paths):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(server.get, paths))


def scrape(server):
    return Scrape(server.get("/metrics").text)


def meet_all_workers(server):
    pids = set()

    def have_met():
        pids.update(each.json() for each in send(server, ["/pause"] * 8))
        return len(pids) == 4

    eventually(have_met, seconds=60)
    return pids


def workers_that_logged(server, message):
    return set(map(int, re.findall(rf"guardrail\[(\d+)\] {message}", server.log())))


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    rules = tmp_path_factory.mktemp("rules") / "guardrail.toml"
    save(rules, RULES)
    app = f"tests.runtime.steered_app:{request.param}"
    with serve(SERVERS[request.param], app, {"RULES": str(rules)}) as server:
        server.rules, server.pids = rules, meet_all_workers(server)
        yield server


def test_counters_equal_the_requests_sent(server):
    statuses = Counter(each.status_code for each in send(server, ["/ok", "/fail", "/limited"] * 60))
    assert statuses == {200: 65, 500: 60, 429: 55}
    eventually(lambda: scrape(server).total("in_flight") == 0)
    for answer in send(server, ["/metrics"] * 12):
        metrics = Scrape(answer.text)
        totals = [metrics.total("requests_total", route=r) for r in ("/ok", "/fail", "/limited")]
        assert totals == [60, 60, 60]
        assert metrics.total("requests_total", outcome="failure") == 60
        assert metrics.total("refusals_total", reason="rate_limit") == 55
        assert metrics.total("latency_seconds_count", route="/limited") == 5
        assert (metrics.total("workers"), metrics.total("shared_state")) == (4, 1)


def test_an_override_made_in_one_worker_holds_in_all(server):
    server.get("/steer/open")
    eventually(lambda: workers_that_logged(server, "override in force: open") == server.pids)
    assert {each.status_code for each in send(server, ["/target"] * 24)} == {503}
    assert scrape(server).values("forced", route="/target") == [1]

    server.get("/steer/reset")
    eventually(lambda: workers_that_logged(server, "override ended") == server.pids)
    assert {each.status_code for each in send(server, ["/target"] * 24)} == {200}
    assert scrape(server).values("forced") == []


def test_every_worker_follows_the_file_and_rides_out_a_broken_one(server):
    save(server.rules, RULES + '"/new" = { rate_limit = { rate = "3/hour", per = "all" } }')
    eventually(lambda: workers_that_logged(server, "reloaded 4 rules") == server.pids)
    save(server.rules, "[rules")
    eventually(lambda: scrape(server).total("workers_with_stale_rules") == 4)
    assert Counter(each.status_code for each in send(server, ["/new"] * 24)) == {200: 3, 429: 21}

    save(server.rules, RULES)
    eventually(lambda: scrape(server).total("workers_with_stale_rules") == 0)
    assert server.get("/new").status_code == 200


def test_a_worker_forked_later_starts_on_todays_rules_and_overrides(tmp_path):
    save(rules := tmp_path / "guardrail.toml", RULES)
    app, env = "tests.runtime.steered_app:wsgi", {"RULES": str(rules)}
    with serve(f"{GUNICORN} --preload", app, env) as server:
        first = server.get("/steer/open").json()
        save(rules, RULES + '"/new" = { max_concurrency = 3 }')
        os.kill(first, signal.SIGKILL)
        eventually(lambda: server.log().count("Booting worker") == 2)
        assert server.get("/new").json() != first
        assert scrape(server).values("cap_limit", rule="/new") == [3]
        assert server.get("/target").status_code == 503


@pytest.mark.parametrize("preload", ["", "--preload"])
def test_a_worker_that_starts_while_the_file_is_broken_gets_the_last_good_rules(preload, tmp_path):
    rules, app = tmp_path / "guardrail.toml", "tests.runtime.steered_app:wsgi"
    env = {"RULES": str(rules), "GUARDRAIL_STATE_DIR": str(tmp_path)}
    save(rules, "version = 1")
    with serve(f"{GUNICORN} {preload}", app, env) as server:
        first = server.get("/ok").json()
        save(rules, RULES)
        eventually(lambda: any("5/hour" in f.read_text() for f in tmp_path.glob("*/*/versions")))
        save(rules, "[rules")
        os.kill(first, signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{first}"))
        assert server.get("/ok").json() != first
        assert [server.get("/limited").status_code for _ in range(6)] == [200] * 5 + [429]
        assert scrape(server).total("workers_with_stale_rules") == 1
        with serve(GUNICORN, app, env, wait=False) as another:
            assert another.process.wait(60) != 0
            assert "is not valid TOML" in another.log()
