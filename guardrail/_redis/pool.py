"""The open connections to the primary. A thread makes them, so no request looks up a name."""

import ssl
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from guardrail._redis.primary import Primary

_CHUNK = 65_536
_NOT_YET = BlockingIOError, TimeoutError, ssl.SSLWantReadError, ssl.SSLWantWriteError


class ErrorReply(OSError):
    """Redis has answered with an error."""


class Link:
    """One connection, on which a command's reply can be awaited without blocking.

    redis-py opens it, but cannot read a reply in pieces. So that is done here, for the one kind
    that the script gives: a string.
    """

    def __init__(self, connection: Any, generation: int) -> None:
        self._connection, self.generation = connection, generation
        self.socket = connection._sock
        self._unsent = self._received = b""

    def begin(self, command: bytes, seconds: float) -> None:
        """Begins an exchange, in which each `receive` blocks for up to so long."""
        if self.socket.gettimeout() != seconds:
            self.socket.settimeout(seconds)
        self._unsent = command

    def receive(self) -> bytes | None:
        """The reply, or None if nothing more has come in time."""
        while True:
            try:
                while self._unsent:
                    self._unsent = self._unsent[self.socket.send(self._unsent) :]
                chunk: bytes = self.socket.recv(_CHUNK)
            except _NOT_YET:
                return None
            if not chunk:
                raise ConnectionResetError("Redis has closed the connection")
            self._received += chunk
            head, is_whole, rest = self._received.partition(b"\r\n")
            if is_whole and not head.startswith(b"$"):
                self._received = b""
                raise ErrorReply(head[1:].decode(errors="replace"))
            if is_whole and len(rest) >= int(head[1:]) + 2:
                self._received = b""
                return rest[:-2]

    def close(self) -> None:
        self._connection.disconnect()


class Pool:
    """It holds one connection for each event loop and one for all threads, at most."""

    def __init__(self, primary: Primary) -> None:
        self.primary = primary
        self.generation = 0  # grows whenever all connections are given up
        self.failed_attempts, self.problem = 0, ""
        self._idle = deque[Link]()  # used in turn, so that none is closed for being idle
        self._waiting: set[Callable[[], object]] = set()
        self._in_thread = threading.Lock()  # only ever tried

    def take(self, wake: Callable[[], object]) -> Link | None:
        """An idle connection. If there is none, it calls `wake` when that may have changed."""
        self._waiting.add(wake)  # first, or one that comes back meanwhile would be missed
        try:
            link = self._idle.popleft()
        except IndexError:
            self._start(self.connect)
            return None
        self._waiting.discard(wake)
        return link

    def give_back(self, link: Link) -> None:
        if link.generation == self.generation:
            self._idle.append(link)
        else:
            link.close()
        self._wake_all()

    def discard(self, link: Link) -> None:
        """Gives up all that are as old: their server may have gone, or be a replica now."""
        if link.generation == self.generation:
            self._give_up_all()
        link.close()

    def connect(self) -> None:
        """Adds a connection. It blocks."""
        before = self.primary.address
        try:
            connection = self.primary.connect()
        except Exception as error:
            self.failed_attempts, self.problem = self.failed_attempts + 1, described(error)
            return
        if self.primary.address != before:
            self._give_up_all()
        self._idle.append(Link(connection, self.generation))

    def follow_sentinels(self) -> None:
        """A primary that they have replaced takes writes for some seconds more."""
        if self.primary.service:
            self._start(self._compare_with_sentinels)

    def close(self) -> None:
        self._give_up_all()
        self.primary.close()

    def _compare_with_sentinels(self) -> None:
        try:
            has_moved = self.primary.ask_sentinels() != self.primary.address
        except Exception:  # the primary may be well all the same
            return
        if has_moved:
            self.connect()

    def _start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            finally:
                self._in_thread.release()
                self._wake_all()

        if self._in_thread.acquire(blocking=False):
            try:
                threading.Thread(target=run, name="guardrail connect", daemon=True).start()
            except RuntimeError:
                self._in_thread.release()
                raise

    def _give_up_all(self) -> None:
        self.generation += 1
        idle, self._idle = self._idle, deque()
        for link in list(idle):
            link.close()

    def _wake_all(self) -> None:
        for wake in list(self._waiting):
            self._waiting.discard(wake)
            wake()


def described(error: Exception) -> str:
    return (
        str(error) if type(error) in (OSError, ErrorReply) else f"{type(error).__name__}: {error}"
    )
