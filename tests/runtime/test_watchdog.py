"""A worker is stalled when it cannot take a request, and not merely because one takes long."""

import time
from contextlib import closing

import pytest

from guardrail import Guard, RateLimit
from guardrail._runtime import snapshots
from guardrail._shared.discovery import ListeningSocket, Server
from guardrail._shared.shared import SharedStore
from guardrail._shared.status import WorkerStatus
from guardrail.testing import ManualClock
from tests.support.servers import UVICORN
from tests.support.stage import ASGI, GUNICORN, WSGI, staged
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("state_dir")
THREADS = f"{GUNICORN} --threads 2"


@pytest.mark.parametrize(
    ("command", "app", "requests", "is_stalled"),
    [
        (GUNICORN, WSGI, 1, True),
        (THREADS, WSGI, 3, True),
        (THREADS, WSGI, 1, False),
        (UVICORN, ASGI, 3, False),
    ],
)
def test_long_requests_stall_a_worker_only_if_they_leave_it_no_room(
    command, app, requests, is_stalled, monkeypatch
):
    monkeypatch.setattr(snapshots, "_STALLED_AFTER", 1.2)
    with staged(command, app, {}) as stage:
        stage.hold("a")
        for number in range(1, requests):
            stage.send(f"/hold/{number}")
        with closing(next(SharedStore.running_servers())) as store:
            status, later = store.record(WorkerStatus, "0"), time.monotonic() + 1.5
            if is_stalled:
                eventually(
                    lambda: snapshots.take_snapshot(store, time.monotonic()).workers[0].stalled_for
                )
                for name in "a12":
                    stage.release(name)
            eventually(lambda: status.well_at > later)


def test_a_worker_that_is_never_seen_well_is_stalled_from_the_first_look():
    runtime = Guard(clock=(clock := ManualClock()))._runtime
    runtime.sharing.join(Server(ListeningSocket("127.0.0.1", 8000, 1)), "", lambda: "socket")
    try:
        runtime.watchdog.queued = lambda: 1
        for _ in range(2):
            clock.advance(60)
            runtime.watchdog.check()
        assert snapshots.take_snapshot(runtime.store, clock()).workers[0].stalled_for >= 60
    finally:
        runtime.sharing.leave()


def test_only_a_request_from_the_server_shows_that_a_worker_is_free(guarded):
    clock = ManualClock()
    guard = Guard(limits={"x": RateLimit("9/second")}, clock=clock)
    guarded(guard=guard).call()
    arrived = clock()
    clock.advance(5)
    guard.limit("x").spend("key")
    assert guard._runtime.context.last_arrival == arrived
