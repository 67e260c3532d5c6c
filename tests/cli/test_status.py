import io
import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from rich.console import Console

from guardrail._durations import format_duration
from guardrail._shared.folder import root_path
from guardrail.cli.facts import Facts
from guardrail.cli.formatting import printable
from guardrail.cli.report import report as report_of
from guardrail.cli.sources import Seen
from tests.cli.app import ODD_PATH
from tests.cli.support import (
    WORKERS,
    as_json,
    guardrail,
    interrupt,
    running,
    snapshot_of,
    trip_breaker,
)
from tests.overload.simulation import Traffic, changing, constant, simulate, steps
from tests.support.servers import ROOT
from tests.support.waiting import eventually


def served(server, route):
    return snapshot_of(server)["routes"].get(route, {}).get("outcomes", {}).get("success", 0)


def test_it_adds_up_all_workers(shop):
    before = served(shop, "GET /capped/{id}")
    accepted = sum(shop.get(f"/capped/{number}").status_code == 200 for number in range(30))

    eventually(lambda: served(shop, "GET /capped/{id}") == before + accepted)
    report = guardrail("status").stdout
    assert f"shop on 127.0.0.1:{shop.port}  4 workers" in report
    assert re.search(rf"GET /capped/{{id}} +- +0/2 +{before + accepted} ", report)


def test_it_shows_what_is_in_shadow_mode_and_what_that_would_refuse(shop):
    guardrail("set", "/capped/{id}", 'rate_limit={rate="1/minute", per="all", mode="shadow"}')

    def report():
        assert shop.get("/capped/1").status_code == 200
        return guardrail("status").stdout

    eventually(lambda: re.search(r"and ran\s+GET /capped/{id} +\d+ rate_limit", report()))
    assert re.search(r"shadow mode\s+GET /capped/{id} +rate_limit; enforced: cap", report())


def test_it_says_which_breaker_is_open_and_why(shop):
    trip_breaker(shop)

    eventually(lambda: "open: 4 of 4 calls failed" in guardrail("status").stdout)
    report = guardrail("status").stdout
    assert re.search(r"GET /flaky +open [\d.]+ min", report)
    assert re.search(r"GET /flaky +\d+ circuit_open", report)


def test_it_answers_while_every_worker_is_stuck_behind_ten_times_its_capacity(shop, tmp_path):
    (ice := tmp_path / "ice").touch()
    request = f"GET /freeze?while={ice} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n".encode()
    connections = []

    def all_are_stuck():
        if len(connections) < 500:
            connections.append(stack.enter_context(shop.connect()))
            connections[-1].sendall(request)
        return snapshot_of(shop)["in_flight"] == WORKERS and len(connections) >= 10 * WORKERS

    with ExitStack() as stack:
        try:
            eventually(all_are_stuck, seconds=60)
            assert "4 in flight" in guardrail("status").stdout
            guardrail("open", "/fast")
            assert "forced open" in guardrail("status").stdout
        finally:
            ice.unlink()
        assert all(each.recv(12) == b"HTTP/1.1 200" for each in connections)


def test_route_names_stay_text(shop):
    assert shop.get(quote(ODD_PATH)).status_code == 200
    guardrail("open", "dependency:\x1b[2J\u202e[/]")

    report = guardrail("status").stdout
    assert ODD_PATH in report
    assert "dependency:\\u001b[2J\\u202e[/]" in report


def test_watching_prints_a_json_line_for_each_poll(shop):
    with running("guardrail", "status", "--watch", "--json", "--every", "50ms") as watcher:
        first, second = (json.loads(watcher.stdout.readline())["servers"][0] for _ in "12")
        interrupt(watcher)
    assert first["name"] == "shop" and first["now"] < second["now"]


def test_watching_shows_rates_after_the_first_poll(shop):
    with running("guardrail", "status", "--watch", "--every", "50ms") as watcher:
        headings = (line for line in watcher.stdout if "4 workers" in line)
        assert "since the start" in next(headings)
        assert "a second" in next(headings)
        assert re.search(
            r"GET /healthz +- +0 +0 ", next(x for x in watcher.stdout if "/healthz" in x)
        )
        interrupt(watcher)


def test_with_no_server_it_says_where_to_look(no_servers):
    assert "first request" in guardrail("status", code=1).stderr
    assert as_json("status", code=1) == {"servers": []}


def test_an_unknown_server_is_answered_with_the_known_ones(shop):
    assert f"shop on 127.0.0.1:{shop.port}" in guardrail("status", "-s", "shpo", code=1).stderr


def test_a_state_folder_that_others_can_enter_is_an_error(no_servers):
    root_path().mkdir()
    root_path().chmod(0o777)
    assert "cannot be read" in guardrail("status", code=1).stderr


def test_without_the_extra_there_is_a_hint_of_one_line():
    code = "import sys; sys.modules['rich'] = None; from guardrail.__main__ import main; main()"
    ended = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1
    assert ended.stderr == "guardrail: the command needs the cli extra: pip install rich\n"


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (None, "-"),
        (0.00042, "0.4 ms"),
        (0.9996, "1 s"),
        (59.6, "60 s"),
        (600, "10 min"),
        (9000, "2.5 h"),
    ],
)
def test_durations_are_written_in_a_fitting_unit(seconds, words):
    assert format_duration(seconds) == words


def test_letters_of_any_script_are_printed_as_they_are():
    assert printable("/café/商品\n") == "/café/商品\\u000a"


def test_a_state_folder_that_does_not_exist_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_STATE_DIR", str(tmp_path / "typo"))
    assert "typo, which does not exist" in guardrail("status", code=1).stderr


def test_it_names_an_isolated_route_and_counts_abandoned_requests():
    slow = Traffic(steps((30, 12)), changing(3, constant(0.05), constant(3)), "reports")
    other = Traffic(steps((20, 12)), constant(0.01), "products")
    snapshot = simulate("threads", 8, slow, other, timeout=2).guards[0].snapshot()
    screen = Console(width=200, record=True, file=io.StringIO())
    screen.print(report_of(Facts(Seen("", "shop", snapshot), time.time())))
    report = screen.export_text()
    assert "1 route isolated" in report and "Abandoned" in report
    assert re.search(
        r"/reports +a cap of \d in all; it holds 6 of 8 threads; .* usually 50 ms", report
    )
    assert re.search(r"/reports +\d+ isolated", report)
