"""Connects to a node that was announced by its address, and has a certificate for a name."""

from collections.abc import Sequence
from functools import cache
from typing import Any


class CertificateNames:
    """A node's certificate may be for its address, its own host name, or a host in the URL."""

    def __init__(self, in_url: Sequence[str]) -> None:
        self._in_url = in_url
        self._announced: dict[str, str] = {}  # by address
        self._accepted: dict[str, str] = {}

    def learn(self, servers: Sequence[list[Any]]) -> None:
        """Records the host names in a part of the reply to CLUSTER SLOTS."""
        for host, *details in servers:
            facts = details[2] if details[2:] else []
            if name := dict(zip(facts[::2], facts[1::2], strict=False)).get("hostname"):
                self._announced[host] = name

    def connect(self, kind: Any, options: dict[str, Any]) -> Any:
        """Returns an open connection of that class of redis-py's."""
        host = options.get("host", "")
        names = self._accepted.get(host), host, self._announced.get(host), *self._in_url
        *first, last = [*dict.fromkeys(filter(None, names))] or [host]
        for name in first:
            try:
                return self._connect_as(name, kind, options)
            except Exception as error:
                if "certificate is not valid for" not in str(error):  # redis-py keeps only the text
                    raise
        return self._connect_as(last, kind, options)

    def _connect_as(self, name: str, kind: Any, options: dict[str, Any]) -> Any:
        host = options.get("host", "")
        connection = (kind if name == host else _expecting(name, kind))(**options)
        connection.connect()
        self._accepted[host] = name
        return connection


@cache
def _expecting(name: str, kind: Any) -> Any:
    """Returns a subclass that checks for that name, as redis-py has no option for it."""

    class Named(kind):  # type: ignore[misc]
        host: str

        def _wrap_socket_with_ssl(self, sock: object) -> object:
            address, self.host = self.host, name
            try:
                return super()._wrap_socket_with_ssl(sock)
            finally:
                self.host = address

    return Named
