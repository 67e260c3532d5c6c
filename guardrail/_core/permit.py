"""One request, from start to end. An adapter makes a `Permit`, and uses its three verbs:

    admit    may the request run? It meets overload, the breaker, caps and rate limits, in turn
    record   its response has started, or it has failed: its latency and outcome are counted
    release  the app is done, or will never run: its slots go back, exactly once

No verb raises, blocks or does I/O. An error inside one is logged once, and serving goes on.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from guardrail._admission.cap_wait import CapWait
from guardrail._admission.causes import Cause, cause_of, report_refusal
from guardrail._breaker.circuit import Ticket
from guardrail._breaker.slow_calls import Tracked
from guardrail._cap.cluster import ClusterSlot, Slot
from guardrail._cap.keyed import KeyedSlot
from guardrail._cap.limiter import LEVELS
from guardrail._core.counters import (
    ABANDONED,
    CONCURRENCY,
    FAILURE,
    OUTCOMES,
    OVERLOAD,
    QUEUE_FULL,
    QUEUE_TIMEOUT,
    REFUSED_INSIDE,
    SUCCESS,
)
from guardrail._core.refusal import SERVER_ERROR, LimitRefused, RateValues, Refusal
from guardrail._core.route import Route
from guardrail._core.waits import (
    AskRedis,
    CallFunctions,
    Job,
    Pause,
    Request,
    RunBlocking,
    Step,
)
from guardrail._overload.controller import Arrival
from guardrail._overload.grouping import LONGEST_PATH
from guardrail._overload.latency import RouteLatency
from guardrail._rate_limit.check import RateCheck, RateDecision
from guardrail._rate_limit.spending import Spending, tightest
from guardrail._redis.script import Operation
from guardrail._shared.table import TableFull

_MOST_SPENDINGS = 100  # that can be given back; a handler may spend in a loop
_OVERLOAD_FAILED = "overload could not be judged; other limits still hold"


class Permit:
    """One request's passage through its route's policies, and all that it holds meanwhile."""

    def __init__(self, route: Route, path: str = "") -> None:
        self.route, self.clock = route, route.state.clock
        self._request: Request | None = None  # from its arrival to its release
        self._load = route.load  # until its first chunk
        if route.load_by_path:
            self._load = route.load_by_path(path[:LONGEST_PATH])
        self._arrival: Arrival | None = None  # if overload control has sampled it
        self.outcome: int | None = None  # once it is recorded
        self.rate_values: RateValues | None = None  # for the response's headers
        self.has_responded = self.is_released = False
        self.is_passed_on = False  # its response is a refusal from further in
        self.is_refused_inside = False  # by a named limit
        self.saw_a_refusal = False  # its handler has, and may answer that itself
        # The adapter sets these two, which decide whether an error is the route's failure.
        self.client_left = False
        self.response_is_complete = False
        # What it holds.
        self.ticket: Ticket | None = None  # from the breaker
        self._caps: Sequence[Slot] = route.caps  # its client's own come first
        self.slots = 0  # of those, the first so many
        self._wait: CapWait | None = None  # its latest, for the next of them
        self._tracked: Tracked | None = None
        self._spending: Spending | None = None  # until it is decided
        self._spent: tuple[Spending, ...] = ()  # by its rules, and then by its handler
        self.counts_by_status = route.counts_by_status  # some of that may be given back
        self.named_slots: dict[object, Callable[[], None]] = {}  # the functions that free them
        # When things happened.
        self._arrived = 0.0
        self._waited: float | None = None  # before it arrived, if measured; once started, in all
        self._started: float | None = None  # moved on by the time spent waiting for an upload
        self._paused_at: float | None = None
        self._paused_for = 0.0  # before that
        self._latency: float | None = None
        self._marked: int | None = None

    def admit(self, request: Request, done: Step | None = None) -> Refusal | Step | None:
        """Returns None if the request may run, a refusal, or a step for the adapter to take.

        After a step, the adapter calls again with that step as `done`.
        """
        state, self._request, result = self.route.state, request, None
        try:
            if done is None or isinstance(done, CallFunctions):
                result = self._arrive(request, done)
            else:
                result = None if isinstance(done, Job) else self._after_pause(request, done)
            if result is None:
                with self.route.lock:
                    result = self._acquire(request, self.clock())
            if isinstance(result, Refusal):
                self._refuse(result)
            elif state.reporter.observer and result is None and self.route.is_counted:
                state.reporter.observer.admitted(self.route.name, self._waited or 0.0)
            if state.store.deferred:
                state.store.run_deferred()
            return result
        except Exception as error:
            state.reporter.once("admission failed, so a request may have run unguarded", error)
            return result if isinstance(result, Refusal) else None

    def record(self, outcome: int = SUCCESS, status: int | None = None) -> None:
        """Counts the outcome, or the status with which the response has started.

        Only the first call counts, except that a success stands only if the response is completed.
        """
        route, store = self.route, self.route.state.store
        try:
            if self._marked is not None:
                outcome = self._marked
            elif outcome == FAILURE or status in route.failure_statuses:
                outcome = ABANDONED if self.client_left else FAILURE
            self.has_responded |= bool(status)
            with store.lock if route.circuit else store.thread_lock:
                now = self.clock()
                if self.outcome is not None:
                    self._break_off(now, outcome)
                elif not status or outcome != SUCCESS or route.settings.timed_until == "response":
                    self._end_call(now, outcome)
            if status and self.slots and route.settings.release == "response":
                self.lose_slots()
            if (observer := route.state.reporter.observer) and status and route.is_counted:
                observer.annotate(route.name, self._waited or 0.0)
            if store.deferred:
                store.run_deferred()
        except Exception as error:
            route.state.reporter.once("an outcome could not be recorded", error)

    def first_chunk(self, request: Request, is_empty: bool = False) -> None:
        """Takes in that the client's wait is over, which a stream's start does not show.

        An empty body came with the response's start, however long the stream then stayed open.
        """
        state, arrival = self.route.state, self._arrival
        if self.outcome is None and self.has_responded:
            Permit.record(self)
        if not self._load or self._started is None:
            return
        try:
            has_waited = arrival and arrival.may_have_left()
            self.client_left |= bool(has_waited and request.has_left())
            with state.store.thread_lock:
                now = self.clock()
                self._leave_app(now, self._latency if is_empty else now - self._started)
            if state.store.deferred:
                state.store.run_deferred()
        except Exception as error:
            state.reporter.once(_OVERLOAD_FAILED, error)

    def release(self) -> None:
        """Gives back all that it holds, and counts the request. Calling again does nothing."""
        if self.is_released:
            return
        self.is_released = True
        route, store = self.route, self.route.state.store
        try:
            if self._started is None:
                self._withdraw()
            elif self.outcome is None:
                self.record(ABANDONED)
            if self.counts_by_status and self.outcome == FAILURE and not self.has_responded:
                self.refund(status=SERVER_ERROR)
            with store.lock if self.slots else store.thread_lock:
                if self.slots:
                    self._free_slots(self.clock())
                if self._load and self._started is not None:
                    self._leave_app(self.clock(), None)
                outcome = ABANDONED if self.outcome is None else self.outcome
                route.counters.outcomes[REFUSED_INSIDE if self.is_refused_inside else outcome] += 1
            while self.named_slots:
                self.named_slots.popitem()[1]()
            if (observer := route.state.reporter.observer) and route.is_counted:
                ending = None if self.is_refused_inside else OUTCOMES[outcome]
                observer.ended(route.name, ending, self._latency)
            if store.deferred:
                store.run_deferred()
        except Exception as error:
            route.state.reporter.once("a request's slots could not be given back", error)
        self._request = None  # it refers back to this, and both would wait for the collector

    def mark(self, outcome: int) -> None:
        """Fixes the outcome, whatever the status turns out to be."""
        self._marked = outcome
        if self.outcome is not None:
            Permit.record(self)

    def add_spending(self, spending: Spending, counts_by_status: bool) -> None:
        """Takes in what its handler has spent from a named limit."""
        if not self.has_responded:
            self._spent = *self._spent[-_MOST_SPENDINGS:], spending
            self.counts_by_status |= counts_by_status
            self.rate_values = tightest(self.rate_values, spending.values)

    def never_refund(self, check: RateCheck) -> None:
        """Forgets what it has spent from those budgets so far."""
        self._spent = tuple(each for each in self._spent if not each.is_from(check))

    def refund(self, is_awaited: bool = False, status: int | None = None) -> AskRedis | None:
        """Gives back all that it has spent, or what that status does not count.

        If that `is_awaited`, Redis's part is left as a step.
        """
        state = self.route.state
        try:
            with state.store.lock:
                refunds = self._refund_here(status)
            if state.redis and refunds:
                if is_awaited and state.redis.is_usable():
                    return AskRedis(state.redis.connection, *refunds)
                state.redis.later(*refunds)
        except Exception as error:
            state.reporter.once("a rate limit could not be refunded", error)
        return None

    def report_named_refusal(self, refused: LimitRefused, is_shadow: bool = False) -> None:
        cause = Cause(limit=refused.limit, key=refused.key)
        report_refusal(
            self.route, self._request, refused.code, refused.retry_after, is_shadow, cause
        )

    def client_address(self) -> str | None:
        request = self._request
        return self.route.state.clients.address_as_text(request) if request else None

    def lose_slots(self) -> None:
        """Gives its slots back before its end. Any thread may call it."""
        with self.route.lock:
            self._free_slots(self.clock())
        self.route.state.store.run_deferred()

    def pause(self) -> None:
        """Stops the latency's clock while the app waits for the client's upload."""
        route = self.route
        with route.lock:
            if self._started is not None and self.outcome is None and self._paused_at is None:
                self._paused_at = now = self.clock()
                if route.circuit and self.ticket:
                    route.circuit.pause(now - self._paused_for, self.ticket, self._tracked)
                    self._tracked = None
                if self._load:
                    route.overload.holding.count(self._load, -1)

    def resume(self) -> None:
        with self.route.lock:
            self._end_pause(self.clock())

    # Admission. `_acquire` and what it calls run under the route's lock.

    def _arrive(self, request: Request, called: CallFunctions | None) -> Refusal | Step | None:
        """The checks that come before anything is taken, and whose budgets it counts against."""
        route, state = self.route, self.route.state
        if called is None:
            self._arrived = state.last_arrival = self.clock()
            if state.store.deferred:  # the collector may have queued another's release
                state.store.run_deferred()
            if route.preflight and request.header("origin"):
                is_preflight = request.header("access-control-request-method")
                self.route = route = route.preflight if is_preflight else route
                self._load, self._caps = self._load if route.load else None, route.caps
            is_due = self._arrived >= route.overload.next_sample
            if self._load and is_due and self._is_shed(request, self._load):
                return route.refusal(OVERLOAD)
            if route.cuts_stalls and self._arrived >= state.stalls.next_review:
                state.stalls.review(self._arrived)
            if route.caps and route.settings.max_queueing_time and self._waited is None:
                wait = request.wait() if any(cap.looks_full() for cap in route.caps) else None
                self._waited = route.overload.offset.queued(wait) if wait else None
            if route.functions:
                return CallFunctions(route.functions)
        results, limiter = called.by_id() if called else {}, route.rate_limiter
        if route.has_own_slots:
            self._caps = route.slots_for(request, results)
        if limiter and (check := limiter.same_for_all or limiter.check_for(request, results)):
            self._spending = Spending(check, state)
        return None

    def _is_shed(self, request: Request, load: RouteLatency) -> bool:
        route, state, settings = self.route, self.route.state, self.route.settings
        try:
            wait, client = request.wait(), state.clients.identify(request, is_for_a_limit=False)
            level, timeout = LEVELS[settings.priority], settings.client_timeout
            arrival = Arrival(load, level, client, route.is_write, request.blocks_a_thread, timeout)
            with state.store.thread_lock:
                # Read here: among busy threads, the wait for the lock would put times out of order.
                is_shed = route.overload.refuses_on_arrival(now := self.clock(), arrival, wait)
                is_news = bool(state.overload_cause(now)) != (state.overloaded_since is not None)
            self._arrival, self._waited = arrival, arrival.in_front
            if is_news:
                state.note_overload()
            return is_shed
        except Exception as error:
            state.reporter.once(_OVERLOAD_FAILED, error)
            return False

    def _acquire(self, request: Request, now: float) -> Refusal | Step | None:
        """Passes the breaker, takes the slots and spends the rates, keeping what it has already."""
        route, spending = self.route, self._spending
        if route.forced_open:
            return route.open_refusal(now, route.forced_open)
        if route.holdoff and now < route.holdoff.until:
            return route.held_off_refusal(route.holdoff.until - now)
        if route.circuit:
            self.ticket = route.circuit.admit(now, self.ticket, self._client)
            if self.ticket is None:
                return route.open_refusal(now)
        for slot in self._caps[self.slots :]:
            try:
                is_taken = slot.acquire(now, LEVELS[route.settings.priority])
            except TableFull as full:
                return RunBlocking(full.grow)
            if not is_taken:
                return self._wait_or_refuse(request, now, slot)
            self.slots += 1
        if spending and (result := self._spend(request, now, spending)):
            return result
        if self._arrival and (result := self._hold(now, self._arrival)):
            return result
        self._start(request, now)
        return None

    def _hold(self, now: float, arrival: Arrival) -> Pause | None:
        """Keeps the request back while the adaptive limit has no room for it."""
        route, was_held = self.route, arrival.waiter is not None
        seconds = route.overload.hold(now, arrival)
        if arrival.waiter and not was_held:
            route.counters.queued += 1
            route.state.held_routes.add(route.name)
        return Pause(seconds, arrival.waiter, outlasts_client=True) if seconds else None

    def _wait_or_refuse(self, request: Request, now: float, slot: Slot) -> Refusal | Step | None:
        """A rate limit's refusal comes before the cap's, and only a request within it may wait."""
        route, spending = self.route, self._spending
        has_a_queue = route.settings.max_queueing_time or isinstance(slot, ClusterSlot)
        if isinstance(slot, KeyedSlot) or not has_a_queue:
            if over := spending and spending.refusal(now, request.may_wait):
                return route.rate_refusal(over)
            if isinstance(slot, KeyedSlot):
                return route.keyed_refusal(slot.cap.config)
            return route.refusal(CONCURRENCY)
        if spending and (result := self._spend(request, now, spending)):
            return result
        if isinstance(slot, ClusterSlot) and slot.is_lost():
            slot.release(now)
            self._free_slots(now)
            return self._acquire(request, now)
        self._wait, self._waited = CapWait(route, slot), self._waited or 0.0
        return self._wait.begin(request, now, self._waited + now - self._arrived, self._client())

    def _spend(self, request: Request, now: float, spending: Spending) -> Refusal | Step | None:
        """Spends from the rate limits. It holds no slot while it is held up."""
        decision = spending.decide(now, request.may_wait)
        result: Refusal | Step | None
        if not isinstance(decision, RateDecision):
            result = decision
        elif decision.allowed:
            self._spending, self._spent, self.rate_values = None, (spending,), spending.values
            result = Pause(decision.delay) if decision.delay else None
        else:
            result = self.route.rate_refusal(decision)
        if result:
            self._free_slots(now)
        return result

    def _after_pause(self, request: Request, done: Pause) -> Refusal | None:
        route = self.route
        arrival = self._arrival if self._arrival and self._arrival.waiter else None
        has_left = bool(arrival) and (self.client_left or request.has_left())
        with route.lock:
            now = self.clock()
            if done.waiter is None:  # it was paced, which is no part of its wait for a slot
                self._arrived, self._waited = now, 0.0
                return None
            if forced := route.opened_since():
                return route.open_refusal(now, forced)
            if arrival:
                arrival.must_run = done.must_end
                is_shed = route.overload.refuses_held(now, arrival, has_left)
                return route.refusal(OVERLOAD) if is_shed else None
            if self._wait and self._wait.waiter:  # or else it waited in Redis, and its slot knows
                if not (granted := self._wait.end(now)):
                    return route.refusal(QUEUE_TIMEOUT if granted is None else QUEUE_FULL)
                self.slots += 1
            return None

    def _start(self, request: Request, now: float) -> None:
        route = self.route
        self._started = now
        route.counters.started += 1
        if self._waited is not None:
            self._waited += now - self._arrived
            route.counters.add_queueing_time(self._waited)
        if self._load:
            route.overload.holding.count(self._load, +1)
        if self._arrival:
            route.counters.queued -= self._arrival.waiter is not None
            route.overload.note_start(now, self._arrival)
        if route.cuts_stalls and request.transfer:
            route.state.stalls.holders[self] = request.transfer
        if route.circuit and route.circuit.slow_calls and self.ticket:
            self._tracked = route.circuit.track(now, self.ticket, now, self._client())

    def _refuse(self, refusal: Refusal) -> None:
        route, request, cause = self.route, self._request, Cause()
        if route.state.reporter.listeners:
            cause = cause_of(route, refusal.reason, self._spending, self._caps[self.slots :])
        with route.lock:
            self._give_back(now := self.clock())
        self.is_released, self._request = True, None
        waited = (self._waited or 0.0) + now - self._arrived
        report_refusal(
            route, request, refusal.reason, refusal.retry_after, route.is_shadow, cause, waited
        )

    def _client(self) -> int:
        """A number for its client, by which the breaker tells one's failures from everybody's."""
        request = self._request
        return self.route.state.client_number(request) if request and request.has_client else 0

    # Outcomes, under the lock.

    def _end_call(self, now: float, outcome: int) -> None:
        if self._paused_at is not None:
            self._end_pause(now)
        if self._started is None:
            return
        route, latency = self.route, now - self._started
        self.outcome, self._latency = outcome, latency
        route.counters.add_latency(latency)
        if route.circuit and self.ticket:
            route.counters.slow_calls += route.circuit.report(
                now, self.ticket, outcome, latency, self._tracked, self._client
            )

    def _leave_app(self, now: float, latency: float | None) -> None:
        overload, load, self._load = self.route.overload, self._load, None
        if load and self._arrival:
            overload.note_end(now, self._arrival, latency, self.client_left)
        elif load:
            overload.holding.note_end(now, load, latency)

    def _break_off(self, now: float, outcome: int) -> None:
        is_worse = outcome not in (SUCCESS, ABANDONED)
        if is_worse and self.outcome == SUCCESS and not self.response_is_complete:
            self.outcome = outcome
            if self.route.circuit and self.ticket:
                self.route.circuit.report_broken_off(now, self.ticket, outcome, self._client)

    def _end_pause(self, now: float) -> None:
        route, paused_at = self.route, self._paused_at
        if self._started is None or paused_at is None:
            return
        if route.circuit and self.ticket:
            self.ticket = route.circuit.resume(now, self.ticket, paused_at - self._paused_for)
        self._started, self._paused_at = self._started + now - paused_at, None
        self._paused_for += now - paused_at
        if self._load:
            route.overload.holding.count(self._load, +1)
        if route.circuit and route.circuit.slow_calls and self.ticket:
            self._tracked = route.circuit.track(now, self.ticket, self._started, self._client())

    # Giving back.

    def _withdraw(self) -> None:
        """Ends a request that never ran, because its client left or its task was cancelled."""
        route = self.route
        with route.lock:
            now = self.clock()
            route.counters.started += 1
            route.counters.unanswered += 1
            if self._wait:
                route.counters.add_queueing_time((self._waited or 0.0) + now - self._arrived)
            self._give_back(now)

    def _give_back(self, now: float) -> None:
        """Returns all that a request which will not run has gathered on its way in."""
        route, state = self.route, self.route.state
        if self._wait and self._wait.end(now):
            self.slots += 1
        if self._arrival and self._arrival.waiter:
            route.counters.queued -= 1
            route.overload.stop_holding(now, self._arrival)
        self._free_slots(now)
        if route.circuit and self.ticket:
            route.circuit.withdraw(self.ticket)
        if (refunds := self._refund_here(None)) and state.redis:
            state.redis.later(*refunds)
        self.ticket = None

    def _refund_here(self, status: int | None) -> list[Operation[None]]:
        """Returns the refunds for Redis, where one that is not yet decided may have spent too."""
        refunds = [each.refund(status) for each in (self._spending, *self._spent) if each]
        self.rate_values = reduce(tightest, (each.values for each in self._spent), None)
        return [each for each in refunds if each]

    def _free_slots(self, now: float) -> None:
        self.route.state.stalls.holders.pop(self, None)
        while self.slots:
            self.slots -= 1
            self._caps[self.slots].release(now)
