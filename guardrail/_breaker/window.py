"""Sliding windows over a breaker's recent calls: by time, or by count."""

from ctypes import Structure, c_int64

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
    """The calls of the last `seconds`, in ten buckets that expire whole."""

    def __init__(self, record: WindowRecord, seconds: float) -> None:
        self.record, self._width = record, seconds / _BUCKETS

    def add(self, now: float, verdict: int) -> int:
        """Adds a call. Returns 0 unless the window now holds a failed or a slow one."""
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
        calls, failures, _ = self.totals(now)
        self.add(now, FAILED)
        if calls > failures:
            self.record.calls -= 1

    def drop_a_success(self, now: float) -> None:
        """Forgets a success of the newest bucket. A bucket that has ended stays as it is."""
        calls, failures, slow = self.totals(now)
        ended = self._sums()
        if calls - ended[0] > max(failures - ended[1], slow - ended[2]):
            self.record.calls -= 1

    def totals(self, now: float) -> Totals:
        record = self.record
        if now / self._width >= record.position + 1:
            self._slide(now)
        return record.calls, record.failures, record.slow

    def clear(self) -> None:
        record = self.record
        for bucket in record.buckets:
            bucket[:] = 0, 0, 0
        record.calls = record.failures = record.slow = 0

    def _slide(self, now: float) -> None:
        """Ends the newest bucket, and drops those that have expired."""
        record, newest = self.record, int(now / self._width)
        ending = record.buckets[record.position % _BUCKETS]
        ending[:] = 0, 0, 0
        totals = record.calls, record.failures, record.slow
        ending[:] = [total - ended for total, ended in zip(totals, self._sums(), strict=True)]
        for number in range(max(record.position, newest - _BUCKETS) + 1, newest + 1):
            record.buckets[number % _BUCKETS][:] = 0, 0, 0
        record.calls, record.failures, record.slow = self._sums()
        record.position = newest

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

    def totals(self, now: float) -> Totals:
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
