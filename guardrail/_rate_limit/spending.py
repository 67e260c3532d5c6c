"""What one request spends from its rate limits: from all of them, or from none.

rates.lua does the same inside Redis: change both together.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from guardrail._rate_limit.entry import Entry
from guardrail._rate_limit.rates import BoundRate
from guardrail._shared.bucket import CLEAR_AT, Bucket, blank
from guardrail._shared.parts import EXPIRES

Left = tuple[int, float]  # what a key may still spend, and the seconds until that is more


class Claim(Entry):
    """What one request asks of one rate. Use it under the store's lock, once it is made."""

    __slots__ = ("rate", "client", "cost", "stored")

    stored: "Bucket | None"  # its bucket, if the table has one for it

    def __init__(self, rate: BoundRate, client: bytes, cost: int) -> None:
        """`client` is empty for a limit on everybody together."""
        self.rate, self.client, self.cost = rate, client, float(cost)
        hasher = rate.hasher.copy()  # keyed, so that no address is ever shared
        hasher.update(client)
        self.table, self.key, self.stored = rate.table, hasher.digest(), None

    def look_up(self) -> None:
        """Finds its bucket. A new client gets no entry, and displaces nobody, until it spends."""
        self.stored = self.table.find(self.key, self.table.buckets)
        self.bucket = self.stored or blank()

    def left(self, now: float) -> Left:
        """Returns what is left. With nothing left, the time is until one more may be spent."""
        self.look_up()
        algorithm, now = self.rate.algorithm, now + self.rate.clock_offset
        wait = algorithm.wait(self, now, 1)
        left, resets_in = algorithm.left(self, now)
        return (int(left), resets_in) if left > 0 else (0, wait)

    def reset(self) -> None:
        self.look_up()
        self.bucket[:] = blank()

    def refund(self, spent_at: float) -> None:
        if self.client:
            self.look_up()  # it may have lost its entry since
        if self.stored:
            self.rate.algorithm.refund(self, spent_at + self.rate.clock_offset, self.cost)


class Decision(NamedTuple):
    """The fields of that name in `Spending`, as Redis has decided them."""

    is_allowed: bool
    deciding: int
    remaining: float
    resets_in: float
    delay: float


class Spending:
    """One request's claims, and what became of them. Use it under the store's lock."""

    __slots__ = ("claims", "spent_at", "deciding", "remaining", "resets_in", "delay", "resets_at")

    deciding: Claim  # the one that has least left or, after a refusal, is furthest over
    remaining: float
    resets_in: float  # until more is free; after a refusal, until this request would be allowed
    delay: float  # how long to pace the request before it runs
    resets_at: int  # for the response's headers, as a Unix time; 0 if it is to have none

    def __init__(self, claims: Sequence[Claim]) -> None:
        self.claims, self.resets_at = claims, 0
        self.spent_at: float | None = None

    def spend(self, now: float, may_wait: Callable[[], bool], is_charge: bool) -> bool:
        """Spends, unless a limit refuses. A charge is never refused. Raises `TableFull`."""
        claims, delay, longest, are_stored = self.claims, 0.0, 0.0, True
        for claim in claims:
            if claim.client or claim.stored is None:  # a total is alone in its table, and stays
                claim.look_up()
                are_stored = are_stored and claim.stored is not None
            algorithm = claim.rate.algorithm
            if wait := algorithm.wait(claim, now + claim.rate.clock_offset, claim.cost):
                delay = max(delay, wait)
                if algorithm.max_wait and may_wait():
                    wait -= algorithm.max_wait
                if wait > longest:
                    self.deciding, longest = claim, wait
        if longest and not is_charge:
            self.remaining, self.resets_in = 0.0, longest
            return False
        if not are_stored:  # this can fail, so it comes before anything is spent
            self._store(now)
        least = inf
        for claim in claims:
            rate = claim.rate
            left, resets_in = rate.algorithm.spend(claim, now + rate.clock_offset, claim.cost)
            if (clear_at := claim.bucket[CLEAR_AT]) > (header := rate.table.header)[EXPIRES]:
                header[EXPIRES] = clear_at
            if left < least:
                self.deciding, least, self.resets_in = claim, left, resets_in
        self.remaining, self.delay, self.spent_at = least if least > 0.0 else 0.0, delay, now
        return True

    def adopt(self, decision: Decision) -> bool:
        """Takes Redis's decision in place of this server's, and returns whether it allows."""
        _, number, self.remaining, self.resets_in, self.delay = decision
        self.deciding = self.claims[number]
        return decision.is_allowed

    def refund(self, status: int | None) -> list[Claim]:
        """Gives back all, or what that status does not count. Returns those claims."""
        free = [c for c in self.claims if status is None or not c.rate.config.counts(status)]
        self.claims = [each for each in self.claims if each not in free]
        if self.spent_at is not None:
            for claim in free:
                claim.refund(self.spent_at)
        if status is None:
            self.resets_at = 0
        elif self.resets_at and self.deciding in free:
            self.remaining += self.deciding.cost
        return free

    def keep_spent(self, others: Sequence[Claim]) -> None:
        """Makes sure that nothing is given back, if it shares a count with those claims."""
        if any(ours.key == other.key for ours in self.claims for other in others):
            self.claims = ()

    def _store(self, now: float) -> None:
        for claim in self.claims:
            if claim.stored is None:
                others = [c.key for c in self.claims if c.table is claim.table and c is not claim]
                claim.stored = claim.table.add(claim.key, now + claim.rate.clock_offset, others)
                claim.stored[:] = claim.bucket
                claim.bucket = claim.stored
