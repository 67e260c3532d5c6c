"""`Fallback(on_error=True)` as a gate, which lets every request pass."""

from guardrail._config.fallback import Fallback
from guardrail._core.counters import REASONS, Counters
from guardrail._core.gate import Gate, Passage
from guardrail._core.refusal import fallback_for_error
from guardrail._core.response import Response


class ErrorFallbackGate(Gate):
    """Replaces a 5xx, an exception or a time-out. In shadow mode it only counts them."""

    def __init__(
        self, fallback: Fallback, method: str, counters: Counters, is_shadow: bool
    ) -> None:
        self._fallback, self._method, self._counters = fallback, method, counters
        self._is_shadow, self.policy = is_shadow, "fallback in shadow" if is_shadow else "fallback"

    def stand_in(self, permit: Passage, status: int, reason: str) -> Response | None:
        if reason in REASONS:  # a refusal has had its fallback
            return None
        if response := fallback_for_error(self._fallback, self._method, status, reason):
            self._counters.error_fallbacks += 1
        return None if self._is_shadow else response
