"""The gate of `use_deadline=True`."""

from guardrail._core.gate import Passage
from guardrail._core.refusal import Refusals
from guardrail._deadline.gate import DeadlineGate, Due
from guardrail.outbound._attempt import Attempt


class CallDeadlineGate(DeadlineGate):
    """Keeps a call from starting, or from waiting, beyond its request's deadline."""

    def __init__(self) -> None:
        super().__init__(Refusals("GET", None))

    def prepare(self, permit: Passage, now: float) -> None:
        if isinstance(attempt := permit.request, Attempt) and attempt.deadline:
            permit.tokens[self] = Due(now + attempt.deadline.time_left())
