"""That each real server's pool is found, and that a route which hangs leaves a part of it."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from guardrail.cli.load_generator import send_traffic
from tests.support.servers import GUNICORN, UVICORN, UWSGI, WAITRESS, serve
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="departures are seen on Linux")

THREADS = f"{GUNICORN} --threads 8"


@contextmanager
def running(command, tmp_path):
    app = "tests.isolation.apps:" + ("asgi" if "uvicorn" in command else "wsgi")
    with serve(command, app, {"HANG": str(tmp_path / "hang")}) as server:
        server.get("/products")
        yield server


@contextmanager
def traffic(url, rate):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(send_traffic, url, [(rate, 60)], timeout=1, keep_alive=False, stop=stop)
        try:
            yield
        finally:
            stop.set()


@pytest.mark.parametrize(
    ("command", "path", "pool"),
    [
        pytest.param(THREADS, "/reports", "8 threads", id="gthread"),
        pytest.param(THREADS, "/stream", "8 threads", id="streams"),
        pytest.param(f"{GUNICORN} -w 4", "/reports", "4 workers", id="sync"),
        pytest.param(
            f"{GUNICORN} -k gevent --worker-connections 16",
            "/reports",
            "16 connections",
            id="gevent",
        ),
        pytest.param(WAITRESS, "/reports", "8 threads", id="waitress"),
        pytest.param(f"{UWSGI} --master --processes 4", "/reports", "4 workers", id="uwsgi"),
        pytest.param(UVICORN, "/reports", "40 threads", id="def handlers"),
    ],
)
def test_a_route_that_hangs_is_isolated_until_it_recovers(command, path, pool, tmp_path):
    with running(command, tmp_path) as server, traffic(server.url + path, 30):
        (tmp_path / "hang").touch()
        eventually(lambda: "is isolated" in server.log(), seconds=40)
        assert f"GET {path} holds" in server.log()
        assert f"of {pool}; its requests take over" in server.log()
        assert server.get("/products").text.strip('"') == "products"
        refused = server.get(path)
        assert (refused.status_code, refused.headers["guardrail-reason"]) == (503, "isolated")
        assert ("busy" in refused.json()) == (path == "/reports")
        gauge = f'guardrail_isolated{{mode="enforce",route="GET {path}"}} 1'
        assert gauge in server.get("/metrics").text

        (tmp_path / "hang").unlink()
        eventually(lambda: f"the isolation of GET {path} ended" in server.log(), seconds=40)
        assert gauge not in server.get("/metrics").text
        assert "failed" not in server.log()


@pytest.mark.parametrize("path", ["/query", "/busy-loop"])
def test_a_burst_on_def_dependencies_does_not_deadlock_their_pool(path, tmp_path):
    with running(UVICORN, tmp_path) as server, ExitStack() as stack:
        clients = [stack.enter_context(server.connect()) for _ in range(120)]
        # So that the whole burst is read in one turn of the loop.
        stack.enter_context(server.connect()).sendall(b"GET /block HTTP/1.1\r\nHost: a\r\n\r\n")
        time.sleep(0.1)
        for client in clients:
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


@pytest.mark.parametrize("command", [THREADS, UVICORN], ids=["gunicorn", "uvicorn"])
def test_a_response_whose_client_has_left_counts_as_abandoned(command, tmp_path):
    with running(command, tmp_path) as server:
        with pytest.raises(httpx.TimeoutException):
            server.get("/slow", timeout=0.25)
        server.get("/slow")
        for outcome in "abandoned", "success":
            line = f'guardrail_requests_total{{outcome="{outcome}",route="GET /slow"}} 1'
            eventually(lambda line=line: line in server.get("/metrics").text)
