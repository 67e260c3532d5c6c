"""One call to a dependency, over all its attempts. It decides; `_running` waits and calls."""

import time
from math import ceil
from random import random
from typing import Any

from guardrail._breaker.circuit import CLOSED
from guardrail._core.counters import FAILURE, REASONS, SUCCESS
from guardrail._core.current import noted
from guardrail._core.refusal import Refusal, Refused, after_cool_down
from guardrail._core.waits import Pause
from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import Binding, checking
from guardrail.outbound._judge import Judge
from guardrail.outbound._retry_budget import backoff
from guardrail.outbound._settings import Exceptions


class Call:
    """A function's call. HTTP has a subclass, which overrides the methods at the end."""

    network_errors: Exceptions | None = None  # if given, no others are failures by default
    own_errors: Exceptions = ()  # the request never left, so they say nothing of the dependency

    def __init__(self, binding: Binding, timeout: float | None) -> None:
        self.binding, self.settings, self.timeout = binding, binding.settings, timeout
        self._deadline = time.monotonic() + timeout if timeout else None
        self._is_health_check = bool(self.settings.health_check) and checking.get() is binding
        self._judge = Judge(binding, self.network_errors, self.own_errors)
        self._attempts = 0
        self._value: Any = None
        self._error: Exception | None = None
        self._has_result = False
        self.failed = False  # a fallback may stand in

    def time_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def attempt(self, blocks_a_thread: bool) -> Attempt:
        self._bound = bound = self.binding.bound()
        route = bound.unguarded if self._is_health_check else bound.route
        return Attempt(route, self._judge.outcome_of, blocks_a_thread)

    def pause_for(self, step: Refusal | Pause | None) -> Pause | None:
        """The pause to make, or None once the attempt may run. Raises `Refused` if it may not."""
        if isinstance(step, Refusal):
            raise noted(Refused(REASONS[step.reason], step.retry_after, self.settings.name))
        if isinstance(step, Pause):
            left = self.time_left()
            if left is not None and step.waiter is None and step.seconds >= left:
                # Its turn would come after its time-out, and going sooner would break the rate.
                raise noted(Refused("rate_limit", ceil(step.seconds), self.settings.name))
            return step if left is None else Pause(min(step.seconds, left), step.waiter)
        self._attempts += 1
        if self._attempts == 1 and (retries := self._bound.retries) and retries.record.debt:
            with self._bound.route.state.store.lock:
                retries.earn()
        return None

    def needs_health_check(self, attempt: Attempt) -> bool:
        if not self.settings.health_check or (probe_round := attempt.probe_round()) is None:
            return False
        return self.binding.healthy_in != (attempt.permit.route.state, probe_round)

    def health_checked(self, attempt: Attempt, result: object) -> None:
        """`result` is what the check returned or raised. Raises `Refused` unless it passed."""
        route = attempt.permit.route
        assert route.circuit and attempt.permit.ticket
        if result is None or (result and not isinstance(result, Exception)):
            self.binding.healthy_in = route.state, attempt.permit.ticket[0]
            return
        if isinstance(result, Exception):
            route.state.reporter.once(f"the health check of {route.name!r} raised", result)
        attempt.permit.record(FAILURE)
        retry_after = after_cool_down(route.circuit.cool_down_left(route.state.clock()))
        raise noted(Refused("circuit_open", retry_after, self.settings.name))

    # Each of the next four takes an attempt's end, and returns the seconds until another, or None.

    def returned(self, attempt: Attempt, value: Any) -> float | None:
        failed = self.is_bad(attempt, value)
        attempt.permit.record(FAILURE if failed else SUCCESS)
        self._note(value, None, failed)
        asked_for = self.asks_to_wait(value)
        return self._retry(asked_for or 0.0, None) if failed or asked_for is not None else None

    def raised(self, attempt: Attempt, error: Exception) -> float | None:
        failed = attempt.raised(error)
        self._note(None, error, failed or isinstance(error, Refused))
        return self._retry(0.0, error) if failed else None

    def timed_out(self, attempt: Attempt) -> float | None:
        attempt.permit.record(FAILURE)
        self._note(None, self.timeout_error(), True)
        return None

    def refused(self, refused: Refused) -> float | None:
        """When a retry is refused, the failure before it says more."""
        if not self._has_result:
            self._note(None, refused, True)
        return None

    def forget_result(self) -> None:
        self._value, self._has_result = None, False

    def result(self) -> Any:
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None  # its traceback points back here, which would wait for the collector

    def timeout_error(self) -> Exception:
        return TimeoutError(f"{self.settings.name} did not answer within {self.timeout:g} s")

    def _note(self, value: Any, error: Exception | None, failed: bool) -> None:
        self._value, self._error, self.failed, self._has_result = value, error, failed, True

    def _retry(self, asked_for: float, error: Exception | None) -> float | None:
        retry, route, retries = self.settings.retry, self._bound.route, self._bound.retries
        if not (retry and retries and self.may_repeat(error)):
            return None
        delay, left = backoff(retry, self._attempts, asked_for, random()), self.time_left()
        if delay is None or (left is not None and delay >= left):
            return None
        if route.circuit and route.circuit.record.state != CLOSED:
            return None
        with route.state.store.lock:
            return delay if retries.spend() else None

    def is_bad(self, attempt: Attempt, value: Any) -> bool:
        try:
            return bool((test := self.settings.record_result) and test(value))
        except Exception as error:
            message = (
                f"record_result of {attempt.permit.route.name!r} raised; the call counts as good"
            )
            attempt.permit.route.state.reporter.once(message, error)
            return False

    def asks_to_wait(self, value: Any) -> float | None:
        return None

    def may_repeat(self, error: Exception | None) -> bool:
        return True

    def hand_over(self, attempt: Attempt, value: Any) -> None:
        """The value goes to the caller. One that is still being received keeps the attempt."""

    def close(self, value: Any) -> None:
        """The value has come after its caller left."""

    def make_way(self, value: Any) -> None:
        """A retry is to replace the value."""

    async def make_way_async(self, value: Any) -> None:
        """The same, on an event loop."""
