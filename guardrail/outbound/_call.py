"""One call to a dependency, over all its attempts. It decides; `_running` waits and calls."""

import time
from math import ceil
from random import random
from types import TracebackType
from typing import Any, NamedTuple

from guardrail._adapter.exchange import current, noted
from guardrail._breaker.gate import after_cool_down
from guardrail._core.context import GuardContext
from guardrail._core.counters import ABANDONED, DEADLINE, FAILURE, REASONS, SUCCESS
from guardrail._core.refusal import LimitRefused, Refusal, Refused, soon
from guardrail._core.route import Route
from guardrail._core.waits import Pause
from guardrail._deadline.deadline import Deadline
from guardrail._deadline.timed_out import CallerTimedOut, TimedOut, is_callers, timed_out_in
from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import Binding, checking
from guardrail.outbound._judge import Judge
from guardrail.outbound._retry_budget import backoff


class Result(NamedTuple):
    """How a call has ended, for the equal calls that waited for it."""

    value: Any
    error: Exception | None
    traceback: TracebackType | None
    failed: bool


class Call:
    """A function's call. HTTP has a subclass, which overrides the methods at the end."""

    failed = False  # a fallback may stand in
    _value: Any = None
    _error: Exception | None = None
    _has_result = False
    has_deadline = False  # its request has one, and it keeps to that
    deadline: Deadline | None = None  # that one, if it comes before the time-out
    _first_due: Deadline | None = None  # the same, but also in shadow mode
    _is_cut_short = False

    def __init__(self, binding: Binding, timeout: float | None, judge: Judge | None = None) -> None:
        self._judge = judge or binding.judge
        self.binding, self.settings, self.timeout = binding, binding.settings, timeout
        self._is_health_check = bool(self.settings.health_check) and checking.get() is binding
        self._attempts = 0
        self.start_clock()

    def start_clock(self) -> None:
        """Gives it its time-out from now on, or less if its request's deadline comes first."""
        seconds = self.timeout
        exchange = current.get() if self.settings.use_deadline else None
        if exchange and (deadline := exchange.deadline()):
            left = deadline.time_left()
            self._first_due = deadline if seconds is None or left < seconds else None
            self.has_deadline = self.binding.bound().mode == "enforce"
            if self.has_deadline and self._first_due:
                self.deadline, seconds, deadline.was_read = deadline, left, True
        self._due = None if seconds is None else time.monotonic() + seconds

    def time_left(self) -> float | None:
        return None if self._due is None else max(0.0, self._due - time.monotonic())

    def attempt(self, blocks_a_thread: bool) -> Attempt:
        self._bound = bound = self.binding.bound()
        route = bound.unguarded if self._is_health_check else bound.route
        attempt = self.new_attempt(route, blocks_a_thread)
        attempt.deadline = self._first_due
        return attempt

    def shorten(self, pause: Pause) -> Pause:
        """Fits a pause into the time that is left. Raises `Refused` if that would break a rate."""
        left = None if self.deadline else self.time_left()  # a gate keeps to a deadline
        if left is not None and pause.seconds >= left:
            if pause.waiter is None:
                raise noted(Refused("rate_limit", ceil(pause.seconds), self.settings.name))
            pause.seconds = left
        return pause

    def admitted(self, attempt: Attempt, step: Refusal | Pause | None) -> bool:
        """Raises `Refused` for a refusal. Returns whether a health check must come first."""
        if isinstance(step, Refusal):
            if step.reason == DEADLINE:
                self.miss_deadline()
            raise noted(Refused(REASONS[step.reason], step.retry_after, self.settings.name))
        self._attempts += 1
        if attempt.made_for:
            attempt.made_for.note_work(self.settings.name)
        if self._attempts == 1 and (retries := self._bound.retries) and retries.record.debt:
            with self._bound.route.context.store.lock:
                retries.earn()
        if not self.settings.health_check or (probe_round := self._probe_round(attempt)) is None:
            return False
        return self.binding.healthy_in != probe_round

    def health_checked(self, attempt: Attempt, result: object, is_late: bool) -> None:
        """Raises `Refused` unless the check passed. `result` is what it returned or raised."""
        route, breaker = attempt.permit.route, self._bound.breaker
        if self.deadline and (is_late or self.deadline.is_over()):  # it has had no fair chance
            self.miss_deadline()
            raise noted(Refused("deadline", soon(), self.settings.name))
        if not is_late and (result is None or (result and not isinstance(result, Exception))):
            self.binding.healthy_in = self._probe_round(attempt)
            return
        if isinstance(result, Exception):
            route.context.reporter.once(f"the health check of {route.name!r} raised", result)
        if breaker:
            with route.context.store.lock:
                breaker.circuit.fail_round(route.context.clock(), attempt.permit.tokens[breaker])
        attempt.permit.record(FAILURE)
        seconds = breaker.circuit.cool_down_left(route.context.clock()) if breaker else 0.0
        raise noted(Refused("circuit_open", after_cool_down(seconds), self.settings.name))

    # Each of the next four takes an attempt's end, and returns the seconds until another, or None.

    def returned(self, attempt: Attempt, value: Any) -> float | None:
        failed = self.is_bad(attempt, value)
        attempt.record(FAILURE if failed else SUCCESS)
        self._note(value, None, failed)
        asked_for = self.asks_to_wait(value)
        if failed or asked_for is not None:
            return self._retry(attempt, asked_for or 0.0, None)
        return None

    def raised(self, attempt: Attempt, error: Exception) -> float | None:
        if self.deadline and self.deadline.is_over() and self.is_a_timeout(error):
            return self.timed_out(attempt)
        failed = attempt.raised(error)
        rejected = attempt.permit.outcome == SUCCESS and self._judge.excuses_as_rejected(error)
        self._note(None, error, failed or rejected or isinstance(error, Refused))
        return self._retry(attempt, 0.0, error) if failed else None

    def timed_out(self, attempt: Attempt) -> float | None:
        self.record_lateness(attempt)
        self._note(None, self.timeout_error(), True)
        return None

    def refused(self, refused: Refused) -> float | None:
        """Records a refusal, unless it is a retry's: the failure before that says more."""
        if not self._has_result:
            self._note(None, refused, True)
        return None

    def record_lateness(self, attempt: Attempt) -> None:
        """Counts an attempt whose time is up: a failure, unless a deadline has left it less."""
        attempt.permit.record(ABANDONED if self.deadline else FAILURE)

    def miss_deadline(self) -> None:
        """Records that it ends because of its request's deadline."""
        self._is_cut_short = True
        if (exchange := current.get()) and (deadline := exchange.deadline()):
            deadline.was_read = deadline.was_missed = True

    def forget_result(self) -> None:
        self._value, self._has_result = None, False

    def result(self) -> Any:
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None  # its traceback points back here, which would wait for the collector

    def to_share(self, error: Exception | None) -> Result | None:
        """Returns its result, unless that holds only for its own caller."""
        # A breaker may be open for one client only, and another may have more time.
        reason = error.reason if isinstance(error, Refused) else None
        if self._is_cut_short or reason in ("circuit_open", "deadline"):
            return None
        deadline = exchange.deadline() if (exchange := current.get()) else None
        if (
            isinstance(error, LimitRefused)
            or is_callers(error)
            or (deadline and deadline.is_to_blame())
        ):
            return None
        return Result(self._value, error, error.__traceback__ if error else None, self.failed)

    def follow(self, result: Result | None) -> Any:
        """Returns or raises an equal call's result. None means that it has not come in time."""
        value, error, traceback, failed = result or (None, self.timeout_error(), None, True)
        if isinstance(error, Refused):
            noted(error)
        elif exchange := current.get():
            exchange.note_work(self.settings.name)
            exchange.is_special |= timed_out_in(error) is not None
        self._note(value, None if error is None else error.with_traceback(traceback), failed)
        del result, error, traceback  # see `result`
        return self.result()

    def timeout_error(self) -> Exception:
        if exchange := current.get():
            exchange.is_special = True  # so that it looks behind a 500
        if self.deadline:
            self.miss_deadline()
        when = "before the request's deadline" if self.deadline else f"within {self.timeout:g} s"
        kind = CallerTimedOut if self.deadline and self.deadline.is_callers else TimedOut
        return self.new_timeout(kind(f"{self.settings.name} did not answer {when}"))

    def _probe_round(self, attempt: Attempt) -> tuple[GuardContext, int] | None:
        breaker = self._bound.breaker
        number = breaker.probe_round(attempt.permit) if breaker else None
        return None if number is None else (attempt.permit.route.context, number)

    def _note(self, value: Any, error: Exception | None, failed: bool) -> None:
        self._value, self._error, self.failed, self._has_result = value, error, failed, True

    def _retry(self, attempt: Attempt, asked_for: float, error: Exception | None) -> float | None:
        retry, route, retries = self.settings.retry, self._bound.route, self._bound.retries
        if attempt.is_cut_short:
            self.miss_deadline()
            return None
        if not (retry and retries and self.may_repeat(error)):
            return None
        delay, left = backoff(retry, self._attempts, asked_for, random()), self.time_left()
        if delay is None or (left is not None and delay >= left):
            return None
        if (breaker := self._bound.breaker) and not breaker.is_closed_for(attempt.permit):
            return None
        with route.context.store.lock:
            return delay if retries.spend() else None

    def new_attempt(self, route: Route, blocks_a_thread: bool) -> Attempt:
        return Attempt(route, self._judge, blocks_a_thread)

    def new_timeout(self, message: str) -> Exception:
        return TimeoutError(message)

    def is_a_timeout(self, error: Exception) -> bool:
        """Returns whether it is a time-out of the client library, which a deadline shortens."""
        return False

    def is_bad(self, attempt: Attempt, value: Any) -> bool:
        try:
            return bool((test := self.settings.record_result) and test(value))
        except Exception as error:
            message = (
                f"record_result of {attempt.permit.route.name!r} raised; the call counts as good"
            )
            attempt.permit.route.context.reporter.once(message, error)
            return False

    def asks_to_wait(self, value: Any) -> float | None:
        return None

    def may_repeat(self, error: Exception | None) -> bool:
        return True

    def hand_over(self, attempt: Attempt, value: Any) -> None:
        """Gives the value to the caller. One that is still being received keeps the attempt."""

    def close(self, value: Any) -> None:
        """Disposes of a value that has come after its caller left."""

    def make_way(self, value: Any) -> None:
        """Disposes of a value that a retry is to replace."""

    async def make_way_async(self, value: Any) -> None:
        """Like `make_way`, on an event loop."""
