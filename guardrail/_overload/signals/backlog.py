"""A request's wait, from the lengths of the queues in front of the app.

It serves where a socket has no age: on Unix sockets, and under TLS, where the request is sent only
after the worker has accepted the connection.

An event loop without uvloop accepts connections early, so part of the wait is missed, and under TLS
most of it.
"""

import socket
import threading
import time
from ctypes import Structure, c_int64

from guardrail._clients import libc
from guardrail._core.request import QueueWait
from guardrail._overload.signals import netlink, tcp
from guardrail._overload.signals.fifo import FifoPositions
from guardrail._overload.signals.servers import ServerCounts
from guardrail._shared.discovery import ListeningSocket, listeners, local_name
from guardrail._shared.store import Store
from guardrail._shared.workers import MOST_WORKERS

_SO_COOKIE = 57  # a number that no other socket ever has


class Accepted(Structure):
    """How many requests each worker has taken from a listener. A later worker counts on."""

    _fields_ = [("counts", c_int64 * MOST_WORKERS)]


class Backlog:
    """One listener's accept queue, which workers share, and any queue inside this worker."""

    def __init__(
        self, store: Store, descriptor: int, listener: ListeningSocket, server: ServerCounts
    ) -> None:
        self._descriptor, self._listener, self._server = descriptor, listener, server
        is_shared = listener.inode != 0
        self._counts = (store.record(Accepted, str(listener)) if is_shared else Accepted()).counts
        self._workers = store.workers
        self._own_count = server.started() if server.started else 0
        self._whole, self._inside = FifoPositions(), FifoPositions()
        self._lock = threading.Lock()  # nothing waits or yields under it

    def wait(self, is_new_connection: bool) -> QueueWait | None:
        """Counts a request. One on a kept-alive connection did not wait to be accepted."""
        started, queued = self._server
        with self._lock:
            was_queued = is_new_connection or queued is not None
            count = started() if started else self._own_count + was_queued
            self._counts[self._workers.index] += count - self._own_count
            self._own_count = count
            return self._advance(is_new_connection)

    def look(self) -> None:
        with self._lock:
            self._advance(False)

    def _advance(self, is_new_connection: bool) -> QueueWait | None:
        # Read before the lengths, so that a request in between is missed, not counted twice.
        position = sum(self._counts[: self._workers.table.size])
        inside = self._server.queued() if self._server.queued else 0
        if (outside := _queue_length(self._descriptor, self._listener)) is None:
            return None
        now, length = time.monotonic(), inside + outside
        in_both = self._whole.advance(now, position, length)
        in_worker = self._inside.advance(now, self._own_count, inside)
        seconds = max(in_both, in_worker) if is_new_connection else in_worker
        return QueueWait(seconds, needs_next=length > 0)


class Backlogs:
    """The backlogs of this worker's listeners. Each is watched from the first time it is needed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._listeners: dict[int, ListeningSocket] | None = None
        self._by_listener: dict[int, Backlog] = {}
        self._connections: dict[int, tuple[bytes, Backlog | None]] = {}  # by descriptor

    def wait_of_descriptor(self, descriptor: int, server: ServerCounts) -> QueueWait | None:
        cookie = libc.socket_option(descriptor, socket.SOL_SOCKET, _SO_COOKIE, 8) or b""
        known, backlog = self._connections.get(descriptor, (b"", None))
        if is_new := not cookie or cookie != known:
            backlog = self._backlog(*local_name(descriptor), server)
            self._connections[descriptor] = cookie, backlog
        return backlog.wait(is_new) if backlog else None

    def wait_at(self, host: str, port: int | None) -> QueueWait | None:
        """For a server that hides its sockets. Each request counts as a new connection."""
        backlog = self._backlog(host, port, ServerCounts())
        return backlog.wait(True) if backlog else None

    def look(self) -> None:
        """Marks the queues while a long request runs, and notices when they have emptied."""
        for backlog in list(self._by_listener.values()):
            backlog.look()

    def longest(self) -> int | None:
        """How many connections wait to be accepted at the busiest listener, if that is known."""
        lengths = (_queue_length(*each) for each in self._listening().items())
        return max((length for length in lengths if length is not None), default=None)

    def _listening(self) -> dict[int, ListeningSocket]:
        if self._listeners is None:
            self._listeners = listeners()
        return self._listeners

    def _backlog(self, host: str, port: int | None, server: ServerCounts) -> Backlog | None:
        if not (found := {fd: each for fd, each in self._listening().items() if each.port == port}):
            return None
        descriptor = max(found, key=lambda fd: _fit(found[fd].host, host))
        if descriptor not in self._by_listener:
            backlog = Backlog(self._store, descriptor, found[descriptor], server)
            self._by_listener.setdefault(descriptor, backlog)
        return self._by_listener[descriptor]


def _fit(listening: str, host: str) -> tuple[bool, bool]:
    """The very address fits best, and then a wildcard of the same family."""
    return listening == host, (":" in listening) == (":" in host)


def _queue_length(descriptor: int, listener: ListeningSocket) -> int | None:
    if listener.port is None:
        return netlink.unix_queue_length(listener.inode)
    return tcp.queue_length(descriptor)
