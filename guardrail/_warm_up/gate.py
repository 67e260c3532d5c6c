"""The gate that starts a warm-up, and keeps a cold route to its part of each total rate."""

from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple, Protocol

from guardrail._clients.functions import Function, call_functions
from guardrail._core.context import GuardContext
from guardrail._core.counters import RATE_LIMIT
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.refusal import Cause, Refusals
from guardrail._core.request import Request
from guardrail._core.waits import Pause
from guardrail._shared.status import FleetRecord
from guardrail._warm_up.allowance import Allowance
from guardrail._warm_up.ramp import FirstRequest, Ramp

_QUOTA_FROM = 3600.0  # seconds. A quota says how much in all, and not how fast


class Limit(Protocol):
    """A bound rate limit, which knows what a request claims under it."""

    @property
    def config(self) -> Any: ...

    @property
    def first_plan(self) -> Sequence[Any]: ...

    def functions(self, request: Request) -> list[Function | None]: ...

    def add_claims(self, permit: Passage, claims: list[Any]) -> None: ...


class _Spent(NamedTuple):
    allowance: Allowance
    at: float
    claim: Any


def rates_that_rise(limit: Limit) -> list[Any]:
    is_total = limit.config.per == "all"
    return [rate for rate in limit.first_plan if is_total and rate.period < _QUOTA_FROM]


class WarmUpGate(Gate):
    """It asks nothing of Redis. Its token is a list of `_Spent`."""

    policy, is_shared = "warm_up", True
    seconds, number = 0.0, 0  # of its warm-up, by which a snapshot finds the share

    def __init__(
        self,
        context: GuardContext,
        first: FirstRequest,
        ramps: Sequence[Ramp],
        limits: Sequence[Limit],
        refusals: Refusals,
    ) -> None:
        self._store, self._first, self._refusals = context.store, first, refusals
        self._limits = [each for each in limits if rates_that_rise(each)]
        self._ramps = ramps if self._limits else ()
        self._fleet = context.store.record(FleetRecord, "") if context.redis else None
        self._allowances = {
            (ramp.name, rate.name): context.store.record(Allowance, f"{ramp.name} {rate.name}")
            for ramp in ramps
            for limit in self._limits
            for rate in rates_that_rise(limit)
        }
        self.unused_hooks = () if self._limits else ("prepare", "undo", "refund")

    def prepare(self, permit: Passage, now: float) -> Verdict:
        for limit in self._limits if any(x.share(now) < 1 for x in self._ramps) else ():
            if wait := call_functions(permit, limit.functions(permit.request)):
                return wait
        return None

    def enter(self, permit: Passage, now: float) -> Verdict:
        if not self._first.has_come:
            self._first.at, self._first.has_come = now, True
        if self in permit.tokens:  # it has been paced, which is no part of its wait for a slot
            permit.arrived, permit.waited = now, 0.0
            return None
        cold = [(ramp, share) for ramp in self._ramps if (share := ramp.share(now)) < 1]
        return self._spend(permit, now, cold) if cold else None

    def cause(self, permit: Passage) -> Cause:
        cause: Cause = permit.tokens.pop((self, Cause))
        return cause

    def undo(self, permit: Passage, now: float) -> None:
        if not permit.keeps_spent:
            self.refund(permit, None)

    def refund(self, permit: Passage, status: int | None) -> None:
        spent: list[_Spent] = permit.tokens.get(self, [])
        for each in list(spent):
            if status is None or not each.claim.rate.config.counts(status):
                spent.remove(each)
                each.allowance.refund(each.at, each.claim.cost, each.claim.rate.period)

    def _spend(self, permit: Passage, now: float, cold: list[tuple[Ramp, float]]) -> Verdict:
        claims: list[Any] = []
        for limit in self._limits:
            limit.add_claims(permit, claims)
        servers = max(1, self._fleet.servers) if self._fleet else 1
        spent, delay = [], 0.0
        for ramp, share in cold:
            for claim in claims:
                rate, config = claim.rate, claim.rate.config
                if (allowance := self._allowances.get((ramp.name, rate.name))) is None:
                    continue
                wait = _wait(allowance, now, claim, share / servers)
                patience = config.max_wait if wait and permit.request.may_wait() else 0.0
                if wait > patience:
                    rate.status.refusals += 1
                    permit.tokens[self, Cause] = Cause(rate.rule, config.describe())
                    refusals = self._refusals.with_fallback(config.fallback)
                    return refusals.make(RATE_LIMIT, ceil(wait - patience))
                spent.append(_Spent(allowance, now, claim))
                delay = max(delay, wait)
        for allowance, _, claim in spent:
            allowance.spend(now, claim.cost, claim.rate.period)
        permit.tokens[self] = spent
        return Pause(self._store, delay) if delay else None


def _wait(allowance: Allowance, now: float, claim: Any, share: float) -> float:
    rate, config = claim.rate, claim.rate.config
    if not (config.burst or config.max_wait):
        return allowance.wait_in_window(now, claim.cost, rate.algorithm.capacity * share)
    limit = min(each.limit for each in config.rate if each.period == rate.period)
    size = (config.burst or 1) * share
    return allowance.wait_in_bucket(now, claim.cost, size, limit * share / rate.period)
