"""Stalled clients, refused uploads, forwarded addresses and restarts, on real servers."""

import socket
from contextlib import ExitStack

import httpx
import pytest

from tests.support.nginx import nginx_before
from tests.support.servers import DAPHNE, GUNICORN, HYPERCORN, UVICORN, free_port, serve
from tests.support.waiting import eventually

ASGI, WSGI = "tests.core.apps:asgi", "tests.core.apps:wsgi"
STALLS = {
    "upload": b"POST /capped/upload HTTP/1.1\r\nHost: a\r\nContent-Length: 9000\r\n\r\nonly this",
    "download": b"GET /capped/download HTTP/1.1\r\nHost: a\r\n\r\n",
}


@pytest.mark.parametrize(
    ("command", "app"),
    [(UVICORN, ASGI), (HYPERCORN, ASGI), (f"{GUNICORN} --threads 4", WSGI)],
    ids=["uvicorn", "hypercorn", "gunicorn"],
)
def test_stalled_clients_make_way_for_others(command, app):
    def status():
        return server.client.post("/capped/upload", content=b"a").status_code

    with serve(command, app) as server:
        for request in STALLS.values():
            with ExitStack() as connections:

                def fills_the_cap():
                    connections.enter_context(server.connect()).sendall(request)  # noqa: B023
                    return status() == 503

                eventually(fills_the_cap)
                eventually(lambda: status() == 200)
            eventually(lambda: server.get("/count").text == "1")
        assert "was cut off" in server.log()


@pytest.mark.parametrize(
    ("command", "app"),
    [("gunicorn {app} -b unix:{socket}", WSGI), ("uvicorn {app} --uds {socket}", ASGI)],
    ids=["gunicorn", "uvicorn"],
)
def test_a_refused_upload_reaches_its_client_through_nginx(command, app):
    sizes = [200_000] * 20 + [2_000_000] * 10 + [20_000_000] * 2
    with (
        serve(command, app) as server,
        nginx_before(server.socket_path) as url,
        httpx.Client(base_url=url, timeout=30) as client,
    ):
        paths = "/closed", "/refused"  # by the guard, and by a dependency
        statuses = {client.post(p, content=bytes(n)).status_code for p in paths for n in sizes}
    assert statuses == {503}


@pytest.mark.parametrize(
    ("command", "app"), [(GUNICORN, WSGI), (UVICORN, ASGI)], ids=["sync", "asgi"]
)
def test_a_refused_upload_that_never_ends_is_answered_at_once_and_then_given_up(command, app):
    with serve(command, app) as server, server.connect() as stalled:
        stalled.sendall(
            STALLS["upload"]
            .replace(b"/capped/upload", b"/closed")
            .replace(b"a\r\n", b"a\r\nConnection: close\r\n")
        )
        assert stalled.recv(12) == b"HTTP/1.1 503"
        while stalled.recv(1000):
            pass
        assert server.get("/count").status_code == 200


@pytest.mark.parametrize(
    "command",
    [f"{UVICORN} --forwarded-allow-ips *", f"{DAPHNE} --proxy-headers"],
    ids=["uvicorn", "daphne"],
)
@pytest.mark.parametrize(("trusted", "another_gets"), [("127.0.0.1", 200), ("10.0.0.0/8", 429)])
def test_trusted_proxies_decides_though_the_server_believes_anybody(command, trusted, another_gets):
    def status(claimed, real):
        return server.get(
            "/minutely", headers={"X-Forwarded-For": f"{claimed}, {real}"}
        ).status_code

    with serve(command, ASGI, {"TRUSTED": trusted}) as server:
        assert [status(f"192.0.2.{n}", "198.51.100.1") for n in range(3)] == [200, 200, 429]
        assert status("192.0.2.1", "198.51.100.2") == another_gets


def test_daphnes_root_path_header_takes_no_request_out_of_its_rule():
    with serve(DAPHNE, ASGI) as server:
        headers = {"Daphne-Root-Path": "/minutely/"}
        assert [server.get("/minutely", headers=headers).status_code for _ in range(3)] == [
            200,
            200,
            429,
        ]


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_counts_of_an_hour_or_more_outlive_a_restart(state_dir):
    port, paths = free_port(), ["/daily", "/total", "/minutely"]
    for expected in [200] * 3, [200] * 3, [429, 429, 200]:
        with serve(f"{GUNICORN} --workers 2", WSGI, port=port) as server:
            assert [server.get(path).status_code for path in paths] == expected
        eventually(lambda: is_closed(port))  # its workers die a moment after their master
    assert not any(b"127.0.0.1" in each.read_bytes() for each in state_dir.rglob("counts-*"))
