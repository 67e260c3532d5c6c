"""Checks a request against all of its rate limits, and spends from all of them or from none.

cluster/rates.lua does the same inside Redis: change both together.
"""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import NamedTuple

from guardrail._config.rate_limit import RateLimit
from guardrail._policies.rate_limit.algorithms import Algorithm
from guardrail._policies.rate_limit.bucket import CLEAR_AT, KEY, REFUSED_UNTIL, Bucket, blank
from guardrail._policies.rate_limit.table import BucketTable

_SPARE_BITS = 11  # of a hash's 64: a float holds the other 53 exactly


class Limit:
    """One rate of one `RateLimit`, under one rule."""

    __slots__ = ("name", "config", "algorithm", "buckets", "_hasher")

    def __init__(
        self,
        name: str,
        config: RateLimit,
        algorithm: Algorithm,
        buckets: "Bucket | BucketTable",
        secret: bytes,
    ) -> None:
        """`buckets` is the one bucket of a limit on everybody together, or the table of clients."""
        self.name, self.config, self.algorithm, self.buckets = name, config, algorithm, buckets
        self._hasher = blake2b(f"{name}\0".encode(), key=secret, digest_size=8)

    def key(self, client: bytes) -> float:
        """The client's key in the table: a keyed hash, so that no address is ever shared."""
        hasher = self._hasher.copy()
        hasher.update(client)
        return float(int.from_bytes(hasher.digest()) >> _SPARE_BITS or 1)


class Claim:
    """What one request asks of one limit. `RateCheck` fills in its bucket and its delay."""

    __slots__ = ("limit", "client", "cost", "key", "bucket", "delay")

    bucket: Bucket
    delay: float

    def __init__(self, limit: Limit, client: bytes, cost: int) -> None:
        """`client` is empty for a limit on everybody together."""
        self.limit, self.client, self.cost = limit, client, float(cost)
        self.key = limit.key(client) if client else 0.0


class RateDecision(NamedTuple):
    """The result of a check, described by the limit that has least left, or is furthest over."""

    allowed: bool
    limit: Limit
    remaining: int
    resets_in: float  # until more is free; if refused, until this request would be allowed
    delay: float = 0.0  # how long to pace the request before it runs


class RateCheck:
    """One request's claims. Use it under the store's lock."""

    __slots__ = ("claims",)

    def __init__(self, claims: Sequence[Claim]) -> None:
        self.claims = claims

    def refusal(self, now: float, may_wait: Callable[[], bool]) -> RateDecision | None:
        """The decision, if any limit would refuse the request. It spends nothing."""
        refusal = None
        for claim in self.claims:
            algorithm, buckets = claim.limit.algorithm, claim.limit.buckets
            if isinstance(buckets, BucketTable):
                # A new client gets no entry in the table, and so evicts nobody, until it spends.
                buckets = buckets.find(claim.key) or blank()
            claim.bucket = bucket = buckets
            claim.delay = wait = algorithm.wait(bucket, now, claim.cost)
            if wait and algorithm.max_wait and may_wait():
                wait -= algorithm.max_wait
            if wait > 0.0:
                bucket[REFUSED_UNTIL] = bucket[CLEAR_AT]
                if refusal is None or wait > refusal.resets_in:
                    refusal = RateDecision(False, claim.limit, 0, wait)
        return refusal

    def spend(self, now: float, may_wait: Callable[[], bool]) -> RateDecision:
        """Spends from every limit, unless one refuses. Nothing is decided after the first spend."""
        if refusal := self.refusal(now, may_wait):
            return refusal
        tightest, delay = None, 0.0
        for claim in self.claims:
            limit, bucket = claim.limit, claim.bucket
            if bucket[KEY] != claim.key and isinstance(limit.buckets, BucketTable):
                bucket = limit.buckets.add(claim.key, now, [each.key for each in self.claims])
            remaining, resets_in = limit.algorithm.spend(bucket, now, claim.cost)
            if claim.delay > delay:
                delay = claim.delay
            if tightest is None or remaining < tightest[1]:
                tightest = limit, int(remaining), resets_in
        assert tightest is not None
        return RateDecision(True, *tightest, delay)

    def refund(self, spent_at: float) -> None:
        """Gives back what `spend` took at that time."""
        for claim in self.claims:
            buckets = claim.limit.buckets
            if bucket := buckets.find(claim.key) if isinstance(buckets, BucketTable) else buckets:
                claim.limit.algorithm.refund(bucket, spent_at, claim.cost)
