"""Named records in this process's own memory. `SharedStore` puts the same ones in a file."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from ctypes import Structure, sizeof
from typing import Any, Protocol, TypeVar

from guardrail._state.workers import Crew, Roster

R = TypeVar("R", bound=Structure)
_LAZILY_PAGED_FROM = 1 << 20


class Lock(Protocol):
    def acquire(self) -> object: ...
    def release(self) -> None: ...
    def __enter__(self) -> object: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


class Store:
    """`thread_lock` guards this worker's own rows, and `lock` what all workers write.

    Holding `lock` includes `thread_lock`. Neither is re-entrant, and asking for a record takes
    them. Whatever must not run under them (listeners, waking a waiter) goes into `effects`.
    """

    shared = False

    def __init__(self) -> None:
        self.thread_lock = threading.Lock()
        self.lock: Lock = self.thread_lock
        self.effects: deque[Callable[[], object]] = deque()
        self.secret = os.urandom(32)
        self.crew = Crew(Roster(rows=1), 0, lambda row: None)
        self.crew.roster.pids[0] = os.getpid()
        self._buffers: dict[tuple[str, str], memoryview] = {}

    def buffer(self, kind: str, name: str, size: int) -> memoryview:
        """The same bytes for the same kind and name. They start as zeros."""
        if (found := self._buffers.get((kind, name))) is None:
            found = self._buffers.setdefault((kind, name), self._allocate(kind, name, size))
        return found

    def record(self, kind: type[R], name: str) -> R:
        return kind.from_buffer(self.buffer(kind.__name__, name, sizeof(kind)))

    def find(self, kind: str, name: str) -> memoryview | None:
        return self._buffers.get((kind, name))

    def records(self, kind: type[R]) -> Iterator[tuple[str, R]]:
        for (found, name), buffer in self._buffers.copy().items():
            if found == kind.__name__:
                yield name, kind.from_buffer(buffer)

    def living_rows(self) -> list[int]:
        return [0]

    def disown(self) -> None:
        """In a forked child, which may yet unwind the request that forked it."""
        if self.thread_lock.locked():  # by a thread that the child does not have
            self.thread_lock.release()

    def run_effects(self) -> None:
        effects = self.effects
        while effects:
            try:
                effect = effects.popleft()
            except IndexError:  # another thread took the last
                return
            effect()

    def _allocate(self, kind: str, name: str, size: int) -> memoryview:
        if size >= _LAZILY_PAGED_FROM:
            return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
        return memoryview(bytearray(size))
