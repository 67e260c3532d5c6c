"""Finds out which server this process works for. No server says so, but its sockets do.

Workers belong together if they have the same user, network, listening address and guard. One run of
a server is told from the next by the parent process and the listening socket itself, so counts
outlive recycled workers but not a restart.

For a server with several addresses, the first stands for all. Separate processes on one port
through SO_REUSEPORT are one server.
"""

import _socket
import errno
import hashlib
import multiprocessing
import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from guardrail._shared.processes import (
    boot_id,
    gunicorn_worker,
    running_uwsgi,
    started_at,
    supervisor,
)

# Their workers inherit every address of the server, before the app can open a port of its own.
_BIND_SEVERAL = ("gunicorn.arbiter", "hypercorn.run", "uwsgi")
_DESCRIPTORS = "/dev/fd"


@dataclass(frozen=True, slots=True)
class ListeningSocket:
    """A socket on which this process accepts connections."""

    host: str  # or the path of a Unix socket
    port: int | None
    inode: int  # 0 where each worker has a socket of its own

    def matches(self, host: object, port: object) -> bool:
        if self.port is None:  # servers give the path, its first letter, or nothing
            return self.host.startswith(str(host))
        return str(self.port) == str(port)

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Server:
    """A real server, as opposed to a test client."""

    listener: ListeningSocket | None  # None: it keeps its socket out of this process
    router: str = ""  # the address of uWSGI's HTTP router, whose workers get a random port

    @property
    def address(self) -> str:
        return self.router or str(self.listener or "")

    def identity(self, guard: str) -> str:
        """A name that is the same in every worker that should share this guard's state."""
        network, folder = 0, ""
        with suppress(OSError):  # containers can share memory and still have ports of their own
            network = os.stat("/proc/self/ns/net").st_ino
        if self.listener and self.listener.port is None and self.listener.host[:1] not in "/@":
            with suppress(OSError):
                folder = os.getcwd()
        return _digest(network, self.address, folder, guard)

    def run_id(self) -> str:
        """A name that changes when the server is restarted."""
        first = supervisor() or os.getpid()
        return _digest(boot_id(), first, started_at(first), self.listener and self.listener.inode)


class Membership(NamedTuple):
    """Which workers a process shares with."""

    identity: str
    run_id: str
    supervisor: int = 0
    is_a_task_worker: bool = False
    identity_of_tasks: str = ""  # of those with the guard's name, while no server of it runs


def find_server(host: object, port: object, names_itself: bool = False) -> Server | None:
    """The server that a request came through, or None if nothing shows that there is one.

    `host` and `port` are what the request says, which a proxy fix or a Host header can change.
    `names_itself` is true if the request also names the server's software.
    """
    found = list(listeners().values())
    served = next((each for each in found if each.matches(host, port)), None)
    # uvicorn, hypercorn and granian start their workers with `multiprocessing`. Where sockets
    # cannot be listed (Windows), that is the only sign.
    is_worker = multiprocessing.parent_process() and (found or not os.path.isdir(_DESCRIPTORS))
    if not (served or names_itself or is_worker):
        return None
    binds_several = any(name in sys.modules for name in _BIND_SEVERAL) and supervisor()
    listener = served if served and not binds_several else next(iter(found), None)
    return Server(listener, _router())


def _router() -> str:
    options = uwsgi.opt if (uwsgi := running_uwsgi()) else {}
    if any(name.endswith("socket") for name in options):  # the workers have a port of their own
        return ""
    given = options.get("http") or options.get("https") or b""
    return os.fsdecode(given[0] if isinstance(given, list) else given).partition(",")[0]


def listeners() -> dict[int, ListeningSocket]:
    """This process's listening sockets by their descriptors, oldest first."""
    return dict(_listeners())


def local_name(descriptor: int) -> tuple[str, int | None]:
    """The host and port, or the path, at which a connection was accepted."""
    with borrowed(descriptor) as found:
        return _name(found)


def _listeners() -> Iterator[tuple[int, ListeningSocket]]:
    try:
        descriptors = sorted(map(int, os.listdir(_DESCRIPTORS)))
    except OSError:
        return
    for descriptor in _gunicorns_descriptors() or descriptors:
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                with borrowed(descriptor) as found:
                    if listener := _listener(found, status.st_ino):
                        yield descriptor, listener


def _gunicorns_descriptors() -> list[int]:
    """The sockets that a gunicorn worker serves, or none under any other server.

    It also inherits the master's control socket, and ports that a preloaded app opened. Only the
    worker object knows which is which.
    """
    with suppress(AttributeError, OSError):
        return [each.fileno() for each in gunicorn_worker().sockets]
    return []


@contextmanager
def borrowed(descriptor: int) -> Iterator[socket.SocketType]:
    """A socket object for somebody else's descriptor, which stays open."""
    # gevent's socket type, or a default time-out, would make it non-blocking for its owner too.
    # Declaring it non-blocking already leaves its mode alone.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    found = _socket.socket(type=kind, fileno=descriptor)
    try:
        yield found
    finally:
        found.detach()


def _listener(found: socket.SocketType, inode: int) -> ListeningSocket | None:
    if not _is_listening(found):
        return None
    host, port = _name(found)
    own = port is not None and found.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)
    return ListeningSocket(host, port, 0 if own else inode)


def _name(found: socket.SocketType) -> tuple[str, int | None]:
    address = found.getsockname()
    if isinstance(address, tuple):
        return address[0], address[1]
    return os.fsdecode(address).replace("\0", "@"), None


def _is_listening(found: socket.SocketType) -> bool:
    with suppress(OSError):
        return bool(found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    try:  # not every kernel answers that; a bound stream without a peer is as good a sign
        found.getpeername()
    except OSError as error:
        address = found.getsockname()
        is_bound = address[1] if isinstance(address, tuple) else address
        is_stream = found.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        return bool(error.errno == errno.ENOTCONN and is_bound and is_stream)
    return False


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
