"""The gate of all of a request's rate limits, so that it spends from all of them or from none.

Its token is a `Spending`, and the key for that is the class, since a route has only one such gate.
"""

from collections.abc import Mapping, Sequence
from math import ceil
from time import time
from typing import Literal

from guardrail._clients.functions import call_functions
from guardrail._clients.keys import EVERYBODY, cause_of
from guardrail._core.context import GuardContext
from guardrail._core.counters import RATE_LIMIT
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.refusal import Cause, Refusal, Refusals
from guardrail._core.waits import Pause, RunBlocking
from guardrail._rate_limit.claims import BoundLimit
from guardrail._rate_limit.headers import SHOWN
from guardrail._rate_limit.spending import Claim, Decision, Spending
from guardrail._rate_limit.undecided import Undecided, seconds_to_wait
from guardrail._redis.script import Operation
from guardrail._shared.table import TableFull

_READING_TIME = 0.001  # or a reset at a whole second would be announced for the next

# By a rule, or by one of a handle's methods. A charge may overdraw, and is never given back.
Use = Literal["rule", "spend", "charge", "usage", "reset"]


class RateGate(Gate):
    """Counts in this server's tables."""

    policy, is_shared = "rate_limit", True

    def __init__(
        self,
        context: GuardContext,
        limits: Sequence[BoundLimit],
        refusals: Refusals,
        named_by: Mapping[str, str],
        use: Use = "rule",
        undecided: Undecided | None = None,
    ) -> None:
        self._undecided = undecided
        self._context, self._limits, self._named_by = context, limits, named_by
        self._refusals = {id(x.config): refusals.with_fallback(x.config.fallback) for x in limits}
        self._allows = {id(each.config): each.config.describe() for each in limits}
        self._is_charge = use == "charge"
        self._has_functions = any(limit.has_functions for limit in limits)
        self._same_for_all: list[Claim] = []
        if use == "rule" and not context.redis and all(x.is_same_for_all for x in limits):
            self.unused_hooks = ("prepare",)
            self._same_for_all = [
                Claim(rate, EVERYBODY, limit.fixed_cost)
                for limit in limits
                for rate in limit.first_plan
            ]

    def prepare(self, permit: Passage, now: float) -> Verdict:
        for limit in self._limits if self._has_functions else ():
            if wait := call_functions(permit, limit.functions(permit.request)):
                return wait
        claims: list[Claim] = []
        for limit in self._limits:
            try:
                limit.add_claims(permit, claims)
            except Exception as error:
                self._context.reporter.once("a rate limit failed; the others still hold", error)
        if claims:
            permit.tokens[Spending] = Spending(claims)
        return None

    def enter(self, permit: Passage, now: float, decision: Decision | None = None) -> Verdict:
        """Spends from every rate, and then lets the request pass, paces it or refuses it.

        A `decision` from Redis prevails. The server counts too, or an outage would refill it.
        """
        tokens = permit.tokens
        if Spending not in tokens:
            if not self._same_for_all:
                return None
            spending = tokens[Spending] = Spending(self._same_for_all)
        elif (spending := tokens[Spending]).delay:
            # It has been paced, which is no part of its wait for a slot.
            permit.arrived, permit.waited = now, 0.0
            return None
        try:
            if decision is None or decision.is_allowed:
                spent = spending.spend(now, permit.request, self._is_charge)
        except TableFull as full:
            return RunBlocking(full.grow)
        if decision is not None:
            spent = spending.adopt(decision)
        if spent is None:
            return self._wait_for_undecided(permit, now, decision) or self._refusal(spending)
        if self._undecided and self._will_be_decided(permit):
            self._undecided.add(spending.claims, now)
            tokens[Undecided] = spending.claims
        left, resets_in = spent
        if (rate := spending.deciding.rate).is_shown:
            reset = ceil(time() + resets_in - _READING_TIME)
            tokens[SHOWN] = rate.algorithm.capacity, int(left), reset
        elif decision is None:  # Redis tells only of the tightest
            self._show_another(permit, spending, now)
        if spending.delay and not self._is_charge:
            return Pause(self._context.store, spending.delay)
        return None

    def cause(self, permit: Passage) -> Cause:
        claim: Claim = permit.tokens[Spending].deciding
        rule, config = claim.rate.rule, claim.rate.config
        return cause_of(rule, self._named_by, self._allows[id(config)], config.per, claim.client)

    def undo(self, permit: Passage, now: float) -> None:
        if not permit.keeps_spent:
            self.refund(permit, None)

    def refund(self, permit: Passage, status: int | None) -> Operation[None] | None:
        spending = permit.tokens.get(Spending)
        has_spent = spending and (spending.spent_at is not None or self in permit.tokens)
        if not (spending and has_spent) or self._is_charge:
            return None
        free, decided = spending.refund(status, permit.clock()), permit.tokens.pop(Undecided, ())
        if self._undecided:
            self._undecided.decide(decided)
        if status is None:
            permit.tokens.pop(SHOWN, None)
        elif (
            SHOWN in permit.tokens and spending.deciding in free and spending.deciding.rate.is_shown
        ):
            limit, left, reset = permit.tokens[SHOWN]
            permit.tokens[SHOWN] = limit, left + int(spending.deciding.cost), reset
        return self._refund_in_redis(permit, free, decided)

    def _refund_in_redis(
        self, permit: Passage, free: Sequence[Claim], decided: Sequence[Claim]
    ) -> Operation[None] | None:
        return None

    def _show_another(self, permit: Passage, spending: Spending, now: float) -> None:
        """Gives the headers of the tightest limit that has any."""
        shown = [
            (x.left(now), x.rate.algorithm.capacity) for x in spending.claims if x.rate.is_shown
        ]
        if shown:
            (left, resets_in), limit = min(shown)
            permit.tokens[SHOWN] = limit, left, ceil(time() + resets_in - _READING_TIME)

    def _will_be_decided(self, permit: Passage) -> bool:
        return self._undecided is not None and permit.request.raw is not None

    def _wait_for_undecided(
        self, permit: Passage, now: float, decision: Decision | None
    ) -> Pause | None:
        if not self._undecided:
            return None
        spending = permit.tokens[Spending]
        count = decision.undecided if decision else self._undecided.count(spending.deciding, now)
        if not (seconds := seconds_to_wait(permit, spending, count, self._context.threads)):
            return None
        permit.tokens.pop(self, None)  # so that Redis is asked again
        return Pause(self._context.store, seconds, is_queued=True)

    def _refusal(self, spending: Spending) -> Refusal:
        rate, wait = spending.deciding.rate, spending.over_by
        rate.status.refusals += 1
        values = (rate.algorithm.capacity, 0, ceil(time() + wait)) if rate.config.headers else ()
        return self._refusals[id(rate.config)].make(RATE_LIMIT, ceil(wait), values)
