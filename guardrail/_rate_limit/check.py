"""Checks a request against all of its rate limits, and spends from all of them or from none.

cluster/rates.lua does the same inside Redis: change both together.
"""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import NamedTuple

from guardrail._rate_limit.algorithms import Algorithm
from guardrail._rate_limit.settings import RateLimit
from guardrail._shared.bucket import CLEAR_AT, Bucket, blank
from guardrail._shared.parts import EXPIRES
from guardrail._shared.status import LimitStatus
from guardrail._shared.table import KEY_SIZE, BucketTable, Entry

Left = tuple[int, float]  # what a key may still spend, and the seconds until that is more


class BoundRate:
    """One rate of one `RateLimit`, under one rule."""

    __slots__ = ("name", "config", "period", "algorithm", "table", "hasher", "rule", "status")

    rule: str  # its owner's name. A worker sets this and the next
    status: LimitStatus

    def __init__(
        self, name: str, config: RateLimit, period: float, algorithm: Algorithm, table: BucketTable
    ) -> None:
        self.name, self.config, self.algorithm, self.table = name, config, algorithm, table
        self.period = period
        self.hasher = blake2b(f"{name}\0".encode(), key=table.parts.secret, digest_size=KEY_SIZE)


class Claim(Entry):
    """What one request asks of one limit. `RateCheck` fills in its bucket and its delay."""

    __slots__ = ("limit", "client", "cost", "delay", "stored")

    delay: float
    stored: "Bucket | None"  # its bucket, if the table has one for it

    def __init__(self, limit: BoundRate, client: bytes, cost: int) -> None:
        """`client` is empty for a limit on everybody together."""
        self.limit, self.client, self.cost = limit, client, float(cost)
        hasher = limit.hasher.copy()  # keyed, so that no address is ever shared
        hasher.update(client)
        self.table, self.key, self.stored = limit.table, hasher.digest(), None


class RateDecision(NamedTuple):
    """The result of a check, described by the limit that has least left, or is furthest over."""

    allowed: bool
    limit: BoundRate
    remaining: int
    resets_in: float  # until more is free; if refused, until this request would be allowed
    delay: float = 0.0  # how long to pace the request before it runs


class RateCheck:
    """One request's claims, of which it has at least one. Use it under the store's lock.

    `refusal`, `spend` and `left` raise `TableFull`.
    """

    __slots__ = ("claims",)

    def __init__(self, claims: Sequence[Claim]) -> None:
        self.claims = claims

    def refusal(self, now: float, may_wait: Callable[[], bool]) -> RateDecision | None:
        """The decision, if any limit would refuse the request. It spends nothing."""
        refusal = None
        for claim in self.claims:
            algorithm, table = claim.limit.algorithm, claim.table
            if claim.client or claim.stored is None:  # a total is alone in its table, and stays
                claim.stored = table.find(claim.key, table.buckets)
            # A new client gets no entry in the table, and so displaces nobody, until it spends.
            claim.bucket = claim.stored or blank()
            claim.delay = wait = algorithm.wait(claim, now + table.parts.clock_offset, claim.cost)
            if wait and algorithm.max_wait and may_wait():
                wait -= algorithm.max_wait
            if wait > 0.0 and (refusal is None or wait > refusal.resets_in):
                refusal = RateDecision(False, claim.limit, 0, wait)
        return refusal

    def spend(
        self, now: float, may_wait: Callable[[], bool], is_charge: bool = False
    ) -> RateDecision:
        """Spends from every limit, unless one refuses. Nothing is decided after the first spend."""
        if (refusal := self.refusal(now, may_wait)) and not is_charge:
            return refusal
        for claim in self.claims:
            if claim.stored is None:
                self._store(claim, now + claim.table.parts.clock_offset)
        tightest, delay = None, 0.0
        for claim in self.claims:
            limit, table = claim.limit, claim.table
            spent = limit.algorithm.spend(claim, now + table.parts.clock_offset, claim.cost)
            if claim.bucket[CLEAR_AT] > table.header[EXPIRES]:
                table.header[EXPIRES] = claim.bucket[CLEAR_AT]
            if claim.delay > delay:
                delay = claim.delay
            if tightest is None or spent[0] < tightest[1]:
                tightest = limit, int(spent[0]) if spent[0] > 0 else 0, spent[1]
        assert tightest is not None
        return RateDecision(True, *tightest, delay)

    def left(self, now: float) -> list[Left]:
        """For each claim. With nothing left, the time is that until one more may be spent."""
        self.refusal(now, bool)
        found = []
        for claim in self.claims:
            algorithm, own_now = claim.limit.algorithm, now + claim.table.parts.clock_offset
            left, resets_in = algorithm.left(claim, own_now)
            found.append(
                (int(left), resets_in) if left > 0 else (0, algorithm.wait(claim, own_now, 1))
            )
        return found

    def reset(self) -> None:
        for claim in self.claims:
            if bucket := claim.table.find(claim.key, claim.table.buckets):
                bucket[:] = blank()

    def refund(self, spent_at: float) -> None:
        """Gives back what `spend` took at that time."""
        for claim in self.claims:
            table = claim.table
            if bucket := table.find(claim.key, table.buckets):
                claim.bucket = bucket
                claim.limit.algorithm.refund(claim, spent_at + table.parts.clock_offset, claim.cost)

    def _store(self, claim: Claim, now: float) -> None:
        others = [c.key for c in self.claims if c.table is claim.table and c is not claim]
        claim.stored = claim.table.add(claim.key, now, others)
        claim.stored[:] = claim.bucket
        claim.bucket = claim.stored
