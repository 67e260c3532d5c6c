"""A table of fixed size from hashed keys to rate-limit buckets.

A key can lie in any of eight entries. When they are all taken, the bucket with the least to lose
gives way, so a flood of new clients cannot wipe out the count of one that is being refused. If all
eight are being refused, newcomers take turns in the last entry: they are neither locked out nor
left uncounted, and the other seven stay.
"""

from collections.abc import Container

from guardrail._policies.rate_limit.bucket import (
    BEING_REFUSED,
    FLOATS,
    KEY,
    SIZE,
    Bucket,
    blank,
    wipe,
    worth_keeping,
)
from guardrail._state.store import Store

_WAYS = 8
_SET = _WAYS * FLOATS


class BucketTable:
    """The buckets of all clients. A key is a whole number above 0, as a float."""

    def __init__(self, store: Store, size: int) -> None:
        self._sets = -(-size // _WAYS)
        self._floats = store.buffer("Buckets", str(size), self._sets * _WAYS * SIZE).cast("d")

    def find(self, key: float) -> "Bucket | None":
        first = int(key) % self._sets * _SET
        owners: list[float] = list(self._floats[first + KEY : first + _SET : FLOATS])
        if key not in owners:
            return None
        start = first + owners.index(key) * FLOATS
        return self._floats[start : start + FLOATS]

    def add(self, key: float, now: float, in_use: Container[float]) -> Bucket:
        """A bucket for a key that has none. The keys `in_use` by this request do not give way."""
        first = int(key) % self._sets * _SET
        cheapest, least = None, BEING_REFUSED
        for start in range(first, first + _SET, FLOATS):
            bucket = self._floats[start : start + FLOATS]
            if bucket[KEY] and bucket[KEY] in in_use:
                continue
            worth = worth_keeping(bucket, now)
            if worth < least or least == BEING_REFUSED:
                cheapest, least = bucket, worth
                if not worth:
                    break
        if cheapest is None:  # this one request has filled all eight
            return blank()
        wipe(cheapest)
        cheapest[KEY] = key
        return cheapest
