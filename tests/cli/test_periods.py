"""What is said of a fleet's last minute, as its servers and its Redis come and go."""

import io
import time
from dataclasses import replace

import pytest
from rich.console import Console

from guardrail import Breaker, Guard, RateLimit, Rule
from guardrail._runtime import summaries
from guardrail._runtime.summaries import Summary
from guardrail.cli import fleet as fleet_module
from guardrail.cli.dashboard.figures import figures
from guardrail.cli.dashboard.history import History
from guardrail.cli.facts import Facts
from guardrail.cli.fleet import Fleet, FleetServer
from guardrail.cli.rates import Meter
from guardrail.cli.report import report
from guardrail.cli.server_discovery import ServerError
from guardrail.cli.sources import Sample, Seen, ThroughRedis
from guardrail.testing import ManualClock
from tests.cli.support import guardrail
from tests.support.redis_servers import RedisServer
from tests.support.service import Service
from tests.support.waiting import eventually

RULES = {
    "/login": Rule(rate_limit=RateLimit("1/hour", per="all")),
    "/capped": Rule(max_concurrency=4, breaker=Breaker(error_count=1, open_for="1h")),
}


def run(host, refused=0, silent_for=0.0, started_ago=3600, fails=False):
    """Returns one run of a server, which has just refused so many requests."""
    service = Service("wsgi", rules=RULES)
    for _ in range(1 + refused):
        service.call("/login")
    service.call("/capped", 500 if fails else 200)
    started_at = time.time() - started_ago
    snapshot = replace(service.guard.snapshot(), address=":80", started_at=started_at)
    return FleetServer(f"{host} {started_ago}", silent_for, Summary(host, snapshot))


def status_of(*runs, later=0):
    now = time.time() + later
    fleet = Fleet("shop", *fleet_module._latest_runs(runs, now), 0, [], now)
    screen = Console(width=200, file=io.StringIO())
    screen.print(report(Facts(Seen("", fleet.label, fleet.total(), fleet=fleet), now)))
    return " ".join(screen.file.getvalue().split())


def test_a_stopped_server_leaves_its_refusals_and_nothing_of_its_state():
    shown = status_of(run("a", refused=3), run("b", refused=4, silent_for=50, fails=True))
    assert "Refused in the last 60 s /login 7 rate_limit" in shown
    assert "whatever b :80 refused after falling silent" in shown
    assert "0 of 4 taken" in shown and "/capped closed" in shown


def test_a_summary_that_is_not_sent_again_grows_old():
    shown = status_of(run("a", refused=3), later=62)
    assert "Nothing refused in the last 60 s" in shown and "start /login 3 rate_limit" in shown


@pytest.mark.parametrize("silent_for", [3, 50])
def test_a_restarted_server_is_listed_once_and_keeps_its_refusals(silent_for):
    shown = status_of(run("a", 5, silent_for), run("a", 1, started_ago=2))
    assert "shop on 1 server" in shown and "gone" not in shown
    assert "last 60 s /login 6 rate_limit" in shown and "0 of 4 taken" in shown


def test_two_servers_that_share_an_address_are_both_listed():
    assert "shop on 2 servers" in status_of(run("a"), run("a", started_ago=600))


def test_an_open_breaker_names_its_servers():
    shown = status_of(run("a"), run("b", fails=True), run("c"))
    assert "/capped open on 1 of 3 servers: b :80" in shown and "1 call failed, on b :80" in shown


def test_a_server_of_an_earlier_version_is_said_to_be_left_out():
    old = Summary("old", replace(Guard().snapshot(), started_at=None))
    assert "Not counted: old, of a version" in status_of(run("a"), FleetServer("old", 0, old))


def test_an_idle_server_that_sends_no_summary_has_no_rate():
    service, meter = Service("wsgi", rules=RULES), Meter()

    def served(snapshot, now):
        done = meter.read(Sample([Seen("a", "a", snapshot)], 0), now)
        return done["a"]["/capped"].rates.get("served", 0) if done else None

    def after(seconds, calls):
        service.clock.advance(seconds)
        for _ in range(calls):
            service.call("/capped")
        return service.guard.snapshot()

    assert served(after(0, 1), 0) is None
    busy = after(1, 9)
    assert [served(busy, now) for now in range(1, 6)] == [9, 9, 0, 0, 0]
    assert served(after(5, 7), 6) == 7


def test_refusals_outlast_a_restart_of_redis_and_age_while_it_is_away(host, monkeypatch):
    monkeypatch.setattr(summaries, "_EVERY", 0.0)
    monkeypatch.setattr(fleet_module, "GONE_AFTER", 600)  # not by a busy machine
    with RedisServer() as redis:
        rules, clock = {"/a": Rule(max_concurrency=1)}, ManualClock()
        hosts = [host(redis=redis.url, name="shop", rules=rules) for _ in range(2)]
        source, history = ThroughRedis(redis.url, "shop"), History(clock)

        def total():
            try:
                history.add(source.read())
            except ServerError as error:
                history.fail(str(error))
            return next(iter(figures(history, 0)["servers"]), {"routes": []})

        def refused():
            return sum(each["refusals"].get("concurrency", 0) for each in total()["routes"])

        for each in hosts:
            each.start("/a"), each.call("/a")
        eventually(lambda: refused() == 2)
        monkeypatch.setattr(hosts[1].guard._runtime.redis._publisher, "due", lambda *_: [])
        redis.stop()
        hosts[0].call("/a")
        eventually(lambda: hosts[0].guard.snapshot().workers[0].redis_down, seconds=60)
        redis.start()
        eventually(lambda: refused() == 3, seconds=60)
        where = "--redis", redis.url, "--name", "shop"
        eventually(lambda: "Redis has been away" in guardrail("status", *where).stdout)
    clock.advance(78)
    assert refused() == 0 and total()["gaps"][-1].startswith("Not counted: the last 78 s")
