"""Finds the Redis that holds a guard's keys, and connects to it.

The keys of one guard have the same {tag}, so even in a cluster they lie on one node. One
command finds it. redis-py's `RedisCluster` and `Sentinel` would need permissions that users have
not granted: COMMAND and SENTINEL MASTERS.
"""

import re
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from guardrail._config.errors import ConfigError, Problem
from guardrail._redis.tls import CertificateNames

T = TypeVar("T")
Address = tuple[str, int]

_TIMEOUT = 0.25
_CONNECT_TIMEOUT = 1.0  # generous, as no request waits longer than the other one
_SENTINEL_PORT = 26379
# An idle connection sends nothing else, and a NAT would forget it in silence.
_KEEPALIVE = {
    getattr(socket, name): value
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
}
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
        self.errors = redis.exceptions
        self._slot = redis.crc.key_slot(tag.encode())
        self._nodes: list[Address] = []  # that can say where the primary is, the likeliest first
        self._sentinels: dict[Address, Any] = {}  # idle connections to them
        self._address: Address | None = None  # where it was last found
        self._service, self._times_found = "", 0
        self._following: Future[None] | None = None
        self.has_failed = self.has_moved = self._is_closed = False
        try:
            self._read(url)
        except Exception:  # its message may quote the password
            raise ConfigError(Problem(("redis",), _BAD_URL)) from None
        if self._must_be_a_cluster and self._options.get("db"):
            raise ConfigError("redis: a cluster has only database 0; leave the number out")

    def connect(self) -> Any:
        """Finds the primary anew, and returns redis-py's connection to it. It blocks."""
        try:
            connection = None
            if self._service:
                self._address = self._ask_each(self._ask_sentinel)
            elif self._nodes:
                self._address, connection = self._ask_each(self._ask_node)
            connection = connection or self._open(self._address)
            if hasattr(connection, "update_current_socket_timeout"):  # or else `_set_up` does it
                connection.update_current_socket_timeout(self.timeout)
        except Exception:
            self.has_failed = True
            raise
        self._times_found += 1
        return connection

    def listen(self, channels: Sequence[str], seconds: float) -> Iterator[list[Any] | None]:
        """Subscribes where the primary was last found. See `RedisConnection.listen`."""
        times_found, errors = self._times_found, self.errors
        try:
            with ExitStack() as stack:
                connection = self._open(self._address)
                stack.callback(connection.disconnect)
                connection.send_command("SUBSCRIBE", *channels)
                while self._times_found == times_found and not self._is_closed:
                    yield connection.read_response() if connection.can_read(seconds) else None
        except Exception as error:
            is_declined = isinstance(error, errors.NoPermissionError) or "unknown command" in str(
                error
            )
            raise (PermissionError if is_declined else OSError)(self.describe(error)) from None

    def follow_sentinels(self) -> None:
        """Sets `has_moved` soon if the primary was replaced: it takes writes for a while yet."""

        def compare() -> None:
            self.has_moved = self._ask_each(self._ask_sentinel) != self._address

        if self._service and self._address and (not self._following or self._following.done()):
            self._following = in_thread(compare)

    def close(self) -> None:
        """Disconnects from the sentinels, and refuses to connect from now on."""
        self._is_closed = True
        for connection in list(self._sentinels.values()):
            connection.disconnect()

    def describe(self, error: BaseException) -> str:
        """Returns the error as a message for users."""
        kind = "" if type(error) is OSError else f"{type(error).__name__}: "
        return self.without_passwords(f"{kind}{error}")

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
            self._service, rest = unquote(service), f"{user}sentinel{tail}"
        _check_form(url := f"{scheme}://{rest}")
        given = self._redis.connection.parse_url(url)
        self._kind = given.pop("connection_class", self._redis.Connection)
        self._sign_in = {
            key: given.pop(f"sentinel_{key}", None) for key in ("username", "password")
        }
        given.pop("max_connections", None)
        self.timeout = float(given.pop("socket_timeout", _TIMEOUT))
        patience = max(self.timeout, _CONNECT_TIMEOUT)
        keepalive = {"socket_keepalive": True, "socket_keepalive_options": _KEEPALIVE}
        self._options = {
            **({} if scheme == "unix" else keepalive),
            "socket_timeout": patience,
            "socket_connect_timeout": patience,
            **given,
            "protocol": 2,
            "decode_responses": True,
            "redis_connect_func": partial(_set_up, timeout=self.timeout),
        }
        unused = self._kind(**self._options)  # it checks the options
        if not (self._nodes or scheme == "unix"):
            self._nodes = [(unused.host, unused.port)]
        self._names = CertificateNames([host for host, _ in self._nodes])
        if not self.timeout > 0:
            raise ValueError

    def _open(self, address: Address | None, **changes: object) -> Any:
        if self._is_closed:
            raise OSError("the connection is closed")
        where = {"host": address[0], "port": address[1]} if address else {}
        return self._names.connect(self._kind, self._options | where | changes)

    def _ask_each(self, ask: Callable[[Address], T]) -> T:
        """Returns the first answer. A node that gives none is asked last from then on."""
        for node in list(self._nodes):
            try:
                return ask(node)
            except Exception as error:
                self._nodes = [*(each for each in self._nodes if each != node), node]
                problem = error
        raise problem

    def _ask_sentinel(self, node: Address) -> Address:
        connection = self._sentinels.pop(node, None) or self._open(node, db=0, **self._sign_in)
        connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        found, self._sentinels[node] = connection.read_response(), connection
        if not found:
            raise OSError(f"no sentinel knows the service {self._service!r}")
        return found[0], int(found[1])

    def _ask_node(self, node: Address) -> tuple[Address, Any]:
        """Returns the primary and, if that is the node itself, the connection to reuse."""
        connection, owner = self._open(node), node
        with ExitStack() as stack:
            stack.callback(connection.disconnect)
            connection.send_command("CLUSTER", "SLOTS")
            with suppress(*() if self._must_be_a_cluster else [self._redis.ResponseError]):
                owner = self._owner(connection.read_response(), node)
            if owner == node:
                stack.pop_all()
        return owner, connection if owner == node else None

    def _owner(self, ranges: list[Any], asked: Address) -> Address:
        """Returns the node with the keys, and learns the others, as the URL's node may fail."""
        owner, known = None, [asked, *self._nodes]
        for first, last, *servers in ranges:
            addresses = [(host or asked[0], port) for host, port, *_ in servers]
            self._names.learn(servers)
            owner = addresses[0] if first <= self._slot <= last else owner
            known[1:1] = addresses
        self._nodes = [*dict.fromkeys(known)]
        if owner is None:
            raise OSError("no node of the cluster serves this guard's keys")
        return owner


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Calls the function in a new thread. Unlike an executor's, it never holds up the exit."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="guardrail connect", daemon=True).start()
    return future


def _set_up(connection: Any, timeout: float) -> None:
    """Signs in, and shortens the time-out for a reply or a command that stops half-way.

    redis-py 6 cannot change an open socket's time-out, but `can_read` leaves it at this value.
    Until then, the generous one for connecting applies.
    """
    connection.socket_timeout = timeout
    connection.on_connect()


def _sentinel_address(text: str) -> Address:
    parts = urlsplit(f"//{text.strip()}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or _SENTINEL_PORT


def _check_form(url: str) -> None:
    """Raises ValueError if a bare "/" or "#" would make part of the password the host."""
    parts = urlsplit(url)
    has_database = _DATABASE.fullmatch(unquote(parts.path))
    is_tcp = parts.hostname and has_database and "@" not in parts.query + parts.fragment
    if not (parts.path if parts.scheme == "unix" else is_tcp):
        raise ValueError
