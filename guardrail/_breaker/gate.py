"""The gates that refuse with `circuit_open`: a route's breaker, and an override that opens it."""

from collections.abc import Callable
from math import ceil
from random import random
from typing import Protocol

from guardrail._breaker.circuit import NOT_A_PROBE, Circuit
from guardrail._core.counters import CIRCUIT_OPEN, Counters
from guardrail._core.gate import Gate, Passage
from guardrail._core.refusal import Cause, Refusal, Refusals, soon

_PAUSED_SINCE = "breaker paused since"  # a token's key


def after_cool_down(seconds_left: float) -> int:
    """Returns a Retry-After for an open breaker: the cool-down that is left, plus up to a quarter."""
    if not seconds_left:
        return soon()
    whole = ceil(seconds_left - 1e-9) or 1  # a float's error must not add a second
    return whole + int((whole // 4 + 1) * random())


class BreakerGate(Gate):
    """One route's breaker. Its token is a `Ticket`. A tracked call lies under the circuit."""

    policy, is_shared = "breaker", True

    def __init__(self, circuit: Circuit, rule: str, refusals: Refusals, counters: Counters) -> None:
        """`rule` is the one that sets the breaker."""
        self.circuit, self._rule, self._refusals, self._counters = circuit, rule, refusals, counters
        self.unused_hooks = () if circuit.slow_calls else ("started",)

    def enter(self, permit: Passage, now: float) -> Refusal | None:
        tokens = permit.tokens
        tokens[self] = ticket = self.circuit.admit(now, tokens.get(self), permit.request)
        if ticket is None:
            retry_after = after_cool_down(self.circuit.cool_down_left(now))
            return self._refusals.make(CIRCUIT_OPEN, retry_after)
        return None

    recheck = enter

    def cause(self, permit: Passage) -> Cause:
        return Cause(self._rule)

    def undo(self, permit: Passage, now: float) -> None:
        if ticket := permit.tokens.pop(self, None):
            self.circuit.withdraw(ticket)

    def started(self, permit: Passage, now: float) -> None:
        circuit, tokens = self.circuit, permit.tokens
        if (ticket := tokens.get(self)) and permit.started is not None:
            tokens[circuit] = circuit.track(now, ticket, permit.started, permit.request)

    def paused(self, permit: Passage, now: float) -> None:
        if ticket := permit.tokens.get(self):
            permit.tokens[_PAUSED_SINCE] = since = now - permit.paused_for
            self.circuit.pause(since, ticket, permit.tokens.pop(self.circuit, None))

    def resumed(self, permit: Passage, now: float) -> None:
        if ticket := permit.tokens.get(self):
            permit.tokens[self] = self.circuit.resume(now, ticket, permit.tokens[_PAUSED_SINCE])
            self.started(permit, now)

    def decided(self, permit: Passage, now: float) -> None:
        circuit, tokens, outcome = self.circuit, permit.tokens, permit.outcome
        if (ticket := tokens.get(self)) and outcome is not None:
            latency, call = permit.latency or 0.0, tokens.get(circuit)
            if circuit.report(now, ticket, outcome, latency, call, permit.request):
                self._counters.slow_calls += 1

    def broke_off(self, permit: Passage, now: float) -> None:
        if (ticket := permit.tokens.get(self)) and permit.outcome is not None:
            self.circuit.report_broken_off(now, ticket, permit.outcome, permit.request)

    def probe_round(self, permit: Passage) -> int | None:
        """Returns the breaker's generation, if the request is one of its probes."""
        ticket = permit.tokens.get(self)
        return ticket[0] if ticket and ticket[1] != NOT_A_PROBE else None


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
