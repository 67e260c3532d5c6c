"""The gates that refuse with `deadline`. They come first, and end a wait at any later gate."""

from collections.abc import Callable
from dataclasses import dataclass

from guardrail._core.counters import ABANDONED, DEADLINE, FAILURE
from guardrail._core.gate import Gate, Passage
from guardrail._core.refusal import Cause, Refusal, Refusals
from guardrail._core.request import CLIENT_TIMEOUT, Request
from guardrail._core.waits import Pause
from guardrail._deadline.deadline import Deadline, read_header

ReadWait = Callable[[Request], float]


@dataclass(slots=True)
class Due:
    """A gate's token: when the time is up, on the permit's clock."""

    at: float
    shortened: Pause | None = None  # a pause whose gate would take its end for the whole


class DeadlineGate(Gate):
    """Refuses what has no time left to start. A subclass's `prepare` leaves a `Due`, or none."""

    policy = "deadline"

    def __init__(self, refusals: Refusals) -> None:
        self._refusals = refusals

    def enter(self, permit: Passage, now: float) -> Refusal | None:
        if (due := permit.tokens.get(self)) is None:
            return None
        # The clock cannot decide this: a timer that fired early would let a paced request pass.
        pause, due.shortened = due.shortened, None
        is_out_of_turn = pause and not (pause.waiter and pause.waiter.granted is not None)
        return self._refusals.make(DEADLINE) if is_out_of_turn or now >= due.at else None

    recheck = enter

    def waits(self, permit: Passage, now: float) -> None:
        due, pause = permit.tokens.get(self), permit.pause
        if due and pause and pause.seconds > (left := max(0.0, due.at - now)):
            # Nothing can bring a paced request's turn forward, so it need not wait at all.
            pause.seconds = left if pause.waiter or pause.outlasts_client else 0.0
            due.shortened = None if pause.outlasts_client else pause


class HeaderGate(DeadlineGate):
    """Reads a request's deadline. It leaves that among the tokens too, under its class."""

    def __init__(
        self,
        refusals: Refusals,
        header: str,
        rule: str,
        client_timeout: float | None,
        read_wait: ReadWait,
    ) -> None:
        """`rule` is the one that names the header."""
        super().__init__(refusals)
        self._header, self._rule = header.lower(), rule
        self._client_timeout, self._read_wait = client_timeout, read_wait

    def prepare(self, permit: Passage, now: float) -> Refusal | None:
        if (asked := read_header(permit.request.header(self._header))) is None:
            return None
        seconds = min(asked, self._client_timeout or asked)
        permit.is_impatient = asked < (self._client_timeout or CLIENT_TIMEOUT)
        permit.waited = self._read_wait(permit.request)
        due = permit.arrived - permit.waited + seconds
        permit.tokens[Deadline] = Deadline(permit.clock, due, seconds != self._client_timeout)
        permit.tokens[self] = Due(due)
        return self.enter(permit, now)

    def cause(self, permit: Passage) -> Cause:
        return Cause(self._rule)

    def decided(self, permit: Passage, now: float) -> None:
        """Excuses a failure before the breaker hears of it. A slow call still counts as slow."""
        deadline = permit.tokens.get(Deadline)
        if deadline and deadline.is_to_blame(permit.status):
            permit.is_cut_short = True
            if permit.outcome == FAILURE:
                permit.outcome = permit.marked = ABANDONED

    broke_off = decided


class QueueWaitGate(Gate):
    """Reads the wait in the server's queue for `client_timeout`, if no other gate does."""

    def __init__(self, read_wait: ReadWait) -> None:
        self._read_wait = read_wait

    def prepare(self, permit: Passage, now: float) -> None:
        permit.waited = self._read_wait(permit.request)
