"""One route's warm-up: after the server's start, and after its breaker has closed."""

from collections.abc import Callable, Sequence
from math import inf
from zlib import crc32

from guardrail._core.context import GuardContext
from guardrail._core.refusal import Refusals
from guardrail._shared.store import Store
from guardrail._warm_up.gate import Limit, WarmUpGate
from guardrail._warm_up.ramp import FirstRequest, Ramp, share_at


class WarmUp:
    """The first ramp is common to the routes of the rule that sets `warm_up`.

    The second is the route's own, so that its breaker takes nothing from the others.
    """

    def __init__(
        self, context: GuardContext, route: str, rule: str, seconds: float, mode: str
    ) -> None:
        """`rule` is that rule's key."""
        self._context, self._route, self._mode, self.seconds = context, route, mode, seconds
        self.number = crc32(rule.encode(errors="backslashreplace"))
        self._first = first = context.store.record(FirstRequest, str(self.number))
        self.ramps = [Ramp(f"{mode} start {self.number}", seconds, first.time)]
        has_served = context.counters(route).started
        with context.store.lock:
            if has_served and not first.has_come:  # a reload has added it to a warm server
                first.at, first.has_come = -inf, True

    def follow_breaker(self, recovered_at: Callable[[], float | None]) -> None:
        name = f"{self._mode} breaker {self._route}"
        self.ramps.insert(0, Ramp(name, self.seconds, lambda now: recovered_at()))

    def warm_at(self, now: float, recovered_at: float | None) -> float:
        began = self._first.time(now)
        return (began if recovered_at is None else max(began, recovered_at)) + self.seconds

    def gate(self, limits: Sequence[Limit], refusals: Refusals) -> WarmUpGate:
        gate = WarmUpGate(self._context, self._first, self.ramps, limits, refusals)
        gate.seconds, gate.number = self.seconds, self.number
        return gate


def read_share(
    store: Store, now: float, number: int, seconds: float, recovered_at: float | None
) -> float:
    """Returns the part of its limits that a route may use now, for a snapshot."""
    began = store.record(FirstRequest, str(number)).time(now)
    return min(share_at(now, began, seconds), share_at(now, recovered_at, seconds))
