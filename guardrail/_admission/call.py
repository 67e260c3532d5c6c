"""A request from its start to its end: its latency, and how its result is judged and counted."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from guardrail._admission.counting import IS_ATOMIC, only_counts
from guardrail._admission.holdings import Holdings
from guardrail._admission.route import Route
from guardrail._policies.breaker.circuit import Circuit, Ticket
from guardrail._policies.breaker.slow_calls import Watch
from guardrail._policies.breaker.window import FAILED, SLOW
from guardrail._policies.overload.load import RouteLoad
from guardrail._state.counters import ABANDONED, BUCKETS, FAILURE, IGNORED, SUCCESS

_QUICKEST = BUCKETS[0]  # beside such answers even a search for the bucket shows
_NOT_RECORDED = "an outcome could not be recorded"


class Call(Holdings):
    __slots__ = (
        *("arrived", "waited", "started", "outcome", "marked"),
        *("client_left", "uploaded", "complete", "finished", "_watch", "_paused_at"),
    )

    arrived: float
    waited: float | None  # before the middleware, if that was measured
    started: float | None  # moved on by the time spent waiting for an upload
    outcome: int | None  # set once it has answered
    marked: int | None
    _watch: Watch | None
    _paused_at: float | None

    def begin(self, route: Route) -> None:
        """In place of `__init__`, which is much slower to call before Python 3.13."""
        self.route = route
        self.slots_held = 0
        self.waited = None
        self.rate_figures = None
        self.ticket = None
        self.waiter = None
        self.started = None
        self.outcome = None
        self.marked = None
        self._watch = None
        self._paused_at = None
        self.client_left = False
        self.uploaded = False
        self.complete = False
        self.finished = False

    def start(self, now: float) -> None:
        """The app is about to run. Call it under the entry lock, if its route needs a lock."""
        route = self.route
        self.started = now
        route.started[0] += 1
        if route.load is not None:
            route.load.in_flight += 1
        if self.waited is not None:
            self._count_wait(now)
        if route.slow_after is not None:
            self._watch_from(now, now)

    def answered(self, status: int) -> None:
        """The response has started, which ends the call as far as latency goes."""
        route = self.route
        try:
            then = self._count(FAILURE if status in route.failure_statuses else SUCCESS)
            if then is not None:
                then()
        except Exception as error:
            route.ledger.reporter.once(_NOT_RECORDED, error)
        if route.releases_on_answer:
            self._release()

    def mark(self, outcome: int) -> None:
        self.marked = outcome
        if outcome == FAILURE and self.outcome is not None:
            self.settle(FAILURE)

    def settle(self, outcome: int) -> None:
        """Reports the outcome. After that, only a response that breaks off can change it."""
        try:
            if then := self._count(outcome):
                then()
        except Exception as error:
            self.route.ledger.reporter.once(_NOT_RECORDED, error)

    def finish(self) -> None:
        """The app is done, or will never run. It is safe to call more than once."""
        if self.finished:
            return
        self.finished = True
        try:
            outcome = self._abandon() if self.outcome is None else self.outcome
            if self.slots_held or not IS_ATOMIC:
                self._release(outcome)
            else:
                self.route.outcomes[outcome] += 1
        except Exception as error:
            self.route.ledger.reporter.once("a request's slots could not be given back", error)

    def pause(self) -> None:
        """The app waits for the client's upload, which is not the route's slowness."""
        route = self.route
        with route.entry_lock if route.slow_after else route.thread_lock:
            now = route.clock()
            if self.started is not None and self.outcome is None and self._paused_at is None:
                self._paused_at = now
                self._unwatch()
                if route.load:
                    route.load.in_flight -= 1

    def resume(self) -> None:
        route = self.route
        with route.entry_lock if route.slow_after else route.thread_lock:
            if self._paused_at is not None:
                self._watch_from(route.clock(), self._end_pause())

    @only_counts
    def _count(self, outcome: int) -> Callable[[], None] | None:
        """Returns whatever else is to be done, which needs a lock."""
        if self.marked is not None:
            outcome = self.marked
        elif outcome == FAILURE and self.client_left:
            outcome = ABANDONED
        if self._paused_at is not None:
            return partial(self._settle_in_mid_upload, outcome)
        if self.outcome is not None or self.started is None:
            return partial(self._break_off, outcome)
        self.outcome = outcome
        route = self.route
        clock = route.clock
        now = clock()
        latency = now - self.started
        route.latencies[bisect_left(BUCKETS, latency) if latency > _QUICKEST else 0] += 1
        route.latency_sum[0] += latency
        load, circuit = route.load, route.circuit
        if load is not None and load.passes_over(now, latency):
            load = None
        if circuit is not None and outcome == SUCCESS and route.slow_after is None:
            circuit = None if circuit.count_success(now, self.ticket) else circuit
        if load is None and circuit is None:
            return None
        return partial(self._tell, load, circuit, latency, outcome)

    def _settle_in_mid_upload(self, outcome: int) -> None:
        self.resume()
        self.settle(outcome)

    def _tell(
        self, load: RouteLoad | None, circuit: Circuit | None, latency: float, outcome: int
    ) -> None:
        route = self.route
        if load:
            with route.thread_lock:
                if route.overload.answered(route.clock(), load, latency):
                    route.effects.append(route.ledger.on_overload)
        if circuit and self.ticket:
            self._tell_breaker(circuit, self.ticket, latency, outcome)
        route.ledger.store.run_effects()

    def _tell_breaker(self, circuit: Circuit, ticket: Ticket, latency: float, outcome: int) -> None:
        route = self.route
        with route.entry_lock:
            verdict = FAILED if outcome == FAILURE else 0
            self._unwatch()
            if route.slow_after and latency > route.slow_after and outcome != IGNORED:
                verdict |= SLOW
                route.tally.slow_calls += 1
            # A call that was slow by the time that its client left was still slow.
            if verdict or outcome == SUCCESS:
                circuit.report(route.clock(), ticket, verdict)
            else:
                circuit.withdraw(ticket)

    def _break_off(self, outcome: int) -> None:
        route = self.route
        with route.entry_lock:
            if self.outcome == SUCCESS and outcome == FAILURE and not self.complete:
                self.outcome = FAILURE
                if route.circuit and self.ticket:
                    route.circuit.report_broken_off(route.clock(), self.ticket)
        route.ledger.store.run_effects()

    def _abandon(self) -> int:
        """Returns the outcome, which a mark can make another."""
        route = self.route
        if self.started is not None:
            self.settle(ABANDONED)
            return ABANDONED if self.outcome is None else self.outcome
        was_queued = self.waiter is not None
        self.turn_back()
        with route.thread_lock:
            if was_queued:
                self._count_wait(route.clock())
            route.started[0] += 1
        self.outcome = ABANDONED
        return ABANDONED

    def _count_wait(self, now: float) -> None:
        tally, seconds = self.route.tally, (self.waited or 0.0) + now - self.arrived
        tally.queueing[bisect_left(BUCKETS, seconds)] += 1
        tally.queueing_sum += seconds

    def _end_pause(self) -> float:
        assert self.started is not None and self._paused_at is not None
        self.started += self.route.clock() - self._paused_at
        self._paused_at = None
        if load := self.route.load:
            load.in_flight += 1
        return self.started

    def _watch_from(self, now: float, started: float) -> None:
        route = self.route
        if route.slow_after and route.circuit and self.ticket:
            self._watch = route.circuit.watch(now, self.ticket, started + route.slow_after)

    def _unwatch(self) -> None:
        if self._watch and self.route.circuit and self.ticket:
            self.route.circuit.unwatch(self.ticket, self._watch)
            self._watch = None
