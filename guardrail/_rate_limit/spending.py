"""What one request spends from its rate limits, here and in Redis, and giving that back."""

from collections.abc import Callable
from contextlib import suppress
from math import ceil
from time import time

from guardrail._admission.state import GuardState
from guardrail._core.refusal import RateValues
from guardrail._core.waits import AskRedis, Job, RunBlocking
from guardrail._rate_limit.algorithms import UNLIMITED
from guardrail._rate_limit.check import Claim, RateCheck, RateDecision
from guardrail._rate_limit.in_redis import Receipt, Spent
from guardrail._redis.script import Operation
from guardrail._shared.table import TableFull

_READING_TIME = 0.001  # or a reset at a whole second would be announced for the next


class Spending:
    """Use it under the store's lock. A charge is spent even where that overdraws a limit."""

    __slots__ = ("_check", "_state", "_is_charge", "_in_redis", "_spent_at", "decision", "values")

    def __init__(self, check: RateCheck, state: GuardState, is_charge: bool = False) -> None:
        self._check, self._state, self._is_charge = check, state, is_charge
        self._in_redis: Operation[Spent] | None = None
        self._spent_at: float | None = None
        self.decision: RateDecision | None = None
        self.values: RateValues | None = None  # for the response's headers

    def decide(self, now: float, may_wait: Callable[[], bool]) -> RateDecision | Job:
        """Spends, if the limits allow it. After a step has been taken, call it again."""
        redis, check = self._state.redis, self._check
        decision = self._from_redis()[0] if self._in_redis else None
        if redis and self._in_redis is None and redis.is_usable():
            decision = None if self._is_charge else redis.rates.known_refusal(check)
            if decision is None:
                self._in_redis = redis.rates.spend(check, may_wait(), self._is_charge)
                return AskRedis(redis.connection, self._in_redis)
        if decision is None or decision.allowed:
            try:  # with Redis too, so that an outage does not start every budget afresh
                local = check.spend(now, may_wait, self._is_charge)
            except TableFull as full:
                return RunBlocking(full.grow)
            self._spent_at, decision = now if local.allowed else None, decision or local
        if (limit := decision.limit.algorithm.capacity) != UNLIMITED:
            resets_at = ceil(time() + decision.resets_in - _READING_TIME)
            self.values = limit, decision.remaining, resets_at
        self.decision = decision
        decision.limit.status.refusals += not decision.allowed
        return decision

    def refusal(self, now: float, may_wait: Callable[[], bool]) -> RateDecision | None:
        """For a request that will not run anyway. It spends nothing, and Redis is not asked."""
        decision, redis = self._from_redis()[0], self._state.redis
        if decision is None and redis and redis.is_usable():
            decision = redis.rates.known_refusal(self._check)
        elif decision is None:
            with suppress(TableFull):
                decision = self._check.refusal(now, may_wait)
        if decision is None or decision.allowed:
            return None
        self.decision = decision
        decision.limit.status.refusals += 1
        return decision

    def refused_claim(self) -> Claim | None:
        decision = self.decision
        return next((c for c in self._check.claims if decision and c.limit is decision.limit), None)

    def is_from(self, check: RateCheck) -> bool:
        """Whether it spends from any of those budgets."""
        ours = self._check.claims
        return any(a.limit is b.limit and a.key == b.key for a in ours for b in check.claims)

    def refund(self, status: int | None = None) -> Operation[None] | None:
        """Gives back all, or what that status does not count. Returns Redis's part, if any."""
        claims = self._check.claims
        free = [c for c in claims if status is None or not c.limit.config.counts(status)]
        if not free or self._is_charge:
            return None
        self._check = RateCheck([each for each in claims if each not in free])
        if self._spent_at is not None:
            RateCheck(free).refund(self._spent_at)
        if status is None:
            self.values = None
        elif self.values and self.decision:
            returned = next((c.cost for c in free if c.limit is self.decision.limit), 0)
            self.values = self.values[0], self.values[1] + int(returned), self.values[2]
        if (redis := self._state.redis) and (receipt := self._from_redis()[1]):
            return redis.rates.refund(receipt._replace(check=RateCheck(free)))
        return None

    def _from_redis(self) -> tuple[RateDecision | None, Receipt | None]:
        return (self._in_redis and self._in_redis.result) or (None, None)


def tightest(one: RateValues | None, other: RateValues | None) -> RateValues | None:
    """The one with less left or, of one limit's, the later."""
    return one if one and (not other or one[1] < other[1]) else other
