"""A named cap: holding one of its slots, and counting them."""

from collections.abc import Callable, Sequence
from functools import partial

from guardrail._admission.named import NO_LIMIT, NamedLimit, Steps, Usage, under_lock
from guardrail._admission.state import GuardState
from guardrail._cap.cluster import ClusterSlot, Slot, slots_of
from guardrail._cap.keyed import KeyedSlot
from guardrail._cap.limiter import LEVELS
from guardrail._cap.settings import Cap
from guardrail._clients.keys import KeyResolver
from guardrail._core.counters import CLIENT_CONCURRENCY, CONCURRENCY
from guardrail._core.current import Current
from guardrail._core.refusal import LimitRefused, soon
from guardrail._core.waits import AskRedis, Step
from guardrail._routing.modes import BoundRule, cluster_name
from guardrail._shared.bucket import USED


class NamedCap(NamedLimit):
    def __init__(self, budget: BoundRule, state: GuardState, is_on_a_rule: bool) -> None:
        super().__init__(budget, state)
        self._config = config = budget.limits.caps[0]
        if "per" not in config.model_fields_set and not is_on_a_rule:
            config = Cap.model_construct(**config.given(), per=None)  # the app says who is counted
        self._per, self._who = config.per, KeyResolver(config, state)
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
            while not isinstance(step := (yield from under_lock(self.state, held.take)), bool):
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
            return NO_LIMIT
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
