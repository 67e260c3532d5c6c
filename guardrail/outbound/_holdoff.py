"""The gate that keeps to a dependency's Retry-After."""

from math import ceil

from guardrail._core.counters import RATE_LIMIT
from guardrail._core.gate import Gate, Passage
from guardrail._core.refusal import Refusal, Refusals
from guardrail._shared.status import Holdoff

_REFUSALS = Refusals("GET", None)


class HoldoffGate(Gate):
    """Refuses an account's calls for as long as the dependency has asked it to wait."""

    def __init__(self, holdoff: Holdoff) -> None:
        self._holdoff = holdoff

    def enter(self, permit: Passage, now: float) -> Refusal | None:
        if self._holdoff.until <= now:
            return None
        if (seconds := self._holdoff.end_for(permit.request.account()) - now) > 0:
            return _REFUSALS.make(RATE_LIMIT, ceil(seconds))
        return None

    recheck = enter
