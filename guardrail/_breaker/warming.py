"""The gate of a breaker whose route has a warm-up, in which slowness is expected."""

from collections.abc import Callable
from typing import Any

from guardrail._breaker.gate import BreakerGate
from guardrail._core.counters import SUCCESS
from guardrail._core.gate import Passage
from guardrail._core.refusal import Refusal

# Given the time, and when the breaker last closed, it returns when the route is or was warm.
WarmAt = Callable[[float, float | None], float]


class WarmingBreakerGate(BreakerGate):
    """Times a call only from the end of the warm-up, so one that hangs is still found out."""

    def __init__(self, *arguments: Any, warm_at: WarmAt) -> None:
        super().__init__(*arguments)
        self._warm_at = warm_at

    def enter(self, permit: Passage, now: float) -> Refusal | None:
        is_warm = now >= self._warm_at(now, self.circuit.recovered_at())
        return super().enter(permit, now) if is_warm else self.recheck(permit, now)

    def _verdict(self, permit: Passage, is_slow: bool) -> int | None:
        now = permit.clock()
        warm_for = now - self._warm_at(now, self.circuit.recovered_at())
        if is_slow and warm_for <= self._slow_from:
            return 0 if permit.outcome == SUCCESS else super()._verdict(permit, False)
        return super()._verdict(permit, is_slow)

    def _track(self, permit: Passage, now: float, started: float) -> None:
        super()._track(permit, now, max(started, self._warm_at(now, self.circuit.recovered_at())))
