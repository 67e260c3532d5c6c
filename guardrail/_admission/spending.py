"""What one request spends from its rate limits, here and in Redis, and giving that back."""

from collections.abc import Callable
from functools import partial

from guardrail._admission.state import GuardState
from guardrail._admission.steps import RunBlocking
from guardrail._policies.rate_limit.check import RateCheck, RateDecision
from guardrail._policies.rate_limit.table import TableFull


class Spending:
    """Use it under the store's lock."""

    __slots__ = ("_check", "_state", "_in_redis", "_spent_at", "is_decided")

    def __init__(self, check: RateCheck, state: GuardState) -> None:
        self._check, self._state, self.is_decided = check, state, False
        self._in_redis: RunBlocking | None = None
        self._spent_at: float | None = None

    def decide(self, now: float, may_wait: Callable[[], bool]) -> RateDecision | RunBlocking:
        """Spends, if the limits allow it. After a step has been taken, call it again."""
        redis = self._state.redis
        if redis and self._in_redis is None and redis.is_usable():
            self._in_redis = RunBlocking(partial(redis.spend, self._check, may_wait()))
            return self._in_redis
        decision: RateDecision | None = ((self._in_redis and self._in_redis.result) or [None])[0]
        if decision is None or decision.allowed:
            try:  # with Redis too, so that an outage does not start every budget afresh
                local = self._check.spend(now, may_wait)
            except TableFull as full:
                return RunBlocking(full.grow)
            self._spent_at, decision = now if local.allowed else None, decision or local
        self.is_decided = True
        return decision

    def refusal(self, now: float, may_wait: Callable[[], bool]) -> RateDecision | None:
        """For a request that will not run anyway. It spends nothing, and Redis is not asked."""
        if self._in_redis and self._in_redis.result:
            decision: RateDecision = self._in_redis.result[0]
            return None if decision.allowed else decision
        if self._state.redis and self._state.redis.is_usable():
            return None
        try:
            return self._check.refusal(now, may_wait)
        except TableFull:
            return None

    def refund(self) -> object:
        """Gives back what was spent here. Returns the receipt for what was spent in Redis."""
        if self._spent_at is not None:
            self._check.refund(self._spent_at)
        return ((self._in_redis and self._in_redis.result) or [None, None])[1]
