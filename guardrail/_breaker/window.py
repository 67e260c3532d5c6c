"""Sliding windows over a breaker's recent calls: by time, or by count."""

from ctypes import Structure, c_int64

from guardrail._breaker.history import History

FAILED, SLOW, _CALL = 1, 2, 4  # the bits of a call's verdict
_BUCKETS = 10

Totals = tuple[int, int, int]  # calls, failures and slow calls


class WindowRecord(Structure):
    """The totals of the calls that are in a window."""

    failures: int
    slow: int
    _fields_ = [
        ("calls", c_int64),
        ("failures", c_int64),
        ("slow", c_int64),
        ("position", c_int64),  # the newest bucket's number, or the next entry of the ring
        ("buckets", c_int64 * 3 * _BUCKETS),  # each one's totals, written once it has ended
    ]


class TimeWindow:
    """The calls of the last `seconds`, in ten buckets that expire whole.

    With a `history`, its totals reach further back while those calls are too few.
    """

    def __init__(self, record: WindowRecord, seconds: float, history: History | None) -> None:
        self.record, self._width, self._history = record, seconds / _BUCKETS, history

    def add(self, now: float, verdict: int) -> int:
        """Adds a call. Returns 0 unless a recent one was bad: old trouble alone opens nothing."""
        record = self.record
        if now / self._width >= record.position + 1:
            self._slide(now)
        record.calls += 1
        if verdict:
            record.failures += 1 if verdict & FAILED else 0
            record.slow += 1 if verdict & SLOW else 0
        return record.failures or record.slow

    def turn_to_failure(self, now: float) -> None:
        """Counts a call that was added as a success as a failure instead."""
        self._slide(now)
        record, verdict, newest = self.record, FAILED, self._newest()
        ended = [record.buckets[(record.position - age) % _BUCKETS] for age in range(1, _BUCKETS)]
        older = self._history.buckets(record.position) if self._history else ()
        for age, bucket in enumerate((newest, *ended, *older)):
            if bucket[0] > bucket[1]:
                was_slow = 1 if bucket[2] == bucket[0] else 0
                verdict |= SLOW * was_slow
                bucket[0], bucket[2] = bucket[0] - 1, bucket[2] - was_slow
                if age < _BUCKETS:
                    record.calls, record.slow = record.calls - 1, record.slow - was_slow
                break
        self.add(now, verdict)

    def drop_a_success(self, now: float) -> None:
        """Forgets a success of the newest bucket. A bucket that has ended stays as it is."""
        self._slide(now)
        calls, failures, slow = self._newest()
        if calls > max(failures, slow):
            self.record.calls -= 1

    def totals(self, now: float, running: int = 0) -> Totals:
        """`running` is how many calls that have not ended are judged along with these."""
        self._slide(now)
        record = self.record
        calls, failures, slow = (
            self._history.make_up(record.position, record.calls + running)
            if self._history
            else (0, 0, 0)
        )
        return record.calls + calls, record.failures + failures, record.slow + slow

    def clear(self) -> None:
        record = self.record
        for bucket in record.buckets:
            bucket[:] = 0, 0, 0
        record.calls = record.failures = record.slow = 0
        if self._history:
            self._history.clear()

    def _slide(self, now: float) -> None:
        """Ends the newest bucket if its time is over, and drops those that have expired."""
        record, newest = self.record, int(now / self._width)
        if newest <= record.position:
            return
        ending = record.buckets[record.position % _BUCKETS]
        ending[:] = 0, 0, 0
        ending[:] = self._newest()
        oldest = record.position - _BUCKETS + 1
        for number in range(oldest, min(record.position, newest - _BUCKETS) + 1):
            expired = record.buckets[number % _BUCKETS]
            if self._history:
                self._history.push(number, expired[:])
            expired[:] = 0, 0, 0
        record.calls, record.failures, record.slow = self._sums()
        record.position = newest

    def _newest(self) -> list[int]:
        totals = self.record.calls, self.record.failures, self.record.slow
        return [total - ended for total, ended in zip(totals, self._sums(), strict=True)]

    def _sums(self) -> list[int]:
        return [sum(each) for each in zip(*(b[:] for b in self.record.buckets), strict=True)]


class CountWindow:
    """The last so many calls, with one byte of `ring` for each."""

    def __init__(self, record: WindowRecord, ring: memoryview) -> None:
        self.record, self._ring = record, ring

    def add(self, now: float, verdict: int) -> int:
        record = self.record
        entry = record.position % len(self._ring)
        self._put(entry, verdict | _CALL)
        record.position = entry + 1
        if entry == 0:
            self._recount()
        return record.failures or record.slow

    def turn_to_failure(self, now: float) -> None:
        if (entry := self._newest_success()) >= 0:
            self._put(entry, FAILED | _CALL)
        else:
            self.add(now, FAILED)

    def drop_a_success(self, now: float) -> None:
        if (entry := self._newest_success()) >= 0:
            self._put(entry, 0)

    def totals(self, now: float, running: int = 0) -> Totals:
        record = self.record
        return record.calls, record.failures, record.slow

    def clear(self) -> None:
        self._ring[:] = bytes(len(self._ring))
        self._recount()

    def _newest_success(self) -> int:
        ring = self._ring.tobytes()
        entry = ring.rfind(_CALL, 0, self.record.position)
        return entry if entry >= 0 else ring.rfind(_CALL)

    def _put(self, entry: int, new: int) -> None:
        record, old = self.record, self._ring[entry]
        if old != new:
            self._ring[entry] = new
            record.calls += ((new & _CALL) - (old & _CALL)) // _CALL
            record.failures += ((new & FAILED) - (old & FAILED)) // FAILED
            record.slow += ((new & SLOW) - (old & SLOW)) // SLOW

    def _recount(self) -> None:
        """Counts the ring anew, once a lap, so that a killed worker leaves no lasting error."""
        record, ring = self.record, self._ring.tobytes()
        both = ring.count(_CALL | FAILED | SLOW)
        record.calls = len(ring) - ring.count(0)
        record.failures = ring.count(_CALL | FAILED) + both
        record.slow = ring.count(_CALL | SLOW) + both


Window = TimeWindow | CountWindow
