"""The algorithms, which need the same small bucket for each key, whatever the rate.

All can tell the `wait` without spending, so that a request refused by one limit spends none of the
others, and can `refund` a request that is refused later for another reason. rates.lua
does the same inside Redis, from each algorithm's `terms`: change both together.
"""

from abc import ABC, abstractmethod
from math import ceil, inf

from guardrail._rate_limit.entry import Entry
from guardrail._shared.bucket import (
    CLEAR_AT,
    MOST_SLICES,
    NEWEST,
    NEXT_EXPIRY,
    SLICE_ENDS,
    USED,
)

_INTERVAL = SLICE_ENDS  # a token bucket keeps there the one that it was last used with
# And there, since when it has not been full. Or else, if it paces, the turns that were given up:
# a negative number, with a bit for each turn from the last one backwards.
_BEGAN = _VACATED = NEWEST
_MOST_TURNS = 52  # the bits that a float holds
UNLIMITED = 10**15  # the capacity of a rate that only counts
_ROUNDING = 5e-10  # or a wait of 60.00000000000001 s would be announced as 61

Spent = tuple[float, float]  # what is left, and the seconds until more is free


class Algorithm(ABC):
    capacity: int
    max_wait = 0.0

    @property
    @abstractmethod
    def terms(self) -> dict[str, float]: ...

    @abstractmethod
    def wait(self, entry: Entry, now: float, cost: float) -> float:
        """Returns the seconds until `cost` may be spent, or 0. Call it before `spend` or `left`."""

    @abstractmethod
    def spend(self, entry: Entry, now: float, cost: float) -> Spent: ...

    @abstractmethod
    def left(self, entry: Entry, now: float) -> Spent: ...

    @abstractmethod
    def refund(self, entry: Entry, spent_at: float, cost: float) -> None: ...

    def give_up_turn(self, entry: Entry, now: float, turn: float, cost: float, wait: float) -> bool:
        """Takes the place of `refund` where later requests have their turns, and then says so."""
        return False


class SlidingWindow(Algorithm):
    """Never admits more than `limit` in any span of `period`.

    Requests are counted in slices of a fifteenth of the period, and a slice expires one period
    after its last request. So a request is remembered for at most 7% too long, never too briefly.
    """

    def __init__(self, limit: int, period: float) -> None:
        self.capacity = limit
        self._limit = float(limit)  # arithmetic is quicker with one type
        self._span, self._width = period - _ROUNDING, period / MOST_SLICES

    @property
    def terms(self) -> dict[str, float]:
        return {"capacity": self.capacity, "span": self._span, "width": self._width}

    def wait(self, entry: Entry, now: float, cost: float) -> float:
        bucket = entry.bucket
        if now >= bucket[SLICE_ENDS] or now >= bucket[NEXT_EXPIRY]:
            self._slide(entry, now)
        if (excess := bucket[USED] + cost - self._limit) <= 0.0:
            return 0.0
        free_at = min(bucket[NEXT_EXPIRY], bucket[CLEAR_AT])
        if cost > self._limit:
            free_at = now + self._span
        elif excess > 1.0:
            ended = entry.ended_slices()
            enough = (expires for expires, count in ended if (excess := excess - count) <= 0)
            free_at = next(enough, bucket[CLEAR_AT])
        return max(free_at - now, _ROUNDING)

    def spend(self, entry: Entry, now: float, cost: float) -> Spent:
        bucket = entry.bucket
        bucket[CLEAR_AT] = now + self._span
        bucket[USED] = used = bucket[USED] + cost
        bucket[NEWEST] += cost
        frees_in = bucket[NEXT_EXPIRY] - now
        return self._limit - used, frees_in if frees_in < self._span else self._span

    def left(self, entry: Entry, now: float) -> Spent:
        bucket = entry.bucket
        frees_at = min(bucket[NEXT_EXPIRY], bucket[CLEAR_AT]) if bucket[USED] else now
        return self._limit - bucket[USED], frees_at - now

    def refund(self, entry: Entry, spent_at: float, cost: float) -> None:
        bucket = entry.bucket
        if bucket[NEWEST] >= cost and self._slice_end(spent_at) == bucket[SLICE_ENDS]:
            bucket[NEWEST] -= cost
            bucket[USED] -= cost
            return
        slices = entry.ended_slices()
        for index, (expires, count) in enumerate(slices):
            if 0 <= expires - (spent_at + self._span) < self._width:
                slices[index] = expires, count - (cost if count >= cost else 0)
                break
        entry.keep(spent_at, [each for each in slices if each[1]], bucket[NEWEST])

    def _slice_end(self, moment: float) -> float:
        return (int(moment / self._width) + 1) * self._width

    def _slide(self, entry: Entry, now: float) -> None:
        bucket = entry.bucket
        if now >= bucket[CLEAR_AT]:
            bucket[USED], bucket[NEWEST], bucket[NEXT_EXPIRY] = 0.0, 0.0, inf
        else:
            slices, newest = (
                [each for each in entry.ended_slices() if each[0] > now],
                bucket[NEWEST],
            )
            has_ended = newest and now >= bucket[SLICE_ENDS]
            # With no room for it, the newest slice goes on, and counts for up to two periods.
            if not (has_ended and entry.keep(now, [*slices, (bucket[CLEAR_AT], newest)], 0.0)):
                entry.keep(now, slices, newest)
        bucket[SLICE_ENDS] = self._slice_end(now)


class TokenBucket(Algorithm):
    """Refills evenly. Its state is the time at which the bucket will be full again.

    Without a `burst` it paces: each request goes one interval after the one before it.
    """

    def __init__(self, limit: int, period: float, burst: int | None, max_wait: float) -> None:
        self.capacity, self.max_wait = burst or limit, max_wait
        self._burst, self._interval = burst, period / limit
        self._never = period + max_wait - _ROUNDING
        self._slack = min(self._interval / 1000, 1e-6)  # rounding must not refuse a last token

    @property
    def terms(self) -> dict[str, float]:
        return {
            "capacity": self.capacity,
            "burst": self._burst or 0,
            "interval": self._interval,
            "never": self._never,
            "slack": self._slack,
            "paces": bool(self.max_wait),
        }

    def wait(self, entry: Entry, now: float, cost: float) -> float:
        bucket = entry.bucket
        if bucket[_INTERVAL] != self._interval:  # the tokens that are owed come at the new rate
            owed = max(0.0, bucket[CLEAR_AT] - now) / (bucket[_INTERVAL] or self._interval)
            bucket[CLEAR_AT], bucket[_INTERVAL] = now + owed * self._interval, self._interval
            bucket[NEXT_EXPIRY] = min(bucket[NEXT_EXPIRY], bucket[CLEAR_AT])
        if cost > self.capacity:
            return self._never
        spare = self._burst - cost if self._burst else 0
        wait = bucket[CLEAR_AT] - now - spare * self._interval - self._slack
        return wait if wait > 0 else 0.0

    def spend(self, entry: Entry, now: float, cost: float) -> Spent:
        bucket, refill = entry.bucket, cost * self._interval
        if bucket[CLEAR_AT] <= now:
            bucket[_BEGAN] = now
        elif bucket[_VACATED] < 0:
            bucket[_VACATED] = -(-bucket[_VACATED] * 2 ** min(cost, _MOST_TURNS) % 2**_MOST_TURNS)
        bucket[CLEAR_AT], bucket[NEXT_EXPIRY] = max(bucket[CLEAR_AT], now) + refill, now + refill
        left, full_in = self.left(entry, now)
        bucket[USED] = self.capacity - left
        return left, full_in

    def left(self, entry: Entry, now: float) -> Spent:
        full_in = max(0.0, entry.bucket[CLEAR_AT] - now)
        return self.capacity - min(
            self.capacity, ceil((full_in - self._slack) / self._interval)
        ), full_in

    def refund(self, entry: Entry, spent_at: float, cost: float) -> None:
        bucket, refill = entry.bucket, cost * self._interval
        if spent_at < bucket[_BEGAN]:
            return
        # A token that has long since grown back must not be paid for with a later request's.
        if bucket[NEXT_EXPIRY] == spent_at + refill:
            bucket[NEXT_EXPIRY] = 0.0
        bucket[CLEAR_AT] = max(
            bucket[CLEAR_AT] - refill, min(bucket[NEXT_EXPIRY], bucket[CLEAR_AT])
        )

    def give_up_turn(self, entry: Entry, now: float, turn: float, cost: float, wait: float) -> bool:
        """Hands a turn out again only once all later ones are free too, or two would share one."""
        bucket, interval, burst = entry.bucket, self._interval, self._burst
        if not self.max_wait or (
            burst and bucket[CLEAR_AT] <= now + burst * interval + self._slack
        ):
            return False
        later = round((bucket[CLEAR_AT] - turn) / interval - (burst or cost))
        if later >= 0 and (wait or not burst):
            free, vacated = 0, int(max(0.0, -bucket[_VACATED]))
            if not later:
                free, vacated = int(cost), vacated >> int(cost)
            elif later + cost <= _MOST_TURNS:
                vacated |= (2 ** int(cost) - 1) << later
            while vacated % 2:
                free, vacated = free + 1, vacated // 2
            bucket[CLEAR_AT], bucket[_VACATED] = bucket[CLEAR_AT] - free * interval, -vacated
        return True
