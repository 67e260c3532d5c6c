"""A named limit, as the app's own code uses it. Each use yields the steps that it needs taken."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import TypeAlias, TypeVar

from guardrail._admission.cluster_slots import ClusterSlot, Slot, slots_of
from guardrail._admission.current import Current, noted
from guardrail._admission.rate_limiter import RateRule
from guardrail._admission.rates import rates_of
from guardrail._admission.refusal import LimitRefused, soon
from guardrail._admission.spending import Spending
from guardrail._admission.state import GuardState
from guardrail._admission.steps import AskRedis, CallFunctions, Pause, RunBlocking, Step
from guardrail._admission.who import Function, Results, Who, given_key, is_a_name, keys_to_look_up
from guardrail._config.cap import Cap
from guardrail._config.errors import shown
from guardrail._policies.cap import LEVELS
from guardrail._policies.keyed_cap import KeyedSlot
from guardrail._policies.rate_limit.algorithms import UNLIMITED
from guardrail._policies.rate_limit.bucket import USED
from guardrail._policies.rate_limit.check import Claim, RateCheck, RateDecision
from guardrail._policies.rate_limit.table import TableFull
from guardrail._routing.modes import NAMED, Budget, cluster_name
from guardrail._state.counters import CLIENT_CONCURRENCY, CONCURRENCY, RATE_LIMIT

T = TypeVar("T")
Steps: TypeAlias = Generator[Step, None, T]


@dataclass(frozen=True, slots=True)
class Usage:
    """What a key has left. `limit` and `remaining` are None where there is no limit."""

    limit: int | None
    remaining: int | None
    resets_in: float  # seconds until it has more; 0 for a cap, and if nothing is spent


_NO_LIMIT = Usage(None, None, 0.0)


class _Named:
    _who: Who
    _per: object

    def __init__(self, budget: Budget, state: GuardState) -> None:
        self.name, self.state = budget.key.removeprefix(NAMED), state
        self.config_version, self._mode = state.config_version, budget.mode

    def _keys(
        self, key: object, request: Current | None, *more: Function | None, looks_up: bool = False
    ) -> Steps[tuple[Sequence[bytes], Results]]:
        """No keys if the request is exempt. `more` are further functions to call.

        A request that only `looks_up` a key may be an operator's, whose exemption is not the key's.
        """
        who, results = self._who, {}
        if request:
            may_be_exempt = who.has_exemptions and not (looks_up and key is not None)
            exempt = who.exempt_function if may_be_exempt else None
            wanted = exempt, who.per_function if key is None else None, *more
            if functions := [each for each in wanted if each]:
                yield (step := CallFunctions(functions))
                results = step.by_id()
            if may_be_exempt and who.is_exempt(request, results):
                return (), results
        if key is not None or self._per == "all":
            if not is_a_name(key):
                raise TypeError(f"{shown(key)} cannot be a key; pass text, a number or an id")
            keys = keys_to_look_up(self._per, key) if looks_up else [given_key(self._per, key)]
            return keys, results
        if request is None:
            raise ValueError(f"outside a request the limit {self.name!r} needs a key; pass one")
        return who.keys(request, results), results

    def _refuse(self, refused: LimitRefused, key: object, request: Current | None) -> None:
        is_a_header = str(self._per).startswith("header:")
        refused.key = None if is_a_header else key
        if self._mode == "enforce":
            raise noted(refused)
        if request:
            request.permit.report_named_refusal(refused, is_shadow=True)


class NamedRate(_Named):
    def __init__(self, budget: Budget, state: GuardState) -> None:
        super().__init__(budget, state)
        rates = next(rates_of(budget, budget.mode, state.rate_tables), None)
        self._rule = RateRule(rates, budget, state) if rates and budget.mode != "off" else None
        self._per = budget.limits.rate_limit[0].per
        self._who = Who(budget.limits.rate_limit[0], state)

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
            return _NO_LIMIT
        left = None
        if (redis := self.state.redis) and redis.is_usable():
            yield AskRedis(redis.connection, operation := redis.rates.left(check))
            left = operation.result
        left = left or (yield from _under_lock(self.state, check.left))
        limits = [claim.limit.algorithm.capacity for claim in check.claims]
        usages = [Usage(n, *each) for n, each in zip(limits, left, strict=True) if n != UNLIMITED]
        return min(usages, key=lambda each: (each.remaining, -each.resets_in), default=_NO_LIMIT)

    def reset(self, key: object, request: Current | None) -> Steps[None]:
        if check := (yield from self._check(key, 0, None, request, looks_up=True)):
            if request:  # its refund would take away what others spend from now on
                request.permit.never_refund(check)
            yield from _under_lock(self.state, lambda now: check.reset())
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


class NamedCap(_Named):
    def __init__(self, budget: Budget, state: GuardState, is_on_a_rule: bool) -> None:
        super().__init__(budget, state)
        self._config = config = budget.limits.caps[0]
        if "per" not in config.model_fields_set and not is_on_a_rule:
            config = Cap.model_construct(**config.given(), per=None)  # the app says who is counted
        self._per, self._who = config.per, Who(config, state)
        self._cluster_name = cluster_name(budget, config)
        self._total = state.cap(budget) if config.per == "all" else None
        self._keyed = None if self._total else state.keyed_cap(config, budget)

    def hold(self, key: object, request: Current | None) -> Steps[Callable[[], None]]:
        """Returns the function that gives the slot back."""
        keys, _ = yield from self._keys(key, request)
        if request and (free := request.permit.named_slots.pop(self.name, None)):
            free()  # the protected function that kept it was not the view, then
        held = _HeldSlots(self._slots(keys) if self._mode != "off" else [])

        def release() -> None:
            with self.state.store.lock:
                held.release(self.state.clock())
            self.state.store.run_deferred()

        is_taken = False
        try:
            while not isinstance(step := (yield from _under_lock(self.state, held.take)), bool):
                yield step
            is_taken = step
        finally:
            if not is_taken:
                release()
        if not is_taken:
            reason = CONCURRENCY if self._total else CLIENT_CONCURRENCY
            self._refuse(
                LimitRefused(reason, soon(), self.name, self._config.fallback), key, request
            )
        return partial(self.state.store.call_when_unlocked, release)

    def usage(self, key: object, plan: object, request: Current | None) -> Steps[Usage]:
        keys, _ = yield from self._keys(key, request, looks_up=True)
        if not keys or self._mode == "off":
            return _NO_LIMIT
        with self.state.store.lock:
            if self._keyed:
                rows = [self._keyed.held(self._keyed.key(each)) for each in keys]
                held = max(sum(row[USED] for row in each) for each in rows)
            else:
                held = self._total.held(self.state.clock()) if self._total else 0
        counts = [each.count() for each in self._slots(keys) if isinstance(each, ClusterSlot)]
        if counts and (redis := self.state.redis) and redis.is_usable():
            yield AskRedis(redis.connection, *counts)
            held = held if counts[0].error else max(each.result or 0 for each in counts)
        return Usage(self._config.limit, max(0, self._config.limit - int(held)), 0.0)

    def _slots(self, keys: Sequence[bytes]) -> list[Slot]:
        state, config, keyed, name = self.state, self._config, self._keyed, self._cluster_name
        if keyed is None:
            assert self._total
            return slots_of(state, config, name, self._total)
        return [
            s for key in keys for s in slots_of(state, config, name, KeyedSlot(keyed, key), key)
        ]


class _HeldSlots:
    """The slots of one `hold`. Use it under the store's lock."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots, self._taken = slots, 0

    def take(self, now: float) -> bool | Step:
        """Whether it has them all, or a step to take before asking again."""
        for slot in self._slots[self._taken :]:
            if slot.acquire(now, LEVELS["normal"]):
                self._taken += 1
            elif not isinstance(slot, ClusterSlot):
                return False
            elif slot.is_lost():
                self.release(now)
                return self.take(now)
            else:
                return False if isinstance(step := slot.next_step(LEVELS["normal"]), int) else step
        return True

    def release(self, now: float) -> None:
        for number, slot in reversed([*enumerate(self._slots)]):
            if number < self._taken or isinstance(slot, ClusterSlot):  # it may be asking
                slot.release(now)
        self._taken = 0


def _under_lock(state: GuardState, function: Callable[[float], T]) -> Steps[T]:
    while True:
        try:
            with state.store.lock:
                return function(state.clock())
        except TableFull as full:
            yield RunBlocking(full.grow)
