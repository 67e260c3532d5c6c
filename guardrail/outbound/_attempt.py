"""One try at a dependency: a permit, and what an exception says about the dependency's health."""

from typing import Any, Self

from guardrail._adapter.exchange import BaseExchange, current
from guardrail._core.counters import ABANDONED, FAILURE
from guardrail._core.permit import Permit
from guardrail._core.request import Request
from guardrail._core.route import Route
from guardrail._deadline.deadline import Deadline
from guardrail.outbound._judge import Judge


class Attempt(Request):
    """The `Request` of an outgoing call, and the holder of its permit.

    As a context manager it releases the permit, unless something that outlasts it has `kept` it.
    """

    made_for: BaseExchange | None
    deadline: Deadline | None = None  # its request's, if that comes before the call's time-out
    is_cut_short = False  # by a deadline, so its end says nothing of the dependency

    def __init__(self, route: Route, judge: Judge, blocks_a_thread: bool) -> None:
        self.permit, self._judge = Permit(route, self), judge
        self.blocks_a_thread, self.kept = blocks_a_thread, False
        self.made_for = current.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not self.kept:
            self.release()

    def raised(self, error: BaseException) -> bool:
        """Records an error, and returns whether it is a failure. Cancellation is none."""
        if not isinstance(error, Exception):
            return False
        outcome = self._judge.outcome_of(error, self.permit.route.context.reporter)
        self.record(outcome)
        return outcome == FAILURE

    def record(self, outcome: int) -> None:
        """Counts an outcome. A failure once the deadline is over counts like a cancellation."""
        if outcome == FAILURE and not self.is_cut_short:
            if self.deadline and self.deadline.was_read:
                self.is_cut_short = self.deadline.is_over()
            elif self.made_for and (deadline := self.made_for.deadline()):
                self.is_cut_short = deadline.is_to_blame()  # the code may use `time_left` itself
        self.permit.record(ABANDONED if self.is_cut_short and outcome == FAILURE else outcome)

    def release(self) -> None:
        """Releases the permit. The collector may be the caller, and so the store's lock be held."""
        if not self.permit.is_released:
            self.permit.route.context.store.call_when_unlocked(self.permit.release)
