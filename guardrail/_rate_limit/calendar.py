"""A window that refills at the start of each minute, hour, day, week, month or year."""

from collections.abc import Callable
from datetime import date, datetime, timedelta, tzinfo

from guardrail._rate_limit.algorithms import Algorithm, Spent
from guardrail._rate_limit.entry import Entry
from guardrail._rate_limit.settings import DAY, MONTH, WEEK
from guardrail._shared.bucket import CLEAR_AT, NEXT_EXPIRY, USED

_BEGAN = NEXT_EXPIRY  # when the bucket's first request of this period came


class CalendarWindow(Algorithm):
    def __init__(self, limit: int, period: float, zone: tzinfo, unix_time: Callable[[], float]):
        self.capacity, self._period, self._zone, self._unix_time = limit, period, zone, unix_time

    @property
    def terms(self) -> dict[str, float]:
        now = self._unix_time()
        ends = round(now + self._ends_in(now), 3)
        return {"capacity": self.capacity, "span": self._period, "unix": now, "period_ends": ends}

    def wait(self, entry: Entry, now: float, cost: float) -> float:
        bucket = entry.bucket
        if now >= bucket[CLEAR_AT]:
            bucket[USED] = 0.0
        if bucket[USED] + cost <= self.capacity:
            return 0.0
        return bucket[CLEAR_AT] - now if bucket[USED] else self._ends_in()

    def spend(self, entry: Entry, now: float, cost: float) -> Spent:
        bucket = entry.bucket
        if now >= bucket[CLEAR_AT]:
            bucket[CLEAR_AT], bucket[_BEGAN] = now + self._ends_in(), now
        bucket[USED] += cost
        return self.capacity - bucket[USED], bucket[CLEAR_AT] - now

    def left(self, entry: Entry, now: float) -> Spent:
        return self.capacity - entry.bucket[USED], self._ends_in()

    def refund(self, entry: Entry, spent_at: float, cost: float) -> None:
        if spent_at >= entry.bucket[_BEGAN]:
            entry.bucket[USED] = max(0.0, entry.bucket[USED] - cost)

    def _ends_in(self, now: float | None = None) -> float:
        now = self._unix_time() if now is None else now
        local = datetime.fromtimestamp(now, self._zone)
        if self._period < DAY:
            offset = local.utcoffset() or timedelta()
            return self._period - (now + offset.total_seconds()) % self._period
        # By dates, as a day has 23 or 25 hours when the clocks change.
        next_day = _first_day_after(local.date(), self._period)
        return datetime.combine(next_day, datetime.min.time(), self._zone).timestamp() - now


def _first_day_after(today: date, period: float) -> date:
    if period <= WEEK:
        return today + timedelta(1 if period == DAY else 7 - today.weekday())
    if period == MONTH and today.month < 12:
        return date(today.year, today.month + 1, 1)
    return date(today.year + 1, 1, 1)
