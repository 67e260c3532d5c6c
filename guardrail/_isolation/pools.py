"""The pools that the guard knows, and the requests that hold a part of one."""

from collections.abc import Callable
from ctypes import Structure, c_double, c_uint32
from math import inf
from typing import NamedTuple

from guardrail._core.gate import Passage
from guardrail._core.pools import ThreadLimiter
from guardrail._shared.workers import MOST_WORKERS, Workers

_RESERVE = 4  # a pool has so many times its reserve


def unreserved_of(size: int) -> int:
    """Returns how much of a pool any route may take. A pool of one has no reserve."""
    return max(1, size - max(1, size // _RESERVE))


class Holder(NamedTuple):
    key: int  # its route's
    since: float  # infinite while it is yet to start


class Pool:
    """One worker's threads, or its greenlets."""

    def __init__(
        self, unit: str, size: Callable[[], float], has_a_queue: Callable[[], bool]
    ) -> None:
        self.unit, self._size, self._has_a_queue = unit, size, has_a_queue
        self._keys: dict[Passage, int] = {}

    def size(self) -> int:
        return int(min(self._size(), 2**30))

    def unreserved(self) -> int:
        return unreserved_of(self.size())

    def is_into_reserve(self) -> bool:
        return (busy := self.busy()) > 1 and busy > self.unreserved()

    def is_too_small(self, waiting: int) -> bool:
        """Returns whether more requests want it than fit, with so many waiting for its reserve."""
        return self._has_a_queue()

    def join(self, permit: Passage, key: int, now: float) -> None:
        self._keys[permit] = key

    def leave(self, permit: Passage) -> None:
        self._keys.pop(permit, None)

    def busy(self) -> int:
        """Returns how much of it is taken, by the request that has just joined too."""
        return len(self._keys)

    def holders(self, but: Passage | None = None) -> list[Holder]:
        return [
            Holder(key, inf if permit.started is None else permit.started - permit.paused_for)
            for permit, key in self._keys.items()
            if permit is not but
        ]


class AnyioPool(Pool):
    """anyio's threads. A request may spend most of its time without one, awaiting something."""

    def __init__(self, threads: ThreadLimiter) -> None:
        super().__init__("threads", threads.size, lambda: False)
        self._threads = threads

    def is_too_small(self, waiting: int) -> bool:
        return super().busy() + waiting > self.size() + 1  # the one that asks is among both

    def busy(self) -> int:
        return super().busy() if 2 * self._threads.busy() >= self.size() else 0


class Occupancy(Structure):
    """What each worker is running, where one request takes a whole worker."""

    _fields_ = [
        ("keys", c_uint32 * MOST_WORKERS),
        ("owners", c_uint32 * MOST_WORKERS),  # workers' ids, so that a killed one holds nothing
        ("since", c_double * MOST_WORKERS),
    ]


class WorkerPool(Pool):
    """A server's workers. Each writes its own place before it reads the others, with no lock."""

    def __init__(
        self, record: Occupancy, workers: Workers, has_a_queue: Callable[[], bool]
    ) -> None:
        super().__init__("workers", lambda: max(self.started, self._joined()), has_a_queue)
        self.started = 0  # workers, some of which may not have had a request yet
        self._record, self._table, self._index = record, workers.table, workers.index
        self._own: Passage | None = None
        record.keys[self._index] = 0
        record.owners[self._index] = self._table.changed_at[self._index]

    def join(self, permit: Passage, key: int, now: float) -> None:
        self._own, self._record.since[self._index] = permit, now
        self._record.keys[self._index] = key

    def leave(self, permit: Passage) -> None:
        if permit is self._own:
            self._own, self._record.keys[self._index] = None, 0

    def busy(self) -> int:
        size = self._table.size
        return int(size - self._record.keys[:size].count(0))

    def holders(self, but: Passage | None = None) -> list[Holder]:
        record, ids = self._record, self._table.changed_at
        own = self._index if but is self._own else None
        return [
            Holder(key, record.since[index])
            for index, key in enumerate(record.keys[: self._table.size])
            if key and index != own and record.owners[index] == ids[index]
        ]

    def _joined(self) -> int:
        table, size = self._table, self._table.size
        return int(size - table.pids[:size].count(0) - table.is_a_task_worker[:size].count(True))
