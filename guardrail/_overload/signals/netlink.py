"""Asks the Linux kernel about sockets (sock_diag) and about the host's addresses."""

import _socket  # gevent replaces the public module's socket type
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import closing

from guardrail._clients import libc

_ROUTE, _SOCK_DIAG = 0, 4  # protocols
_ERROR, _BY_FAMILY, _GET_ADDRESSES = 2, 20, 22  # types of message
_REQUEST, _DUMP = 0x1, 0x300
_ANY_STATE, _ANY_COOKIE = 2**32 - 1, 2**64 - 1
_HEADER = struct.Struct("=IHH8x")  # the length, the type, flags
_ATTRIBUTE = struct.Struct("=HH")  # the length, the type

_TCP_REQUEST = struct.Struct("=BBBxI 2s2s16s16s4xQ")
_TCP_REPLY_SIZE, _TCP_INFO, _LISTENING = 72, 2, 10
_UNIX_REQUEST = struct.Struct("=B3xIIIQ")
_UNIX_REPLY_SIZE, _SHOW_QUEUE, _QUEUE = 16, 0x10, 4
_ADDRESS_REPLY_SIZE, _ADDRESS, _LOCAL_ADDRESS = 8, 1, 2


class _Link(_socket.socket):
    def __init__(self, protocol: int) -> None:
        super().__init__(socket.AF_NETLINK, socket.SOCK_DGRAM, protocol)
        self.pid = os.getpid()

    def __del__(self) -> None:
        self.close()

    def ask(self, kind: int, flags: int, body: bytes) -> bytes:
        libc.send(self.fileno(), _HEADER.pack(_HEADER.size + len(body), kind, flags) + body)
        return libc.receive(self.fileno())


_idle_links: list[_Link] = []  # each serves one thread at a time, so that replies do not mix


def tcp_info(server: tuple[str, int], client: tuple[str, int]) -> bytes | None:
    """A connection's TCP_INFO, or None if there is no such connection. Raises OSError."""
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    wanted = family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _ANY_STATE
    ports = server[1].to_bytes(2), client[1].to_bytes(2)
    hosts = socket.inet_pton(family, server[0]), socket.inet_pton(family, client[0])
    try:
        reply = _describe_socket(_TCP_REQUEST.pack(*wanted, *ports, *hosts, _ANY_COOKIE))
    except FileNotFoundError:
        return None
    if reply[1] == _LISTENING:  # the nearest match for a connection that does not exist
        return None
    return dict(_attributes(reply, _TCP_REPLY_SIZE)).get(_TCP_INFO)


def unix_queue_length(inode: int) -> int | None:
    """How many connections a listening Unix socket has yet to accept."""
    request = _UNIX_REQUEST.pack(socket.AF_UNIX, _ANY_STATE, inode, _SHOW_QUEUE, _ANY_COOKIE)
    try:
        queue = dict(_attributes(_describe_socket(request), _UNIX_REPLY_SIZE)).get(_QUEUE)
    except OSError:
        return None
    return int(struct.unpack_from("=I", queue)[0]) if queue else None


def local_addresses(family: int) -> list[str]:
    """The addresses of the host's interfaces, as many as fit in one reply. Raises OSError."""
    with closing(_Link(_ROUTE)) as link:
        replies = link.ask(_GET_ADDRESSES, _REQUEST | _DUMP, struct.pack("B7x", family))
    addresses = []
    while len(replies) >= _HEADER.size:
        size = max(_HEADER.size, _HEADER.unpack_from(replies)[0])
        found = dict(_attributes(replies[_HEADER.size : size], _ADDRESS_REPLY_SIZE))
        if address := found.get(_LOCAL_ADDRESS) or found.get(_ADDRESS):
            addresses.append(socket.inet_ntop(family, address))
        replies = replies[size:]
    return addresses


def _describe_socket(request: bytes) -> bytes:
    try:
        link = _idle_links.pop()
    except IndexError:
        link = _Link(_SOCK_DIAG)
    if link.pid != os.getpid():  # the parent of a fork still uses it
        link = _Link(_SOCK_DIAG)
    if not (reply := link.ask(_BY_FAMILY, _REQUEST, request)):
        raise OSError("the kernel did not reply")
    _idle_links.append(link)
    if _HEADER.unpack_from(reply)[1] == _ERROR:
        raise OSError(-struct.unpack_from("=i", reply, _HEADER.size)[0], "sock_diag failed")
    return reply[_HEADER.size :]


def _attributes(reply: bytes, offset: int) -> Iterator[tuple[int, bytes]]:
    while offset + _ATTRIBUTE.size <= len(reply):
        size, kind = _ATTRIBUTE.unpack_from(reply, offset)
        yield kind, reply[offset + _ATTRIBUTE.size : offset + size]
        offset += max(4, size + 3 & ~3)
