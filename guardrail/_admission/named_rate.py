"""A named rate limit: spending, charging, reading and resetting it."""

from collections.abc import Callable
from math import ceil

from guardrail._admission.named import NO_LIMIT, NamedLimit, Steps, Usage, under_lock
from guardrail._admission.rate_limiter import RateRule
from guardrail._admission.state import GuardState
from guardrail._clients.keys import KeyResolver
from guardrail._core.counters import RATE_LIMIT
from guardrail._core.current import Current
from guardrail._core.refusal import LimitRefused
from guardrail._core.waits import AskRedis, Pause
from guardrail._rate_limit.algorithms import UNLIMITED
from guardrail._rate_limit.check import Claim, RateCheck, RateDecision
from guardrail._rate_limit.rates import rates_of
from guardrail._rate_limit.spending import Spending
from guardrail._routing.modes import BoundRule


class NamedRate(NamedLimit):
    def __init__(self, budget: BoundRule, state: GuardState) -> None:
        super().__init__(budget, state)
        rates = next(rates_of(budget, budget.mode, state.rate_tables), None)
        self._rule = RateRule(rates, budget, state) if rates and budget.mode != "off" else None
        self._per = budget.limits.rate_limit[0].per
        self._who = KeyResolver(budget.limits.rate_limit[0], state)

    def spend(
        self,
        key: object,
        cost: int | None,
        plan: object,
        request: Current | None,
        may_wait: Callable[[], bool],
        is_charge: bool = False,
    ) -> Steps[None]:
        state = self.state
        check = yield from self._check(key, cost, plan, request)
        if check is None or not check.claims[0].cost:
            return
        spending = Spending(check, state, is_charge)
        while True:
            with state.store.lock:
                decision = spending.decide(state.clock(), may_wait)
            if state.store.deferred:
                state.store.run_deferred()
            if isinstance(decision, RateDecision):
                break
            yield decision
        config = decision.limit.config
        if not decision.allowed:
            wait = ceil(decision.resets_in)
            if request:  # or a handler that spends item by item would get its first items free
                request.permit.never_refund(check)
            self._refuse(
                LimitRefused(RATE_LIMIT, wait, self.name, config.fallback, spending.values),
                key,
                request,
            )
            return
        is_plan_unknown = config.plans and plan is None and not config.plan
        if self._mode == "shadow" or (is_charge and is_plan_unknown):
            spending.values = None
        if request:
            request.permit.add_spending(spending, counts_by_status=bool(config.count_statuses))
        if decision.delay and self._mode == "enforce" and not is_charge:
            yield Pause(decision.delay)

    def usage(self, key: object, plan: object, request: Current | None) -> Steps[Usage]:
        if (check := (yield from self._check(key, 0, plan, request, looks_up=True))) is None:
            return NO_LIMIT
        left = None
        if (redis := self.state.redis) and redis.is_usable():
            yield AskRedis(redis.connection, operation := redis.rates.left(check))
            left = operation.result
        left = left or (yield from under_lock(self.state, check.left))
        limits = [claim.limit.algorithm.capacity for claim in check.claims]
        usages = [Usage(n, *each) for n, each in zip(limits, left, strict=True) if n != UNLIMITED]
        return min(usages, key=lambda each: (each.remaining, -each.resets_in), default=NO_LIMIT)

    def reset(self, key: object, request: Current | None) -> Steps[None]:
        if check := (yield from self._check(key, 0, None, request, looks_up=True)):
            if request:  # its refund would take away what others spend from now on
                request.permit.never_refund(check)
            yield from under_lock(self.state, lambda now: check.reset())
            if (redis := self.state.redis) and redis.is_usable():
                yield AskRedis(redis.connection, redis.rates.reset(check))

    def _check(
        self,
        key: object,
        cost: int | None,
        plan: object,
        request: Current | None,
        looks_up: bool = False,
    ) -> Steps[RateCheck | None]:
        rule = self._rule
        plan_function = rule.plan_function if rule and plan is None else None
        cost_function = rule.cost_function if rule and cost is None and request else None
        keys, results = yield from self._keys(
            key, request, plan_function, cost_function, looks_up=looks_up
        )
        if rule is None:
            return None
        if cost is None:
            cost = rule.cost(results) if cost_function else rule.fixed_cost
        limits = rule.rates.of_plan(rule.plan(results) if plan is None else plan)
        claims = [Claim(limit, each, cost) for each in keys for limit in limits]
        return RateCheck(claims) if claims else None
