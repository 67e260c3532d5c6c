"""What one request spends from its rate limits: from all of them, or from none.

rates.lua does the same inside Redis: change both together.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from guardrail._core.gate import NO_STATUS
from guardrail._core.request import Request
from guardrail._rate_limit.algorithms import Spent
from guardrail._rate_limit.entry import Entry
from guardrail._rate_limit.rates import BoundRate
from guardrail._shared.bucket import CLEAR_AT, Bucket, blank
from guardrail._shared.parts import EXPIRES

Left = tuple[int, float]  # what a key may still spend, and the seconds until that is more


class Claim(Entry):
    """What one request asks of one rate. Use it under the store's lock, once it is made."""

    __slots__ = ("rate", "client", "cost", "stored", "wait")

    stored: "Bucket | None"  # its bucket, if the table has one for it
    wait: float  # until it may be spent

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

    def store(self, now: float, in_use: Sequence[bytes] = ()) -> None:
        """Gives a new client an entry, but none of those `in_use`. Raises `TableFull`."""
        self.stored = stored = self.table.add(self.key, now + self.rate.clock_offset, in_use)
        stored[:], self.bucket = self.bucket, stored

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

    def refund(self, spent_at: float, now: float, wait: float) -> None:
        if self.client:
            self.look_up()  # it may have lost its entry since
        algorithm, offset = self.rate.algorithm, self.rate.clock_offset
        turn = spent_at + offset + wait
        if self.stored and not algorithm.give_up_turn(self, now + offset, turn, self.cost, wait):
            algorithm.refund(self, spent_at + offset, self.cost)


class Decision(NamedTuple):
    """What Redis has decided of a request's claims."""

    is_allowed: bool
    deciding: int  # that claim's place
    remaining: float
    resets_in: float  # until more is free; after a refusal, until this request would be allowed
    delay: float
    undecided: int = 0  # after a refusal, that claim's requests that may yet be given back


class Spending:
    """One request's claims, and what became of them. Use it under the store's lock."""

    deciding: Claim  # the one that has least left or, after a refusal, is furthest over
    over_by: float  # after a refusal, the seconds until this request would be allowed
    spent_at: float | None = None
    waited = 0.0  # for undecided requests

    def __init__(self, claims: Sequence[Claim]) -> None:
        self.claims = claims
        self.delay = 0.0  # how long to pace the request before it runs

    def spend(self, now: float, request: Request, is_charge: bool) -> Spent | None:
        """Returns what is left of the deciding claim, or None to refuse. Raises `TableFull`.

        A charge is never refused.
        """
        claims = self.claims
        for claim in claims:
            if claim.client or claim.stored is None:  # a total is alone in its table, and stays
                claim.look_up()
            rate = claim.rate
            claim.wait = rate.algorithm.wait(claim, now + rate.clock_offset, claim.cost)
        if len(claims) == 1 and not (claim.wait or rate.is_lasting):  # nothing to weigh or to note
            if claim.stored is None:
                claim.store(now)
            self.deciding, self.spent_at = claim, now
            return rate.algorithm.spend(claim, now + rate.clock_offset, claim.cost)
        if not is_charge and self._is_refused(request):
            return None
        for claim in claims:  # this can fail, so it comes before anything is spent
            if claim.stored is None:
                claim.store(
                    now, [x.key for x in claims if x.table is claim.table and x is not claim]
                )
        least, self.spent_at = (inf, 0.0), now
        for claim in claims:
            rate = claim.rate
            spent = rate.algorithm.spend(claim, now + rate.clock_offset, claim.cost)
            for header in rate.headers:
                header[EXPIRES] = max(header[EXPIRES], claim.bucket[CLEAR_AT])
            self.delay = max(self.delay, claim.wait)
            if spent[0] < least[0]:
                self.deciding, least = claim, spent
        return max(0.0, least[0]), least[1]

    def adopt(self, decision: Decision) -> Spent | None:
        """Takes Redis's decision in place of this server's, and returns what `spend` does."""
        self.deciding, self.delay = self.claims[decision.deciding], decision.delay
        self.over_by = decision.resets_in
        return (max(0.0, decision.remaining), decision.resets_in) if decision.is_allowed else None

    def refund(self, status: int | None, now: float) -> list[Claim]:
        """Gives back all, or what that status does not count. Returns those claims."""
        if status == NO_STATUS:
            return []
        free = [c for c in self.claims if status is None or not c.rate.config.counts(status)]
        self.claims = [each for each in self.claims if each not in free]
        if self.spent_at is not None:
            for claim in free:
                claim.refund(self.spent_at, now, claim.wait)
        return free

    def keep_spent(self, others: Sequence[Claim]) -> None:
        """Makes sure that nothing is given back, if it shares a count with those claims."""
        if any(ours.key == other.key for ours in self.claims for other in others):
            self.claims = ()

    def _is_refused(self, request: Request) -> bool:
        """Finds the claim that is furthest over what pacing can make up for."""
        self.over_by = 0.0
        for claim in self.claims:
            if wait := claim.wait:
                if (max_wait := claim.rate.algorithm.max_wait) and request.may_wait():
                    wait -= max_wait
                if wait > self.over_by:
                    self.deciding, self.over_by = claim, wait
        return self.over_by > 0.0
