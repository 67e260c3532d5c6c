"""That each real server yields a wait, and that the guard acts on it. Figures are benchmarks'."""

import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from guardrail.cli.load_generator import send_traffic
from tests.support.nginx import nginx_before
from tests.support.servers import (
    GRANIAN,
    GUNICORN,
    HYPERCORN,
    UVICORN,
    WAITRESS,
    serve,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="socket ages are Linux's")

ASGI, WSGI = "tests.overload.apps:asgi", "tests.overload.apps:wsgi"
ONE_THREAD_WAITRESS = WAITRESS.replace("--threads=8", "--threads=1")
# The flood cannot fill these connections, which would get its route isolated instead.
ROOMY_GEVENT = f"{GUNICORN} -k gevent --worker-connections 20000"


@contextmanager
def held(server, path):
    path.with_suffix(".wanted").touch()
    with ThreadPoolExecutor() as pool:
        holder = pool.submit(server.get, "/hold")
        eventually(path.exists)
        try:
            yield
        finally:
            path.unlink()
        assert holder.result().status_code == 200


def ask(server, path, method="GET"):
    connection = server.connect()
    head = f"{method} {path} HTTP/1.1\r\nHost: test\r\nContent-Length: 0\r\nConnection: close\r\n"
    connection.sendall(f"{head}X-Forwarded-For: 192.0.2.1\r\n\r\n".encode())
    return connection


@pytest.mark.parametrize(
    ("command", "app", "env"),
    [
        pytest.param(UVICORN, ASGI, {}, id="uvicorn"),
        pytest.param(UVICORN, ASGI, {"OUTER": "1"}, id="uvicorn-outer-middleware"),
        pytest.param(HYPERCORN, ASGI, {"OUTER": "1"}, id="hypercorn"),
        pytest.param(GRANIAN, ASGI, {}, id="granian"),
        pytest.param(GUNICORN, WSGI, {}, id="gunicorn"),
        pytest.param(ONE_THREAD_WAITRESS, WSGI, {}, id="waitress"),
    ],
)
def test_the_wait_is_seen_and_a_client_that_gave_up_is_not_served(command, app, env, tmp_path):
    with serve(command, app, {"HOLD": str(tmp_path / "hold"), **env}) as server:
        server.get("/healthz")
        with held(server, tmp_path / "hold"):
            patient = ask(server, "/note/patient")
            time.sleep(0.05)  # granian's threads would hand the two over in either order
            quitter = ask(server, "/note/quitter")
            time.sleep(0.3)  # real time must pass for the kernel to count it
            quitter.close()
        with patient:
            assert patient.recv(12) == b"HTTP/1.1 200"
        report = server.get("/healthz").json()
        assert report["signals"] == ["socket"]
        assert report["waited"] >= 0.25
        assert report["ran"] == ["patient"]
        assert "each socket's age" in server.log()


@pytest.mark.parametrize(("command", "app"), [(GUNICORN, WSGI), (UVICORN, ASGI)])
def test_a_write_runs_though_its_client_gave_up(command, app, tmp_path):
    with serve(command, app, {"HOLD": str(tmp_path / "hold")}) as server:
        with held(server, tmp_path / "hold"):
            with ask(server, "/note/beacon", "POST"):
                time.sleep(0.1)
            time.sleep(0.2)
        eventually(lambda: server.get("/healthz").json()["ran"] == ["beacon"])


def test_a_client_that_closes_only_its_sending_side_is_served(tmp_path):
    with serve(GUNICORN, WSGI, {"HOLD": str(tmp_path / "hold")}) as server:
        with held(server, tmp_path / "hold"):
            client = server.connect()
            # Corked, the request and the close leave together however busy the machine is.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
            client.sendall(b"GET /note/half HTTP/1.0\r\n\r\n")
            client.shutdown(socket.SHUT_WR)
            time.sleep(0.3)
        with client:
            assert client.recv(12).endswith(b" 200")


def flood_is_shed_and_then_forgotten(url, path):
    stop = threading.Event()

    def stop_once_shed(seconds, results):
        if sum(bool(result.reason) for result in results) > 60:
            stop.set()

    with httpx.Client(base_url=url, timeout=60) as client, ThreadPoolExecutor() as pool:
        client.get("/healthz")
        flood = pool.submit(
            send_traffic, url + path, [(80, 60)], timeout=2, on_progress=stop_once_shed, stop=stop
        )
        checks = []
        while not flood.done():
            checks.append(client.get("/healthz").status_code)
            time.sleep(0.1)
        assert {(r.status, r.reason) for r in flood.result() if r.status} == {
            (200, None),
            (503, "overload"),
        }
        assert set(checks) == {200}
        eventually(lambda: all(client.get(path).status_code == 200 for _ in range(5)))
        return client.get("/healthz").json()


@pytest.mark.parametrize(
    ("command", "app", "env", "path"),
    [
        pytest.param(f"{UVICORN} --workers 2", ASGI, {"OUTER": "1"}, "/work", id="workers"),
        pytest.param(f"{UVICORN} --loop asyncio", ASGI, {}, "/work", id="asyncio"),
        pytest.param(UVICORN, ASGI, {}, "/pooled", id="pool"),
        pytest.param(ROOMY_GEVENT, WSGI, {}, "/pooled", id="gevent"),
    ],
)
def test_a_flood_is_shed_while_health_checks_pass(command, app, env, path):
    with serve(command, app, env) as server:
        flood_is_shed_and_then_forgotten(server.url, path)
        assert "is overloaded" in server.log()


@pytest.mark.parametrize("signal", ["header", "backlog"])
def test_a_flood_is_shed_behind_nginx_on_a_unix_socket(signal):
    env = {"STAMP": "X-Request-Start"} if signal == "header" else {}
    command = "gunicorn {app} -b unix:{socket}"
    with serve(command, WSGI, env) as server, nginx_before(server.socket_path, bool(env)) as url:
        assert flood_is_shed_and_then_forgotten(url, "/work")["signals"] == [signal]
