"""Finds an ASGI request's TCP connection by its addresses, on servers that hide the socket."""

import socket
from collections.abc import Iterator, Mapping
from typing import Any

from guardrail._core.request import QueueWait
from guardrail._overload.signals import netlink, tcp

CLOSED = QueueWait(0.0, left_after=0.0)  # the server has closed the connection, and its age is lost

_WILDCARDS = "0.0.0.0", "::"
_MOST_PEERS = 1024
_MOST_ADDRESSES = 16  # each costs a look-up
_NAME_THE_SERVER = b"host", b"origin", b"referer"


class SocketTable:
    """The kernel's table of connections, and the hosts that have been found in it."""

    def __init__(self) -> None:
        self._peers: dict[str, str] = {}  # each with the local address that it last connected to

    def wait_of(self, scope: Mapping[str, Any]) -> QueueWait | None:
        """None if the addresses are not those of a connection, or the kernel does not tell."""
        if scope.get("http_version") == "3":  # it is on UDP
            return None
        try:
            return self._look_up(scope, _address(scope["server"]), _address(scope["client"]))
        except (OSError, LookupError, ValueError, TypeError, OverflowError):
            return None

    def _look_up(
        self, scope: Mapping[str, Any], server: tuple[str, int], client: tuple[str, int]
    ) -> QueueWait | None:
        peer = client[0]
        if not client[1]:  # a forwarded address
            return None
        # granian gives the address that it listens on, and not the one that the client chose.
        hosts = self._local_hosts(scope, peer) if server[0] in _WILDCARDS else server[:1]
        for tried, host in enumerate(hosts):
            if tried == _MOST_ADDRESSES:
                return None
            if info := netlink.tcp_info((host, server[1]), client):
                if len(self._peers) >= _MOST_PEERS:
                    self._peers.clear()
                self._peers[peer] = host
                return tcp.wait_from_info(info)
        return CLOSED if peer in self._peers and not _is_forwarded(scope, peer) else None

    def _local_hosts(self, scope: Mapping[str, Any], peer: str) -> Iterator[str]:
        if known := self._peers.get(peer):
            yield known
        yield from netlink.local_addresses(socket.AF_INET6 if ":" in peer else socket.AF_INET)
        if peer.startswith("127."):  # all of that network is local, though only one is listed
            named = dict(scope.get("headers", ())).get(b"host", b"")
            if named.startswith(b"127."):
                yield named.decode().partition(":")[0]


def _address(address: Any) -> tuple[str, int]:
    return str(address[0]).removeprefix("::ffff:"), int(address[1])


def _is_forwarded(scope: Mapping[str, Any], peer: str) -> bool:
    """Whether the address may come from a header. Servers let the user choose which."""
    wanted, headers = peer.encode(), scope.get("headers", ())
    return any(wanted in value for name, value in headers if name not in _NAME_THE_SERVER)
