"""Finds out which server this process works for. No server says so, but its sockets do.

Workers are siblings if they have the same user, network, listening address and guard. One run of
a server, its run_id, is told from the next by the parent process and the listening socket itself,
so counts outlive recycled workers but not a restart.
"""

import _socket
import errno
import hashlib
import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from guardrail._state.processes import boot_id, started_at, supervisor

# Their workers inherit every address of the server, before the app can open a port of its own.
_BIND_SEVERAL = ("gunicorn.arbiter", "hypercorn.run", "uwsgi")
_DESCRIPTORS = "/dev/fd"


@dataclass(frozen=True, slots=True)
class Listener:
    host: str  # or the path of a Unix socket
    port: int | None
    inode: int  # 0 where each worker has a socket of its own

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Server:
    """A real server, as opposed to a test client."""

    listener: Listener | None  # None: it keeps its socket out of this process

    @property
    def address(self) -> str:
        return str(self.listener or "")

    def identity(self, guard: str) -> str:
        network, folder = 0, ""
        with suppress(OSError):  # containers can share memory and still have ports of their own
            network = os.stat("/proc/self/ns/net").st_ino
        if self.listener and self.listener.port is None and self.listener.host[:1] not in "/@":
            with suppress(OSError):
                folder = os.getcwd()
        return _digest(network, self.address, folder, guard)

    def run_id(self) -> str:
        first = supervisor() or os.getpid()
        return _digest(boot_id(), first, started_at(first), self.listener and self.listener.inode)


def asgi_server(address: object) -> Server | None:
    """`address` is the scope's "server", which test clients make up."""
    host, port = address if isinstance(address, tuple | list) and len(address) == 2 else ("", None)
    listeners = list(_listeners())
    for listener in listeners:
        # For a Unix socket servers give the path, its first letter, or nothing.
        on_path = listener.port is None and listener.host.startswith(str(host))
        if on_path or (listener.port and str(listener.port) == str(port)):
            return _server(listener, listeners)
    # Where sockets cannot be listed (Windows), having a supervisor is the only sign of a server.
    return Server(None) if supervisor() and not os.path.isdir(_DESCRIPTORS) else None


def wsgi_server(port: object) -> Server:
    """`port` is only a hint: a proxy fix, or a Unix socket's Host header, can change it."""
    listeners = list(_listeners())
    served = [listener for listener in listeners if str(listener.port) == str(port)]
    return _server(next(iter(served + listeners), None), listeners)


def _server(served: Listener | None, listeners: list[Listener]) -> Server:
    binds_several = any(name in sys.modules for name in _BIND_SEVERAL) and supervisor()
    return Server(listeners[0] if served and binds_several else served)


def _listeners() -> Iterator[Listener]:
    """This process's listening sockets, oldest first."""
    try:
        descriptors = sorted(map(int, os.listdir(_DESCRIPTORS)))
    except OSError:
        return
    for descriptor in _gunicorns_descriptors() or descriptors:
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                with _borrowed(descriptor) as found:
                    if listener := _listener(found, status.st_ino):
                        yield listener


def _gunicorns_descriptors() -> list[int]:
    """Its workers also inherit the master's control socket, and ports that a preloaded app opened.

    Only the worker object knows which is which, and it is up the stack of every request.
    """
    worker = getattr(sys.modules.get("gunicorn.workers.base"), "Worker", None)
    frame: Any = sys._getframe()
    while worker and (frame := frame.f_back):
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(found := frame.f_locals.get("self"), worker):
            with suppress(AttributeError, OSError):
                return [each.fileno() for each in found.sockets]
    return []


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.SocketType]:
    # gevent's socket type, or a default time-out, would make it non-blocking for its owner too.
    # Declaring it non-blocking already leaves its mode alone.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    found = _socket.socket(type=kind, fileno=descriptor)
    try:
        yield found
    finally:
        found.detach()


def _listener(found: socket.SocketType, inode: int) -> Listener | None:
    if not _is_listening(found):
        return None
    address = found.getsockname()
    if not isinstance(address, tuple):
        return Listener(os.fsdecode(address).replace("\0", "@"), None, inode)
    own = found.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)
    return Listener(address[0], address[1], 0 if own else inode)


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
