"""Finds the Redis that holds a guard's keys, and connects to it. All of it blocks.

The keys of one guard have the same {tag}, so even in a cluster they lie on one node.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from guardrail._config.errors import ConfigError, Problem

T = TypeVar("T")
Address = tuple[str, int]

_TIMEOUT = 0.25
_CONNECT_TIMEOUT = 1.0  # generous, as no request waits longer than the other one
_SENTINEL_PORT = 26379
_DATABASE = re.compile(r"/?[0-9]*/?")
_SENTINEL_URL = re.compile(r"([^/?#]*@)?([^/?#@]+)/([^/?#]+)(.*)")
_BAD_URL = (
    "this URL cannot be used; write redis://[user:password@]host[:port][/database] or "
    "redis+sentinel://[user:password@]host[:port],host[:port]/service[/database], "
    "with a password's special characters percent-encoded and only options that redis-py knows"
)


class Primary:
    """What a URL names: one server, a node of a cluster, or the sentinels that watch a service."""

    def __init__(self, url: str, tag: str) -> None:
        try:
            import redis.crc
        except ImportError:
            raise ConfigError("redis: redis-py is missing; add the redis extra") from None
        self._redis: Any = redis
        self._slot = redis.crc.key_slot(tag.encode())
        self._nodes: list[Address] = []  # that can say where the primary is, the likeliest first
        self._sentinels: dict[Address, Any] = {}
        self.address: Address | None = None  # where it was last found
        self.service = ""
        try:
            self._read(url)
        except Exception:  # its message may quote the password
            raise ConfigError(Problem(("redis",), _BAD_URL)) from None
        if self._must_be_a_cluster and self._options.get("db"):
            raise ConfigError("redis: a cluster has only database 0; leave the number out")

    def connect(self) -> Any:
        """Finds the primary anew, and returns redis-py's connection to it."""
        if self._nodes and not self.service:
            self.address, connection = self._ask_each(self._ask_node)
            return connection or self.connect_again()
        self.address = self.ask_sentinels() if self.service else None
        return self.connect_again()

    def connect_again(self) -> Any:
        """Another connection to where it was last found."""
        connection = self._connection(self.address)
        connection.connect()
        return connection

    def ask_sentinels(self) -> Address:
        return self._ask_each(self._ask_sentinel)

    def close(self) -> None:
        for connection in list(self._sentinels.values()):
            connection.disconnect()

    def without_passwords(self, text: str) -> str:
        for password in filter(None, (self._options.get("password"), self._sign_in["password"])):
            text = text.replace(password, "***")
        return text

    def _read(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        scheme, _, kind = scheme.partition("+")
        self._must_be_a_cluster = kind == "cluster"
        if kind == "sentinel":
            user, hosts, service, tail = _SENTINEL_URL.fullmatch(rest).groups("")  # type: ignore[union-attr]
            self._nodes = [*map(_sentinel_address, hosts.split(","))]
            self.service, rest = unquote(service), f"{user}sentinel{tail}"
        _check_form(url := f"{scheme}://{rest}")
        given = self._redis.connection.parse_url(url)
        self._kind = given.pop("connection_class", self._redis.Connection)
        self._sign_in = {
            key: given.pop(f"sentinel_{key}", None) for key in ("username", "password")
        }
        given.pop("max_connections", None)
        self.timeout = float(given.pop("socket_timeout", _TIMEOUT))
        patience = max(self.timeout, _CONNECT_TIMEOUT)
        self._options = {
            "socket_timeout": patience,
            "socket_connect_timeout": patience,
            **given,
            "protocol": 2,
            "decode_responses": True,
        }
        unused = self._connection(None)  # it checks the options
        if not (self._nodes or scheme == "unix"):
            self._nodes = [(unused.host, unused.port)]
        if not self.timeout > 0:
            raise ValueError

    def _connection(self, address: Address | None, **changes: object) -> Any:
        where = {"host": address[0], "port": address[1]} if address else {}
        return self._kind(**(self._options | where | changes))

    def _ask_each(self, ask: Callable[[Address], T]) -> T:
        """The first answer. A node that gives none is asked last from then on."""
        for node in list(self._nodes):
            try:
                return ask(node)
            except Exception as error:
                self._nodes = [*(each for each in self._nodes if each != node), node]
                problem = error
        raise problem

    def _ask_sentinel(self, node: Address) -> Address:
        if node not in self._sentinels:
            self._sentinels[node] = self._connection(node, db=0, **self._sign_in)
        connection = self._sentinels[node]
        connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)
        if not (found := connection.read_response()):
            raise OSError(f"no sentinel knows the service {self.service!r}")
        return found[0], int(found[1])

    def _ask_node(self, node: Address) -> tuple[Address, Any]:
        """The primary and, if that is the node itself, the connection: TLS makes them dear."""
        connection, owner = self._connection(node), node
        with ExitStack() as stack:
            stack.callback(connection.disconnect)
            connection.send_command("CLUSTER", "SLOTS")
            with suppress(*() if self._must_be_a_cluster else [self._redis.ResponseError]):
                owner = self._owner(connection.read_response(), node)
            if owner == node:
                stack.pop_all()
        return owner, connection if owner == node else None

    def _owner(self, ranges: list[Any], asked: Address) -> Address:
        """It also learns the other nodes, since the one in the URL may be the one that fails."""
        owner, known = None, [asked, *self._nodes]
        for first, last, *servers in ranges:
            addresses = [(host or asked[0], port) for host, port, *_ in servers]
            owner = addresses[0] if first <= self._slot <= last else owner
            known[1:1] = addresses
        self._nodes = [*dict.fromkeys(known)]
        if owner is None:
            raise OSError("no node of the cluster serves this guard's keys")
        return owner


def _sentinel_address(text: str) -> Address:
    parts = urlsplit(f"//{text.strip()}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or _SENTINEL_PORT


def _check_form(url: str) -> None:
    """With a bare "/" or "#" in the password, its first part would be taken for the host."""
    parts = urlsplit(url)
    has_database = _DATABASE.fullmatch(unquote(parts.path))
    is_tcp = parts.hostname and has_database and "@" not in parts.query + parts.fragment
    if not (parts.path if parts.scheme == "unix" else is_tcp):
        raise ValueError
