"""Sliding windows over a breaker's recent calls: by time, or by count."""

from ctypes import Structure, c_double, c_int64

from guardrail._state.workers import MOST_WORKERS, Crew

FAILED, SLOW, _CALL = 1, 2, 4
_BUCKETS = 10


class Totals(Structure):
    _fields_ = [("calls", c_int64), ("failures", c_int64), ("slow", c_int64)]


class WindowRecord(Structure):
    _fields_ = [
        ("calls", c_int64),
        ("failures", c_int64),
        ("slow", c_int64),
        ("position", c_int64),  # the newest bucket's number, or the next place in the ring
        ("before", Totals * _BUCKETS),  # the totals as each bucket began
        ("calm_until", c_double),  # until then, no success can open the breaker
        ("successes", c_int64 * MOST_WORKERS),  # more calls, which each worker counted by itself
    ]


class TimeWindow:
    """The calls of the last `seconds`, in ten buckets that expire whole."""

    def __init__(self, record: WindowRecord, seconds: float, crew: Crew) -> None:
        self.record, self._roster = record, crew.roster
        self._width = seconds / _BUCKETS
        self.bucket_ends = float("-inf")

    def add(self, now: float, verdict: int) -> None:
        if now >= self.bucket_ends:
            self._slide(now)
        record = self.record
        record.calls += 1
        if verdict:
            record.failures += bool(verdict & FAILED)
            record.slow += bool(verdict & SLOW)

    def turn_to_failure(self, now: float) -> None:
        """A call that was added as a success has broken off."""
        calls, failures, _ = self.totals(now)
        self.add(now, FAILED)
        if calls > failures:
            self.record.calls -= 1

    def totals(self, now: float) -> tuple[int, int, int]:
        """Calls, failures and slow calls. It writes nothing, so an observer can ask too."""
        record = self.record
        oldest = max(int(now / self._width), record.position) - _BUCKETS + 1
        if oldest > record.position:
            return 0, 0, 0
        before = record.before[oldest % _BUCKETS]
        return (
            self._calls() - before.calls,
            record.failures - before.failures,
            record.slow - before.slow,
        )

    def clear(self) -> None:
        record = self.record
        record.before[:] = [Totals(self._calls(), record.failures, record.slow)] * _BUCKETS

    def _calls(self) -> int:
        return int(self.record.calls + sum(self.record.successes[: self._roster.rows]))

    def _slide(self, now: float) -> None:
        record, newest = self.record, int(now / self._width)
        for bucket in range(max(record.position, newest - _BUCKETS) + 1, newest + 1):
            record.before[bucket % _BUCKETS] = Totals(self._calls(), record.failures, record.slow)
        record.position = max(record.position, newest)
        self.bucket_ends = (newest + 1) * self._width


class CountWindow:
    """The last so many calls, one byte of `ring` for each."""

    bucket_ends = float("-inf")  # every call pushes another out

    def __init__(self, record: WindowRecord, ring: memoryview) -> None:
        self.record = record
        self._ring = ring

    def add(self, now: float, verdict: int) -> None:
        record = self.record
        place = record.position % len(self._ring)
        self._put(place, verdict | _CALL)
        record.position = place + 1
        if place == 0:
            self._recount()

    def turn_to_failure(self, now: float) -> None:
        ring, start = self._ring.tobytes(), self.record.position
        place = ring.rfind(_CALL, 0, start)
        if place >= 0 or (place := ring.rfind(_CALL)) >= 0:
            self._put(place, FAILED | _CALL)
        else:
            self.add(now, FAILED)

    def totals(self, now: float) -> tuple[int, int, int]:
        record = self.record
        return record.calls, record.failures, record.slow

    def clear(self) -> None:
        self._ring[:] = bytes(len(self._ring))
        self._recount()

    def _put(self, place: int, new: int) -> None:
        record, old = self.record, self._ring[place]
        if old != new:
            self._ring[place] = new
            record.calls += not old
            record.failures += bool(new & FAILED) - bool(old & FAILED)
            record.slow += bool(new & SLOW) - bool(old & SLOW)

    def _recount(self) -> None:
        """Once a lap, so that a worker killed in mid-update leaves no lasting error."""
        record, ring = self.record, self._ring.tobytes()
        both = ring.count(_CALL | FAILED | SLOW)
        record.calls = len(ring) - ring.count(0)
        record.failures = ring.count(_CALL | FAILED) + both
        record.slow = ring.count(_CALL | SLOW) + both


Window = TimeWindow | CountWindow
