"""Overload control as two gates: one sheds before all others, and one holds after them.

The first leaves an `Arrival` among the tokens of a request that it samples. The token of the second
is the `RouteLatency` in which the request is counted while it waits for its first chunk.
"""

from collections.abc import Callable

from guardrail._core.context import GuardContext
from guardrail._core.counters import OVERLOAD
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.refusal import Refusal, Refusals
from guardrail._core.route import Route
from guardrail._core.waits import Pause
from guardrail._overload.controller import Arrival, Overload
from guardrail._overload.latency import RouteLatency
from guardrail._overload.limiter import QUICK


class HoldGate(Gate):
    """Counts a request into the app, and keeps it back while the adaptive limit has no room."""

    policy = "overload"

    def __init__(
        self,
        context: GuardContext,
        overload: Overload,
        refusals: Refusals,
        latency_at: Callable[[str], RouteLatency],
        on_hold: Callable[[], None],
        shortcuts: set[Route],
    ) -> None:
        """`latency_at` gives a path's latencies. A route whose shortcut opens joins `shortcuts`."""
        self.route: Route | None = None  # its own, if that has a shortcut
        self._shortcuts = shortcuts
        self._store, self._overload, self._limiter = context.store, overload, overload.limiter
        self._refusals, self._latency_at, self._on_hold = refusals, latency_at, on_hold

    def enter(self, permit: Passage, now: float) -> Verdict:
        tokens = permit.tokens
        if (arrival := tokens.get(Arrival)) and (verdict := self._hold(permit, now, arrival)):
            return verdict
        tokens[self] = load = arrival.load if arrival else self._latency_at(permit.request.path)
        self._limiter.count(load, +1)
        if arrival:
            self._overload.note_start(now, arrival)
        return None

    def undo(self, permit: Passage, now: float) -> None:
        if arrival := permit.tokens.get(Arrival):
            self._overload.stop_holding(now, arrival)
        self._count_out(permit, now, None)

    def paused(self, permit: Passage, now: float) -> None:
        if load := permit.tokens.get(self):
            self._limiter.count(load, -1)

    def resumed(self, permit: Passage, now: float) -> None:
        if load := permit.tokens.get(self):
            self._limiter.count(load, +1)

    def first_chunk(self, permit: Passage, latency: float | None) -> None:
        arrival = permit.tokens.get(Arrival)
        if arrival and latency is not None and arrival.may_have_left():
            permit.client_left |= permit.request.has_left()
        with self._store.thread_lock:
            self._count_out(permit, permit.clock(), latency)
            # A route that responds at once, with nothing else in flight, has no queue inside the
            # app. So its requests need neither gate until the next sample is due.
            route, is_quick = self.route, latency is not None and latency <= QUICK
            if route and is_quick and route.counters.in_flight() <= 1:
                route.shortcut_until = self._overload.next_sample
                self._shortcuts.add(route)

    def _hold(self, permit: Passage, now: float, arrival: Arrival) -> Refusal | Pause | None:
        if arrival.waiter and permit.pause:
            arrival.must_run = permit.pause.must_end
            if self._overload.refuses_held(now, arrival, permit.client_left):
                return self._refusals.make(OVERLOAD)
        if not (seconds := self._overload.hold(now, arrival)):
            return None
        self._on_hold()
        return Pause(self._store, seconds, arrival.waiter, is_queued=True, outlasts_client=True)

    def _count_out(self, permit: Passage, now: float, latency: float | None) -> None:
        if (load := permit.tokens.pop(self, None)) is None:
            return
        if arrival := permit.tokens.get(Arrival):
            self._overload.note_end(now, arrival, latency, permit.client_left)
        else:
            self._limiter.note_end(now, load, latency)


class ShedGate(Gate):
    """Samples a request's wait when a sample is due, and refuses one that has waited too long."""

    policy = "overload"

    def __init__(
        self,
        context: GuardContext,
        overload: Overload,
        refusals: Refusals,
        describe: Callable[[Passage], Arrival],
        report: Callable[[], None],
    ) -> None:
        """`report` tells of any overload that has started or ended."""
        self._lock, self._overload, self._refusals = context.store.thread_lock, overload, refusals
        self._describe, self._report = describe, report

    def prepare(self, permit: Passage, now: float) -> Refusal | None:
        if now < self._overload.next_sample:
            return None
        wait, arrival = permit.request.queue_wait(), self._describe(permit)
        with self._lock:
            # Read here: among busy threads, the wait for the lock would put times out of order.
            is_shed = self._overload.refuses_on_arrival(permit.clock(), arrival, wait)
        permit.tokens[Arrival], permit.waited = arrival, arrival.in_front
        self._report()
        return self._refusals.make(OVERLOAD) if is_shed else None
