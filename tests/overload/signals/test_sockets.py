"""What the kernel says of a connection, and what follows from it."""

import socket
import struct
import sys
import time
from contextlib import contextmanager

import pytest

from guardrail import Guard
from guardrail._clients import libc
from guardrail._core.request import QueueWait
from guardrail._overload.signals import netlink, tcp
from guardrail._overload.signals.socket_table import CLOSED, SocketTable
from guardrail._shared.discovery import Server
from guardrail.wsgi._waits import WsgiWaitReader
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these signals are Linux's")

ESTABLISHED, RESET, CLOSE_WAIT = 1, 7, 8


@contextmanager
def connection(listen_on="127.0.0.1", connect_to="127.0.0.1"):
    with socket.create_server((listen_on, 0)) as listener:
        port = listener.getsockname()[1]
        with socket.create_connection((connect_to, port)) as client:
            accepted, peer = listener.accept()
            with accepted:
                yield client, accepted, {"server": (listen_on, port), "client": peer}


@pytest.mark.parametrize(
    ("state", "since_sent", "since_data", "since_packet", "segments_sent", "wait"),
    [
        pytest.param(ESTABLISHED, 900, 900, 900, 0, QueueWait(0.9), id="waiting"),
        pytest.param(CLOSE_WAIT, 900, 900, 900, 0, QueueWait(0.9), id="half-closed"),
        pytest.param(CLOSE_WAIT, 900, 900, 600, 0, QueueWait(0.9, 0.3), id="gave-up"),
        pytest.param(CLOSE_WAIT, 950, 900, 600, 1, QueueWait(0.9, 0.3), id="kept-alive-gave-up"),
        pytest.param(CLOSE_WAIT, 4, 900, 4, 1, QueueWait(0.004), id="pipelined"),
        pytest.param(CLOSE_WAIT, 900, 900, 700, 1, QueueWait(0.9), id="late-acknowledgement"),
        pytest.param(RESET, 900, 900, 900, 0, QueueWait(0.9, 0.9), id="reset"),
        pytest.param(0, 0, 0, 0, 0, None, id="zeros"),
        pytest.param(ESTABLISHED, 0, 0, 0, 0, None, id="zeros-but-the-state"),
    ],
)
def test_tcp_info(state, since_sent, since_data, since_packet, segments_sent, wait):
    info = struct.pack("=B43xI4xII96xI", state, since_sent, since_data, since_packet, segments_sent)
    assert tcp.wait_from_info(info) == wait


def test_a_kernel_that_reports_zeros_gives_no_signal(monkeypatch):
    monkeypatch.setattr(libc, "socket_option", lambda descriptor, level, option, size: bytes(size))
    with connection() as (_, accepted, _):
        reader = WsgiWaitReader(Guard()._runtime)
        assert reader.read({"gunicorn.socket": accepted}) == ("none", None)
        assert tcp.queue_length(accepted.fileno()) is None


def test_a_pipelined_request_has_neither_its_connections_age_nor_a_departure():
    with connection() as (client, accepted, _):
        client.sendall(b"one two")
        client.shutdown(socket.SHUT_WR)
        time.sleep(0.1)
        responded = time.monotonic()
        accepted.sendall(b"one")
        client.recv(3)
        wait = tcp.wait_of_descriptor(accepted.fileno())
        assert wait.seconds <= time.monotonic() - responded + 0.02
        assert wait.left_after is None


def test_on_a_unix_socket_only_a_full_close_is_a_departure():
    client, accepted = socket.socketpair()
    with client, accepted:
        client.shutdown(socket.SHUT_WR)
        assert not tcp.has_left(accepted.fileno())
        client.close()
        assert tcp.has_left(accepted.fileno())


def test_with_a_header_the_departure_still_comes_from_the_socket():
    reader = WsgiWaitReader(Guard(request_start_header="X-Start")._runtime)
    with connection() as (client, accepted, _):
        environ = {"gunicorn.socket": accepted, "HTTP_X_START": f"t={time.time() - 100:.3f}"}
        client.sendall(b"GET")
        assert reader.read(environ)[1].left_after is None
        time.sleep(0.1)
        client.close()
        eventually(lambda: reader.has_left(environ))
        time.sleep(0.05)
        signal, wait = reader.read(environ)
        assert signal == "header" and 0.05 <= wait.left_after < 99 < wait.seconds


def test_a_reader_never_raises():
    class Broken:
        def fileno(self):
            raise RuntimeError

    runtime = Guard()._runtime
    runtime.server = Server(None)
    reader, environ = WsgiWaitReader(runtime), {"gunicorn.socket": Broken()}
    assert reader.read(environ) == ("none", None) and not reader.has_left(environ)


def test_a_missing_socket_is_a_departure_unless_its_address_was_forwarded():
    table = SocketTable()
    with connection() as (_, _, scope):
        missing = scope | {"client": ("127.0.0.1", 443), "headers": [(b"host", b"127.0.0.1")]}
        assert table.wait_of(missing) is None  # that host is not yet known to connect directly
        assert table.wait_of(scope).left_after is None
        assert table.wait_of(missing) is CLOSED
        assert table.wait_of(missing | {"headers": [(b"x-forwarded-for", b"127.0.0.1")]}) is None


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_a_connection_to_a_wildcard_address_is_found(host):
    assert "127.0.0.1" in netlink.local_addresses(socket.AF_INET)
    with connection("0.0.0.0", host) as (_, _, scope):
        wait = SocketTable().wait_of(scope | {"headers": [(b"host", f"{host}:80".encode())]})
        assert wait and wait.left_after is None
