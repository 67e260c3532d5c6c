"""A worker that cannot see its queue says so."""

import time
from types import SimpleNamespace

from guardrail import Guard
from guardrail._overload.signals import status as wait_signal
from guardrail._shared.discovery import Server
from guardrail.metrics import exposition
from guardrail.wsgi._waits import WsgiWaitReader
from tests.cli.support import guardrail, snapshot_of
from tests.support.servers import GRANIAN_WSGI, serve


def on_a_server(**options):
    guard = Guard(**options)
    guard._runtime.sharing.join(Server(None), "", lambda: "none")
    return guard, WsgiWaitReader(guard._runtime)


def is_blind(guard):
    return guard.snapshot().workers[0].blind


def test_the_log_and_the_status_give_the_remedy(state_dir):
    with serve(GRANIAN_WSGI, "tests.overload.signals.apps:wsgi", {"ADAPTIVE": "1"}) as server:
        assert {server.get("/").json()["signal"] for _ in range(3)} == {"none"}
        assert server.log().count("this worker cannot see") == 1
        assert snapshot_of(server)["workers"][0]["blind"]
        status = " ".join(guardrail("status").stdout.split())
        assert "1 worker cannot see" in status and "set request_start_header" in status


def test_it_is_a_warning_and_a_metric_for_as_long_as_adaptive_is_on(own_log):
    guard, reader = on_a_server()
    reader.read({})
    (warning,) = (each.message for each in own_log.records if each.levelname == "WARNING")
    assert "set request_start_header" in warning
    assert b"guardrail_workers_blind 1.0" in exposition(guard)
    guard._runtime.reconfigure(Guard(adaptive=False)._runtime.settings)
    assert b"guardrail_workers_blind 0.0" in exposition(guard)


def test_a_test_client_is_not_blind():
    WsgiWaitReader((guard := Guard())._runtime).read({})
    assert not is_blind(guard)


def test_only_a_header_that_stays_away_makes_it_blind(monkeypatch):
    now = 0.0
    monkeypatch.setattr(wait_signal, "time", SimpleNamespace(monotonic=lambda: now))
    guard, reader = on_a_server(request_start_header="X-Start")
    stamped = {"HTTP_X_START": f"t={time.time() - 1:.3f}"}
    for environ in {}, stamped, *[{}] * 100, stamped:
        reader.read(environ)
        assert not is_blind(guard)
    now = 3600.0
    reader.read({})
    assert not is_blind(guard) and guard.snapshot().workers[0].signal == "header"
    for _ in range(10):
        reader.read({})
    assert is_blind(guard)
    reader.read(stamped)
    assert not is_blind(guard)
