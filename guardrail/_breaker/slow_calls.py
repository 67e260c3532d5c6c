"""Tracks the calls that have not responded yet, so that a hung one counts as slow while it hangs.

A hung worker cannot report itself, so each call leaves the time at which it will be slow where
any worker can read it. Once that time has passed, the entry turns into a count for its worker.
Only calls that are not slow yet take an entry, and one that finds none is judged when it responds.
"""

from collections.abc import Set
from ctypes import Structure, c_double, c_int32, c_uint8, c_uint32
from math import inf

from guardrail._shared.store import view_of
from guardrail._shared.workers import MOST_WORKERS

_ENTRIES = 256
_OVERDUE = -1

Tracked = tuple[int, float]  # a call's entry, and when it becomes slow


class SlowCallRecord(Structure):
    """One breaker's running calls."""

    overdue_total: int
    _fields_ = [
        ("workers_version", c_uint32),
        ("overdue_total", c_int32),
        ("next_due", c_double),  # no entry is due before this
        ("latest_due", c_double),  # when the newest overdue call became so
        ("overdue_client", c_uint32),  # of all the overdue calls; 0 if they have several
        ("client", c_uint32 * _ENTRIES),
        ("due", c_double * _ENTRIES),  # 0: free
        ("owner", c_uint8 * _ENTRIES),
        ("overdue", c_int32 * MOST_WORKERS),
    ]

    def forget(self, indexes: Set[int]) -> None:
        for entry, due in enumerate(self.due[:]):
            if due and self.owner[entry] in indexes:
                self.due[entry] = 0
        if self.overdue_total:
            self.overdue[:] = [0 if i in indexes else n for i, n in enumerate(self.overdue[:])]
            self.overdue_total = sum(self.overdue[:])


class SlowCallTracker:
    """One worker's use of a `SlowCallRecord`."""

    def __init__(self, record: SlowCallRecord, worker: int) -> None:
        self.record, self._worker, self._likely_free = record, worker, 0
        self._due, self._owner, self._client = (
            view_of(record, x) for x in ("due", "owner", "client")
        )

    def add(self, due: float, client: int) -> Tracked | None:
        """Tracks a call that is slow from `due` on. Returns None if there is no free entry."""
        entry, dues = self._likely_free, self._due
        if dues[entry]:
            entry = (entry + 1) % _ENTRIES
            try:
                entry = dues.tolist().index(0) if dues[entry] else entry
            except ValueError:
                return None
            self._likely_free = entry
        self._owner[entry], self._client[entry] = self._worker, client
        if due < self.record.next_due:
            self.record.next_due = due
        dues[entry] = due
        return entry, due

    def add_overdue(self, now: float, due: float, client: int) -> Tracked:
        """Tracks a call that is slow already."""
        self.record.latest_due = now
        self._count_overdue(self._worker, client)
        return _OVERDUE, due

    def remove(self, call: Tracked) -> None:
        entry, due = call
        if entry != _OVERDUE and self._due[entry] == due:
            self._due[entry], self._likely_free = 0.0, entry
        else:
            self._count(self._worker, -1)

    def overdue(self, now: float) -> int:
        """Returns how many running calls are slow by now, in all workers."""
        record = self.record
        if now > record.next_due:
            next_due = inf
            for entry, due in enumerate(self._due.tolist()):
                if due >= now:
                    next_due = min(next_due, due or inf)
                elif due:
                    self._due[entry] = 0
                    record.latest_due = max(record.latest_due, due)
                    self._count_overdue(self._owner[entry], self._client[entry])
            record.next_due = next_due
        return record.overdue_total

    def clear(self) -> None:
        self.record.due[:] = [0.0] * _ENTRIES
        self.record.overdue[:] = [0] * MOST_WORKERS
        self.record.overdue_total = 0

    def _count_overdue(self, worker: int, client: int) -> None:
        record = self.record
        is_alone = not record.overdue_total or record.overdue_client == client
        record.overdue_client = client if is_alone else 0
        self._count(worker, +1)

    def _count(self, worker: int, change: int) -> None:
        record = self.record
        record.overdue[worker] = max(0, record.overdue[worker] + change)
        record.overdue_total = sum(record.overdue[:])
