"""Asks a function for a request's priority, before any gate that goes by it."""

from guardrail._clients.functions import Function, call_functions, result_of
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.queue import LEVELS
from guardrail._reporter import Reporter

_FAILED = 'a priority function raised, or gave none of "low", "normal" and "high"; "normal" applies'


class PriorityGate(Gate):
    """Sets the permit's level, and lets every request pass."""

    def __init__(self, function: Function, reporter: Reporter) -> None:
        self._function, self._reporter = function, reporter

    def prepare(self, permit: Passage, now: float) -> Verdict:
        if wait := call_functions(permit, [self._function]):
            return wait
        try:
            if (name := result_of(permit, self._function)) is not None:
                permit.level = LEVELS[str(name)]
        except Exception as error:
            self._reporter.once(_FAILED, error)
        return None
