"""Each real server's wait, against the true one. A slow machine lengthens both."""

import json
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.servers import GRANIAN, GUNICORN, HYPERCORN, UVICORN, serve
from tests.support.tools import require_tool
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these signals are Linux's")

ASGI, WSGI = "tests.overload.signals.apps:asgi", "tests.overload.signals.apps:wsgi"
GUNICORN_UNIX, UVICORN_UNIX = "gunicorn {app} -b unix:{socket}", "uvicorn {app} --uds {socket}"
HELD = 0.2
TICK = 0.02  # the kernel's clock is coarse


def ask(server, query="", wrap=lambda connection: connection):
    sent = time.monotonic()
    connection = wrap(server.connect())
    connection.sendall(f"GET /?sent={sent}&{query} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
    return connection


def reading(connection):
    with connection, connection.makefile("rb") as response:
        return json.loads(next(line for line in response if line.startswith(b"{")))


@contextmanager
def held(server, path):
    """Queues a request that keeps the worker, and yields a function that waits for it to start."""
    holder = ask(server, f"hold={path}")
    try:
        yield lambda: eventually(path.exists)
    finally:
        path.unlink(missing_ok=True)
    reading(holder)


@pytest.mark.parametrize(
    ("command", "app", "signal"),
    [
        pytest.param(GUNICORN_UNIX, WSGI, "backlog", id="sync"),
        pytest.param(f"{GUNICORN_UNIX} -k gthread", WSGI, "backlog", id="gthread"),
        pytest.param(f"{GUNICORN_UNIX} -k gevent", WSGI, "backlog", id="gevent"),
        pytest.param(
            "waitress --unix-socket={socket} --threads=1 {app}", WSGI, "backlog", id="waitress"
        ),
        pytest.param(f"{UVICORN_UNIX} --loop uvloop", ASGI, "backlog", id="uvloop"),
        pytest.param(f"{UVICORN_UNIX} --loop asyncio", ASGI, "backlog", id="asyncio"),
        pytest.param(GUNICORN, WSGI, "socket", id="sync-tcp"),
        pytest.param(UVICORN, ASGI, "socket", id="uvicorn-tcp"),
        pytest.param(HYPERCORN, ASGI, "socket", id="hypercorn-tcp"),
        pytest.param(f"{GRANIAN} --host 0.0.0.0", ASGI, "socket", id="granian-wildcard"),
    ],
)
def test_a_wait_and_a_departure_are_seen(command, app, signal, tmp_path):
    with serve(command, app) as server:
        assert reading(ask(server))["signal"] == signal
        with held(server, tmp_path / "hold") as started:
            started()
            # The first marks the queue, and the others wait while it works.
            queued = [ask(server, f"work={HELD}"), *(ask(server) for _ in range(4))]
            quitter = ask(server, "note=quitter")
            time.sleep(HELD)  # real time must pass for the kernel to count it
            quitter.close()
        readings = [reading(each) for each in queued]
        assert {(r["signal"], r["left_after"], r["has_left"]) for r in readings} == {
            (signal, None, False)
        }
        assert max(r["seconds"] for r in readings) >= HELD / 2
        if app == WSGI:  # a loop's lag may have begun before the request came
            assert all(r["seconds"] <= r["true"] + TICK for r in readings)
        note = eventually(lambda: reading(ask(server, "notes")).get("quitter"))
        assert note["has_left"] and note["left_after"] is not None
        if app == WSGI and signal == "backlog":
            eventually(lambda: reading(ask(server))["seconds"] == 0)


def test_workers_count_together_and_requests_that_no_guard_sees_count_too(tmp_path):
    with serve(f"{GUNICORN_UNIX} -w 2", WSGI) as server:
        with held(server, tmp_path / "a") as first, held(server, tmp_path / "b") as second:
            first(), second()
            began = time.monotonic()
            queued = [ask(server, "work=0.02" + "&unseen" * (i % 2)) for i in range(20)]
            spread = time.monotonic() - began  # two workers may count their requests out of order
        with ThreadPoolExecutor(len(queued)) as pool:
            readings = list(filter(None, pool.map(reading, queued)))
        assert all(r["seconds"] <= r["true"] + spread for r in readings)
        assert max(r["seconds"] for r in readings) >= 0.04


def test_the_wait_before_a_tls_handshake_is_seen(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    command = [require_tool("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False

    def finish(connection):
        secure = context.wrap_socket(connection)
        secure.sendall(f"GET /?sent={sent}&work=0.05 HTTP/1.0\r\n\r\n".encode())
        return reading(secure)

    with serve(f"{GUNICORN} --certfile {certificate} --keyfile {key}", WSGI) as server:
        sent = time.monotonic()
        readings = [finish(each) for each in [server.connect() for _ in range(6)]]
        assert {r["signal"] for r in readings} == {"backlog"}
        assert all(r["seconds"] <= r["true"] + TICK for r in readings)
        assert max(r["seconds"] for r in readings) >= 0.05
        assert "the queue of connections" in server.log()


def test_a_slow_middleware_outside_the_guard_is_no_queue():
    with serve(UVICORN, ASGI) as server:
        eventually(lambda: reading(ask(server, "outer=0.2"))["seconds"] < 0.1, seconds=60)
