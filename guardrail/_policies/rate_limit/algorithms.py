"""The two algorithms, which need the same small bucket for each key, whatever the rate.

Both can tell the `wait` without spending, so that a request refused by one limit spends none of the
others, and can `refund` a request that is refused later for another reason. cluster/rates.lua
does the same inside Redis, from each algorithm's `terms`: change both together.
"""

from math import ceil, inf

from guardrail._policies.rate_limit.bucket import (
    CAPACITY,
    CLEAR_AT,
    ENDED,
    NEXT_EXPIRY,
    SLICE_ENDS,
    SLICES,
    SLIDE_AT,
    USED,
    Bucket,
    ended_slices,
    wipe,
)

_ROUNDING = 5e-10  # or a wait of 60.00000000000001 s would be announced as 61

Spent = tuple[float, float]  # what is left, and the seconds until more is free


class SlidingWindow:
    """Never admits more than `limit` in any span of `period`.

    Requests are counted in slices of a fifteenth of the period, and a slice expires one period
    after its last request. So a request is remembered for at most 7% too long, never too briefly.
    """

    def __init__(self, limit: int, period: float) -> None:
        self.capacity, self.max_wait = limit, 0.0
        self._limit = float(limit)  # arithmetic is quicker with one type
        self._span, self._width = period - _ROUNDING, period / (SLICES - 1)
        self.terms = {"capacity": limit, "span": self._span, "width": self._width}

    def wait(self, bucket: Bucket, now: float, cost: float) -> float:
        """Seconds until `cost` fits: 0 if it does now."""
        if now >= bucket[SLIDE_AT]:
            self._slide(bucket, now)
        if (excess := bucket[USED] + cost - self._limit) <= 0.0 or not cost:
            return 0.0
        free_at = self._frees_at(bucket)
        if cost > self._limit:
            free_at = now + self._span
        elif excess > 1.0:
            ended = sorted(zip(*ended_slices(bucket), strict=True))
            enough = (expires for expires, count in ended if (excess := excess - count) <= 0)
            free_at = next(enough, bucket[CLEAR_AT])
        return max(free_at - now, _ROUNDING)

    def spend(self, bucket: Bucket, now: float, cost: float) -> Spent:
        if now >= bucket[SLIDE_AT]:
            self._slide(bucket, now)
        left = self._limit - bucket[USED] - cost
        if not cost:
            frees_in = self._frees_at(bucket) - now if bucket[USED] else self._span
            return max(0.0, left), frees_in  # the limit may have been lowered
        bucket[CLEAR_AT] = now + self._span
        bucket[USED] = self._limit - left
        frees_in = bucket[NEXT_EXPIRY] - now
        return left, frees_in if frees_in < self._span else self._span

    def refund(self, bucket: Bucket, spent_at: float, cost: float) -> None:
        index, (expires, counts) = self._index(spent_at), ended_slices(bucket)
        if self._slice_end(spent_at) == bucket[SLICE_ENDS]:
            bucket[USED] -= cost if bucket[USED] - bucket[ENDED] >= cost else 0
        elif abs(expires[index] - spent_at - self._span) <= self._width:
            returned = int(cost) if counts[index] >= cost else 0
            counts[index] -= returned
            bucket[USED] -= returned
        self._expire(bucket, spent_at)

    @staticmethod
    def _frees_at(bucket: Bucket) -> float:
        return min(bucket[NEXT_EXPIRY], bucket[CLEAR_AT])

    def _index(self, moment: float) -> int:
        return int(moment / self._width) % SLICES

    def _slice_end(self, moment: float) -> float:
        return (int(moment / self._width) + 1) * self._width

    def _slide(self, bucket: Bucket, now: float) -> None:
        if now >= bucket[CLEAR_AT]:
            wipe(bucket)
        elif now >= bucket[SLICE_ENDS] and (newest := bucket[USED] - bucket[ENDED]) > 0:
            index = self._index(bucket[SLICE_ENDS] - self._width / 2)
            expires, counts = ended_slices(bucket)
            # A worker killed in between leaves an error that `_expire` mends.
            expires[index] = bucket[CLEAR_AT]
            counts[index] += int(newest)
            bucket[NEXT_EXPIRY] = min(bucket[NEXT_EXPIRY], bucket[CLEAR_AT])
            bucket[ENDED] = bucket[USED]
        if not bucket[ENDED]:
            bucket[NEXT_EXPIRY] = inf
        elif now >= bucket[NEXT_EXPIRY]:
            self._expire(bucket, now)
        bucket[CAPACITY] = self._limit
        bucket[SLICE_ENDS] = ends = self._slice_end(now)
        bucket[SLIDE_AT] = min(bucket[NEXT_EXPIRY], ends)

    @staticmethod
    def _expire(bucket: Bucket, now: float) -> None:
        expiries, counts = ended_slices(bucket)
        newest, ended, oldest = max(0.0, bucket[USED] - sum(counts)), 0, inf
        for index, (expires, count) in enumerate(zip(expiries, counts, strict=True)):
            if count and expires <= now:
                counts[index] = 0
            elif count:
                ended, oldest = ended + count, min(oldest, expires)
        bucket[USED], bucket[ENDED], bucket[NEXT_EXPIRY] = ended + newest, ended, oldest


class TokenBucket:
    """Refills evenly. Its state is the time at which the bucket will be full again.

    Without a `burst` it paces: each request goes one interval after the one before it.
    """

    def __init__(self, limit: int, period: float, burst: int | None, max_wait: float) -> None:
        self.capacity, self.max_wait = burst or limit, max_wait
        self._burst, self._interval = burst, period / limit
        self._never = period + max_wait - _ROUNDING
        self._slack = min(self._interval / 1000, 1e-6)  # rounding must not refuse a last token
        self.terms = {
            "capacity": self.capacity,
            "burst": burst or 0,
            "interval": self._interval,
            "never": self._never,
            "slack": self._slack,
        }

    def wait(self, bucket: Bucket, now: float, cost: float) -> float:
        """Seconds until `cost` may run: 0 if it may now."""
        if cost > self.capacity:
            return self._never
        spare = self._burst - cost if self._burst else 0
        wait = bucket[CLEAR_AT] - now - spare * self._interval - self._slack
        return wait if wait > 0 and cost else 0.0

    def spend(self, bucket: Bucket, now: float, cost: float) -> Spent:
        refill = cost * self._interval
        bucket[CLEAR_AT] = full_at = max(bucket[CLEAR_AT], now) + refill
        bucket[NEXT_EXPIRY] = now + refill
        used = min(self.capacity, ceil((full_at - now - self._slack) / self._interval))
        bucket[USED], bucket[CAPACITY] = used, self.capacity
        return self.capacity - used, full_at - now

    def refund(self, bucket: Bucket, spent_at: float, cost: float) -> None:
        refill = cost * self._interval
        # A token that has long since grown back must not be paid for with a later request's.
        least = 0.0 if bucket[NEXT_EXPIRY] == spent_at + refill else bucket[NEXT_EXPIRY]
        bucket[CLEAR_AT] = max(bucket[CLEAR_AT] - refill, least)


Algorithm = SlidingWindow | TokenBucket
