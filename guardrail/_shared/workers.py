"""The table of a server's workers. Each has an index, which is its place in every shared array."""

from collections.abc import Callable, Set
from ctypes import Structure, c_bool, c_double, c_int32, c_uint32
from dataclasses import dataclass
from typing import Protocol

MOST_WORKERS = 256


class PerWorkerRecord(Protocol):
    """A shared record in which workers hold something that must not outlive them."""

    workers_version: int

    def forget(self, indexes: Set[int]) -> None: ...


class WorkerTable(Structure):
    """Who has each index. Change it under the store's lock."""

    size: int
    _fields_ = [
        ("size", c_int32),  # how many indexes have ever been in use
        ("version", c_uint32),  # grows whenever a worker joins or leaves
        ("next_liveness_check", c_double),
        ("pids", c_int32 * MOST_WORKERS),  # 0: the index is free
        ("changed_at", c_uint32 * MOST_WORKERS),  # a version, and so the id of a living worker
        ("busy", c_bool * MOST_WORKERS),  # a single-threaded worker that is inside a request
        ("is_a_task_worker", c_bool * MOST_WORKERS),  # it shares the limits, but takes no requests
    ]

    def assign(self, index: int, pid: int, is_a_task_worker: bool = False) -> None:
        """Gives an index to a worker, or with `pid` 0 frees it."""
        self.size = max(self.size, index + 1)
        self.version += 1
        self.changed_at[index] = self.version
        self.busy[index], self.is_a_task_worker[index] = False, is_a_task_worker
        self.pids[index] = pid

    def taken(self) -> list[int]:
        """The indexes in use. A worker that has just died may still be among them."""
        return [index for index, pid in enumerate(self.pids[: self.size]) if pid]

    def serving(self) -> list[int]:
        """Those of the indexes in use whose workers take requests."""
        return [index for index in self.taken() if not self.is_a_task_worker[index]]

    def forget_departed(self, record: PerWorkerRecord) -> None:
        """Clears from a record what was left there by workers that have gone.

        A worker does this before it first writes to a record, and again before the record makes it
        refuse anything. So joining and leaving touch only the table, however many records exist.
        """
        if (seen := record.workers_version) != self.version:
            record.forget({i for i, at in enumerate(self.changed_at[: self.size]) if at > seen})
            record.workers_version = self.version


@dataclass(frozen=True, slots=True)
class Workers:
    """A server's workers, as one of them sees them."""

    table: WorkerTable
    index: int  # its own
    notify: Callable[[int], None]  # asks the worker with that index to look at its queues
