"""The gate of a request's rate limits, where servers share them through Redis."""

from collections.abc import Sequence
from typing import Any

from guardrail._core.context import Redis
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.refusal import Cause
from guardrail._core.waits import AskRedis
from guardrail._rate_limit.gate import RateGate
from guardrail._rate_limit.in_redis import RedisRates, Spent
from guardrail._rate_limit.spending import Claim, Decision, Spending
from guardrail._redis.script import Operation


class RedisRateGate(RateGate):
    """Counts in Redis too, which decides for as long as it is usable."""

    def __init__(
        self, *arguments: Any, redis: Redis, rates: RedisRates, look_ahead: Sequence[Gate]
    ) -> None:
        """`look_ahead` are the later gates whose refusal would waste a round trip."""
        super().__init__(*arguments)
        self._redis, self._rates, self._look_ahead = redis, rates, look_ahead

    def enter(self, permit: Passage, now: float, decision: Decision | None = None) -> Verdict:
        spending, was_asked = permit.tokens.get(Spending), self in permit.tokens
        if spent := self._spent_in_redis(permit):
            decision = spent[0]
        elif spending and not (spending.delay or was_asked) and self._redis.is_usable():
            decision = None if self._is_charge else self._rates.known_refusal(spending.claims)
            if decision is None:
                return self._ask(permit, now, spending.claims)
        return super().enter(permit, now, decision)

    def cause(self, permit: Passage) -> Cause:
        return permit.tokens.get(Cause) or super().cause(permit)

    def _ask(self, permit: Passage, now: float, claims: Sequence[Claim]) -> Verdict:
        for gate in self._look_ahead:
            if refusal := gate.peek(permit, now):
                permit.tokens[Cause] = gate.cause(permit)
                return refusal
        may_wait = permit.request.may_wait()
        permit.tokens[self] = asked = self._rates.spend(claims, may_wait, self._is_charge)
        return AskRedis(self._redis.connection, asked)

    def _refund_in_redis(self, permit: Passage, claims: list[Claim]) -> Operation[None] | None:
        spent = self._spent_in_redis(permit)
        return (
            self._rates.refund(claims, spent[1])
            if claims and spent and spent[0].is_allowed
            else None
        )

    def _spent_in_redis(self, permit: Passage) -> Spent | None:
        asked: Operation[Spent] | None = permit.tokens.get(self)
        return asked.result if asked else None
