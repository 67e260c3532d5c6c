"""A connection's age, from Linux's TCP_INFO. It includes the time spent in the accept backlog."""

import ctypes
import socket
import struct
import sys
import threading
from functools import cache
from typing import Any

from guardrail._policies.overload.backlog import Wait

AVAILABLE = sys.platform == "linux"

_TCP_INFO = 11
_INFO = struct.Struct("B51xII")  # the state; ms since the client's last data, and last packet
_InfoBuffer = ctypes.c_char * _INFO.size
_RESET, _CLIENT_CLOSED = 7, 8
# A client may close its sending side with its request and still await the answer. One that
# closes it this much later has given up.
_GAVE_UP_AFTER_MS = 50


def _wait(info: bytes | ctypes.Array[ctypes.c_char], offset: int = 0) -> Wait:
    state, since_data, since_packet = _INFO.unpack_from(info, offset)
    closed_later = state == _CLIENT_CLOSED and since_data - since_packet >= _GAVE_UP_AFTER_MS
    return Wait(since_data / 1000, closed_later or state == _RESET)


@cache
def _getsockopt() -> Any:
    return ctypes.PyDLL(None).getsockopt


def wait_of_descriptor(descriptor: int) -> Wait | None:
    """None for anything but a TCP socket. uvloop's sockets would duplicate the descriptor."""
    info, size = _InfoBuffer(), ctypes.c_uint(_INFO.size)
    failed = _getsockopt()(descriptor, socket.IPPROTO_TCP, _TCP_INFO, info, ctypes.byref(size))
    return None if failed else _wait(info)


class SocketTable:
    """Asks the kernel about a connection by its addresses (sock_diag), whatever the server."""

    _NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _INFO_ATTRIBUTE = 4, 20, 1, 2
    _QUESTION = struct.Struct("=IHHII BBBxI 2s2s16s16sIQ")
    _ATTRIBUTE = struct.Struct("=HH")
    _STATE_AT, _ATTRIBUTES_AT, _LISTENING = 17, 88, 10

    def __init__(self) -> None:
        self._threads = threading.local()
        self._last_found: tuple[str, float] = "", 0.0

    def wait_of(self, server: tuple[str, Any], client: tuple[str, Any]) -> Wait | None:
        try:
            if not int(client[1]):  # a forwarded address
                return None
            wait = self._read(self._ask(server, client))
        except (OSError, ValueError, TypeError, OverflowError):
            return None
        if wait:
            self._last_found = client[0], wait.seconds
            return wait
        # That host is a real peer, so the server has closed this connection behind the request.
        host, seconds = self._last_found
        return Wait(seconds, gone=True) if client[0] == host else None

    def _read(self, answer: bytes) -> Wait | None:
        if len(answer) < self._ATTRIBUTES_AT or answer[self._STATE_AT] == self._LISTENING:
            return None
        offset = self._ATTRIBUTES_AT
        while offset + self._ATTRIBUTE.size + _INFO.size <= len(answer):
            size, kind = self._ATTRIBUTE.unpack_from(answer, offset)
            if kind == self._INFO_ATTRIBUTE:
                return _wait(answer, offset + self._ATTRIBUTE.size)
            offset += max(4, size + 3 & ~3)
        return None

    def _ask(self, server: tuple[str, Any], client: tuple[str, Any]) -> bytes:
        family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
        head = self._QUESTION.size, self._BY_FAMILY, self._REQUEST, 0, 0
        wanted = family, socket.IPPROTO_TCP, 1 << (self._INFO_ATTRIBUTE - 1), 0xFFFFFFFF
        ports = int(server[1]).to_bytes(2), int(client[1]).to_bytes(2)
        hosts = socket.inet_pton(family, server[0]), socket.inet_pton(family, client[0])
        link = getattr(self._threads, "link", None)
        if link is None:
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            link = self._threads.link = _Link(socket.AF_NETLINK, kind, self._NETLINK_SOCK_DIAG)
        link.send(self._QUESTION.pack(*head, *wanted, *ports, *hosts, 0, 2**64 - 1))
        return link.recv(2048)


class _Link(socket.socket):
    def __del__(self) -> None:
        self.close()
