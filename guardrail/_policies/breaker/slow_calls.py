"""The calls that have not answered yet, so that a hung one counts as slow while it hangs.

A hung worker cannot report itself, so each call leaves the time at which it will be slow where
any worker can read it. Once that time has passed, the entry turns into a count in its worker's
row. Only calls that are not slow yet take room, and one that finds none is judged on answering.
"""

from ctypes import Structure, c_double, c_int16, c_int32
from math import inf

from guardrail._state.workers import MOST_WORKERS

_PLACES = 512
_OVERDUE = -1

Watch = tuple[int, float]  # the place, and when the call becomes slow


class UnansweredRecord(Structure):
    _fields_ = [
        ("next_due", c_double),  # no entry is due before this
        ("cursor", c_int32),
        ("overdue_total", c_int32),
        ("latest_due", c_double),  # when the newest overdue call became so
        ("due", c_double * _PLACES),  # 0: free
        ("owner", c_int16 * _PLACES),
        ("overdue", c_int32 * MOST_WORKERS),
    ]

    def overdue_at(self, now: float) -> int:
        """For observers: it writes nothing."""
        return int(self.overdue_total + sum(0 < due < now for due in self.due[:]))

    def forget(self, row: int) -> None:
        for place, owner in enumerate(self.owner):
            if owner == row:
                self.due[place] = 0
        self.overdue[row] = 0
        self.overdue_total = sum(self.overdue)


class Unanswered:
    def __init__(self, record: UnansweredRecord, row: int) -> None:
        self.record, self._row = record, row
        self._due, self._owner = record.due, record.owner

    def watch(self, now: float, due: float) -> Watch | None:
        record = self.record
        if due < now:
            record.latest_due = now
            self._count(self._row, +1)
            return _OVERDUE, due
        place = record.cursor
        if self._due[place]:
            try:
                place = self._due[:].index(0)
            except ValueError:
                return None
        record.cursor = (place + 1) % _PLACES
        self._owner[place] = self._row
        if due < record.next_due:
            record.next_due = due
        self._due[place] = due
        return place, due

    def unwatch(self, watch: Watch) -> None:
        place, due = watch
        if place != _OVERDUE and self._due[place] == due:
            self._due[place] = 0
        else:
            self._count(self._row, -1)

    def overdue(self, now: float) -> int:
        record = self.record
        if now > record.next_due:
            next_due = inf
            for place, due in enumerate(self._due[:]):
                if due >= now:
                    next_due = min(next_due, due or inf)
                elif due:
                    self._due[place] = 0
                    record.latest_due = max(record.latest_due, due)
                    self._count(self._owner[place], +1)
            record.next_due = next_due
        total: int = record.overdue_total
        return total

    def clear(self) -> None:
        self._due[:] = [0.0] * _PLACES
        self.record.overdue[:] = [0] * MOST_WORKERS
        self.record.overdue_total = 0

    def _count(self, row: int, change: int) -> None:
        record = self.record
        record.overdue[row] = max(0, record.overdue[row] + change)
        record.overdue_total = sum(record.overdue[:])
