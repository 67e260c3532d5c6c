"""The gates behind a named rate limit's `usage` and `reset`, which spend nothing."""

from typing import Any

from guardrail._clients.figures import Usage
from guardrail._core.gate import Passage, Verdict
from guardrail._core.waits import AskRedis, RunBlocking
from guardrail._rate_limit.algorithms import UNLIMITED
from guardrail._rate_limit.gate import RateGate
from guardrail._rate_limit.in_redis import RedisRates
from guardrail._rate_limit.sightings import Sightings
from guardrail._rate_limit.spending import Claim, Decision, Left, Spending
from guardrail._shared.table import TableFull


class LookupGate(RateGate):
    """Leaves the `Usage` of the tightest rate among the permit's tokens, or resets the counts."""

    unused_hooks = ("undo", "refund")

    def __init__(
        self, *arguments: Any, rates: RedisRates | None, sightings: Sightings | None, resets: bool
    ) -> None:
        super().__init__(*arguments)
        self._rates, self._sightings, self._resets = rates, sightings, resets

    def enter(self, permit: Passage, now: float, decision: Decision | None = None) -> Verdict:
        if (spending := permit.tokens.get(Spending)) is None:
            return None
        redis, claims, asked = self._context.redis, spending.claims, permit.tokens.get(self)
        if redis and self._rates and self._sightings and not asked and redis.is_usable():
            seen = [self._sightings.of(claim, now) for claim in claims]
            asked = self._rates.reset(claims) if self._resets else self._rates.left(claims, seen)
            permit.tokens[self] = asked
            return AskRedis(redis.connection, asked)
        if self._resets:
            for claim in claims:
                claim.reset()
                if self._sightings:
                    self._sightings.forget(claim)
            return None
        try:
            left = (asked and asked.result) or [claim.left(now) for claim in claims]
        except TableFull as full:
            return RunBlocking(full.grow)
        permit.tokens[Usage] = _tightest(claims, left)
        return None


def _tightest(claims: list[Claim], left: list[Left]) -> Usage | None:
    limits = [claim.rate.algorithm.capacity for claim in claims]
    usages = [Usage(n, *each) for n, each in zip(limits, left, strict=True) if n != UNLIMITED]
    return min(usages, key=lambda each: (each.remaining, -each.resets_in), default=None)
