"""Named records in this process's own memory. `SharedStore` keeps the same ones in a file."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from ctypes import Array, Structure, sizeof
from typing import Any, TypeVar

from guardrail._shared.parts import Parts
from guardrail._shared.workers import Workers, WorkerTable

R = TypeVar("R", bound=Structure)
_LOCK_WAIT = 0.01


def view_of(record: Structure, field: str) -> "memoryview[Any]":
    """Returns a record's number or array as a view, which is quicker to reach than ctypes."""
    kind: Any = next(each[1] for each in record._fields_ if each[0] == field)
    start = getattr(type(record), field).offset
    code = kind._type_._type_ if issubclass(kind, Array) else kind._type_
    view: memoryview[Any] = memoryview(record).cast("B")[start : start + sizeof(kind)].cast(code)
    return view


class Store:
    """Fixed-size records, found by their kind and name. Each starts as zeros.

    `thread_lock` guards what only this worker writes, and `lock` what all workers write. Holding
    `lock` includes `thread_lock`. Neither is re-entrant, and asking for a record takes them.
    Whatever must not run under them, such as a listener, goes into `deferred`.
    """

    shared = False

    thread_lock: threading.Lock
    deferred: deque[Callable[[], object]]

    def __init__(self, earlier: "Store | None" = None) -> None:
        """It takes over the thread lock of an `earlier` one, whose requests may be in flight."""
        self.thread_lock = earlier.thread_lock if earlier else threading.Lock()
        self.lock: AbstractContextManager[object] = self.thread_lock
        self.deferred = earlier.deferred if earlier else deque()
        self.secret = os.urandom(32)
        self.workers = Workers(WorkerTable(), 0, lambda index: None)
        self.workers.table.assign(0, os.getpid())
        self._private: dict[tuple[str, str], memoryview] = {}
        self._private_parts: dict[tuple[str, int, bool], Parts] = {}

    def record(self, kind: type[R], name: str) -> R:
        return kind.from_buffer(self.buffer(kind.__name__, name, sizeof(kind)))

    def records(self, kind: type[R]) -> Iterator[tuple[str, R]]:
        """Every record of a kind with its name, oldest first."""
        for name, buffer in self._buffers(kind.__name__).items():
            yield name, kind.from_buffer(buffer)

    def buffer(self, kind: str, name: str, size: int) -> memoryview:
        """A record as plain bytes, for one whose size depends on the configuration."""
        if (found := self._private.get((kind, name))) is None:
            found = self._private.setdefault((kind, name), memoryview(bytearray(size)))
        return found

    def parts(self, name: str, first_size: int, is_lasting: bool) -> Parts:
        """Growing memory. If it `is_lasting`, a server finds it again after a restart."""
        if (found := self._private_parts.get((name, first_size, is_lasting))) is None:
            found = Parts(self.secret, first_size)
            found = self._private_parts.setdefault((name, first_size, is_lasting), found)
        return found

    def living_workers(self) -> list[int]:
        """The indexes of the workers that are alive at this moment."""
        return [0]

    def run_deferred(self) -> None:
        """Runs the deferred callbacks. Call it with no lock held."""
        while self.deferred:
            try:
                callback = self.deferred.popleft()
            except IndexError:  # another thread took the last
                return
            callback()

    def call_when_unlocked(self, function: Callable[[], object]) -> None:
        """Calls a function that takes the lock, or defers it: the collector may be the caller."""
        if not self.thread_lock.locked():
            function()
        elif self.thread_lock.acquire(timeout=_LOCK_WAIT):
            self.thread_lock.release()
            function()
        else:
            self.deferred.append(function)

    def after_fork(self) -> None:
        """Makes the store harmless in a child, which may yet unwind the request that forked it."""
        if self.thread_lock.locked():  # by a thread that the child does not have
            self.thread_lock.release()

    def _buffers(self, kind: str) -> dict[str, memoryview]:
        return {key[1]: buffer for key, buffer in self._private.copy().items() if key[0] == kind}
