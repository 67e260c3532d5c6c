"""The gate of a request's rate limits, where servers share them through Redis."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

from guardrail._core.context import Redis
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.refusal import Cause
from guardrail._core.waits import AskRedis, RunBlocking
from guardrail._rate_limit.gate import RateGate
from guardrail._rate_limit.in_redis import RedisRates, Spent
from guardrail._rate_limit.meanings import AGREE_EVERY, SameName
from guardrail._rate_limit.sightings import Sightings
from guardrail._rate_limit.spending import Claim, Decision, Spending
from guardrail._redis.script import Operation
from guardrail._shared.table import TableFull


class RedisRateGate(RateGate):
    """Counts in Redis too, which decides for as long as it is usable."""

    def __init__(
        self,
        *arguments: Any,
        redis: Redis,
        rates: RedisRates,
        sightings: Sightings,
        look_ahead: Sequence[Gate],
    ) -> None:
        """`look_ahead` are the later gates whose refusal would waste a round trip."""
        super().__init__(*arguments)
        self._redis, self._rates, self._look_ahead = redis, rates, look_ahead
        self._sightings, self._check_names_at = sightings, -inf

    def enter(self, permit: Passage, now: float, decision: Decision | None = None) -> Verdict:
        asked = permit.tokens.get(self)
        if asked and asked.follows and not (asked.result or asked.error):  # under outdated names
            del permit.tokens[self]
        spending, was_asked = permit.tokens.get(Spending), self in permit.tokens
        if spent := self._spent_in_redis(permit):
            decision = spent.decision
            if spending and spent.sightings:
                try:
                    self._sightings.record(spending.claims, spent.sightings, now)
                except TableFull as full:
                    return RunBlocking(full.grow)
                self._sightings.report_drops(spending.claims, spent.sightings)
                spent.sightings.clear()  # the request may be back after a wait
        elif spending and not (spending.delay or was_asked) and self._redis.is_usable():
            decision = None if self._is_charge else self._rates.known_refusal(spending.claims)
            if decision is None:
                return self._ask(permit, now, spending.claims)
        return super().enter(permit, now, decision)

    def cause(self, permit: Passage) -> Cause:
        return permit.tokens.get(Cause) or super().cause(permit)

    def undo(self, permit: Passage, now: float) -> None:
        if not permit.keeps_spent and (refund := self.refund(permit, None)):
            if permit.is_released or not self._redis.is_usable():
                self._redis.later(refund)
            else:  # it is being refused, and the permit waits for this first
                permit.tokens[AskRedis] = AskRedis(self._redis.connection, refund)

    def _ask(self, permit: Passage, now: float, claims: Sequence[Claim]) -> Verdict:
        for gate in self._look_ahead:
            if refusal := gate.peek(permit, now):
                permit.tokens[Cause] = gate.cause(permit)
                return refusal
        checks = []
        if now >= self._check_names_at and SameName not in permit.tokens:
            permit.tokens[SameName] = checks = self._check_names(now)
        may_wait, seen = permit.request.may_wait(), [self._sightings.of(x, now) for x in claims]
        how = may_wait, self._is_charge, self._will_be_decided(permit)
        permit.tokens[self] = asked = self._rates.spend(claims, seen, *how)
        if checks:
            asked.call.append(True)
            asked.follows = True
        caps = self._look_ahead[0].ask_ahead(permit, now) if self._look_ahead else ()
        return AskRedis(self._redis.connection, *checks, asked, *caps)

    def _check_names(self, now: float) -> list[Operation[None]]:
        """Returns what makes sure, in the same round trip, that its rates' counts are their own."""
        groups = {x.same_name for limit in self._limits for x in limit.first_plan if x.same_name}
        if all(each.is_agreed for each in groups):
            self._check_names_at = now + AGREE_EVERY if groups else inf
        return [each.agree(self._redis.later, n > 0) for n, each in enumerate(groups)]

    def _refund_in_redis(
        self, permit: Passage, free: Sequence[Claim], decided: Sequence[Claim]
    ) -> Operation[None] | None:
        asked: Operation[Spent] | None = permit.tokens.get(self)
        if not (asked and (free or decided)):
            return None
        if (spent := asked.result) is None:  # it was cancelled, or went on without the reply
            asked.when_settled(partial(self._refund_later, free, decided))
            return None
        if not spent.decision.is_allowed:
            return None
        for claim in free if not spent.sightings else ():
            self._sightings.refund(claim)
        if not free:  # no client need wait for this
            self._refund_later(free, decided, spent)
        return self._refund_of(free, decided, spent) if free else None

    def _refund_of(
        self, free: Sequence[Claim], decided: Sequence[Claim], spent: Spent
    ) -> Operation[None]:
        def retry_unless_sent() -> None:
            if not refund.may_have_run:
                self._refund_later(free, decided, spent)

        refund = self._rates.refund(free, decided, spent)
        refund.on_done.append(retry_unless_sent)
        return refund

    def _refund_later(self, free: Sequence[Claim], decided: Sequence[Claim], spent: Spent) -> None:
        if spent.decision.is_allowed:
            self._redis.later(self._refund_of(free, decided, spent))

    def _spent_in_redis(self, permit: Passage) -> Spent | None:
        asked: Operation[Spent] | None = permit.tokens.get(self)
        return asked.result if asked else None
