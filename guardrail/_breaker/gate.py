"""The gates that refuse with `circuit_open`: a route's breaker, and an override that opens it."""

from collections.abc import Callable
from functools import partial
from math import ceil, inf
from random import random
from typing import Protocol

from guardrail._breaker.circuit import CLOSED, NOT_A_PROBE, Circuit
from guardrail._breaker.window import FAILED, SLOW
from guardrail._core.counters import (
    CIRCUIT_OPEN,
    FAILURE,
    IGNORED,
    REFUSED_INSIDE,
    SUCCESS,
    Counters,
)
from guardrail._core.gate import Gate, Passage
from guardrail._core.refusal import Cause, Refusal, Refusals, soon

_PAUSED_SINCE = "breaker paused since"  # a token's key
_ROUNDING = 1e-9  # 0.7 + 0.1 < 0.8, yet a call that takes exactly the limit is not slow


def after_cool_down(seconds_left: float) -> int:
    """Returns an open breaker's Retry-After: the cool-down that is left, plus up to a quarter."""
    if not seconds_left:
        return soon()
    whole = ceil(seconds_left - 1e-9) or 1  # a float's error must not add a second
    return whole + int((whole // 4 + 1) * random())


class BreakerGate(Gate):
    """One route's breaker. Its token is a `Ticket`, and its tracker's token is a `Tracked`."""

    policy, is_shared = "breaker", True

    def __init__(self, circuit: Circuit, rule: str, refusals: Refusals, counters: Counters) -> None:
        """`rule` is the one that sets the breaker."""
        self.circuit, self._rule, self._refusals, self._counters = circuit, rule, refusals, counters
        self._record, self._tracker = circuit.record, circuit.slow_calls
        self._client_of = circuit.client_of
        self._slow_from = (circuit.config.slow_call_duration or inf) + _ROUNDING
        self.unused_hooks = () if circuit.slow_calls else ("waits",)

    def enter(self, permit: Passage, now: float) -> Refusal | None:
        record, tracker = self._record, self._tracker
        if record.state != CLOSED or (
            tracker is not None and (now > tracker.record.next_due or tracker.record.overdue_total)
        ):
            return self.recheck(permit, now)
        permit.tokens[self] = record.generation, NOT_A_PROBE
        if tracker is not None:
            permit.tokens[tracker] = tracker.add(
                now + self._slow_from, self._client_of(permit.request)
            )
        return None

    def waits(self, permit: Passage, now: float) -> None:
        self._untrack(permit)

    def recheck(self, permit: Passage, now: float) -> Refusal | None:
        tokens = permit.tokens
        tokens[self] = ticket = self.circuit.admit(now, tokens.get(self), permit.request)
        if ticket is None:
            retry_after = after_cool_down(self.circuit.cool_down_left(now))
            return self._refusals.make(CIRCUIT_OPEN, retry_after)
        self._track(permit, now, now)
        return None

    def cause(self, permit: Passage) -> Cause:
        return Cause(self._rule)

    def undo(self, permit: Passage, now: float) -> None:
        self._untrack(permit)
        if ticket := permit.tokens.pop(self, None):
            self.circuit.withdraw(ticket)

    answered = undo

    def paused(self, permit: Passage, now: float) -> None:
        if ticket := permit.tokens.get(self):
            permit.tokens[_PAUSED_SINCE] = since = now - permit.paused_for
            self.circuit.pause(since, ticket)
            self._untrack(permit)

    def resumed(self, permit: Passage, now: float) -> None:
        if ticket := permit.tokens.get(self):
            ticket = self.circuit.resume(now, ticket, permit.tokens[_PAUSED_SINCE])
            permit.tokens[self] = ticket
            if ticket and ticket[0] == self._record.generation and permit.started is not None:
                self._track(permit, now, permit.started)

    def decided(self, permit: Passage, now: float) -> None:
        tokens, tracker = permit.tokens, self._tracker
        is_slow = permit.latency is not None and permit.latency > self._slow_from
        verdict = self._verdict(permit, is_slow) if is_slow or permit.outcome != SUCCESS else 0
        if (ticket := tokens.get(self)) and ticket[0] == self._record.generation:
            if tracker is not None and (call := tokens.get(tracker)):
                tracker.remove(call)
            if verdict is None:
                self.circuit.withdraw(ticket)
            else:
                self.circuit.report(now, ticket, verdict, permit.request)
        elif ticket and verdict is not None and self.circuit.outlasts_rounds(ticket):
            self.circuit.report(now, ticket, verdict, permit.request)

    def broke_off(self, permit: Passage, now: float) -> None:
        if (ticket := permit.tokens.get(self)) and permit.outcome is not None:
            self.circuit.report_broken_off(now, ticket, permit.outcome, permit.request)

    def probe_round(self, permit: Passage) -> int | None:
        """Returns the breaker's generation, if the request is one of its probes."""
        ticket = permit.tokens.get(self)
        return ticket[0] if ticket and ticket[1] >= 0 else None

    def is_closed_for(self, permit: Passage) -> bool:
        return self._record.state == CLOSED or self.circuit.is_bystander(permit.request)

    def _verdict(self, permit: Passage, is_slow: bool) -> int | None:
        """Returns what went badly in a call, or None if it tells nothing about the route."""
        if permit.outcome in (IGNORED, REFUSED_INSIDE):
            return None
        if is_slow and self in permit.tokens:  # also if its client has left by now
            self._counters.slow_calls += 1
        return (FAILED if permit.outcome == FAILURE else 0) | (SLOW if is_slow else 0) or None

    def _track(self, permit: Passage, now: float, started: float) -> None:
        """Makes the call count as slow for as long as it runs too long."""
        if tracker := self._tracker:
            due, client = started + self._slow_from, self._client_of(permit.request)
            add = tracker.add if due >= now else partial(tracker.add_overdue, now)
            permit.tokens[tracker] = add(due, client)

    def _untrack(self, permit: Passage) -> None:
        call, ticket = permit.tokens.pop(self._tracker, None), permit.tokens.get(self)
        if call and self._tracker and ticket and ticket[0] == self._record.generation:
            self._tracker.remove(call)


class Opening(Protocol):
    """An override that opens a route."""

    @property
    def route(self) -> str: ...

    def seconds_left(self, now: float) -> float: ...


class OverrideGate(Gate):
    """Refuses while an override holds the route open, also one that came while a request waited."""

    def __init__(
        self,
        opening: Opening | None,
        opened_since: Callable[[], Opening | None],
        refusals: Refusals,
    ) -> None:
        self._opening, self._opened_since, self._refusals = opening, opened_since, refusals
        self.unused_hooks = () if opening else ("enter",)

    def enter(self, permit: Passage, now: float) -> Refusal | None:
        if opening := self._opening or self._opened_since():
            permit.tokens[self] = Cause(opening.route)
            return self._refusals.make(CIRCUIT_OPEN, after_cool_down(opening.seconds_left(now)))
        return None

    recheck = enter

    def cause(self, permit: Passage) -> Cause:
        cause: Cause = permit.tokens[self]
        return cause
