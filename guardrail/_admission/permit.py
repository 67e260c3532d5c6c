"""One request, from start to end. An adapter makes a `Permit`, and uses its three verbs:

    admit    may the request run? It meets overload, the breaker, caps and rate limits, in turn
    record   its response has started, or it has failed: its latency and outcome are counted
    release  the app is done, or will never run: its slots go back, exactly once

No verb raises, blocks or does I/O. An error inside one is logged once, and serving goes on.
"""

from functools import partial
from math import ceil
from time import time

from guardrail._admission.loads import LONGEST_PATH
from guardrail._admission.refusal import RateValues, Refusal
from guardrail._admission.route import Route
from guardrail._admission.steps import CallFunctions, Pause, Request, RunBlocking, Step
from guardrail._policies.breaker.circuit import Ticket
from guardrail._policies.breaker.slow_calls import Tracked
from guardrail._policies.cap import LEVELS, CapLimiter
from guardrail._policies.overload.controller import Arrival
from guardrail._policies.overload.load import Load
from guardrail._policies.queue import Waiter
from guardrail._policies.rate_limit.check import RateCheck, RateDecision
from guardrail._state.counters import (
    ABANDONED,
    CONCURRENCY,
    FAILURE,
    OVERLOAD,
    QUEUE_FULL,
    QUEUE_TIMEOUT,
    REASONS,
    SUCCESS,
)
from guardrail.events import RequestRefused


class Permit:
    """One request's passage through its route's policies, and all that it holds meanwhile."""

    def __init__(self, route: Route, path: str = "") -> None:
        self.route = route
        self._load = route.load  # until its first chunk
        if route.load_by_path:
            self._load = route.load_by_path(path[:LONGEST_PATH])
        self._arrival: Arrival | None = None  # if overload control has sampled it
        self.outcome: int | None = None  # once it is recorded
        self.rate_values: RateValues | None = None  # for the response's headers
        self.is_released = False
        # The adapter sets these two, which decide whether an error is the route's failure.
        self.client_left = False
        self.response_is_complete = False
        # What it holds.
        self.ticket: Ticket | None = None  # from the breaker
        self.slots = 0  # of the route's caps, the first so many
        self._waiter: Waiter | None = None  # for the next of them
        self._tracked: Tracked | None = None
        self._rate_check: RateCheck | None = None  # until it is spent
        self._spent: tuple[RateCheck, float] | None = None  # and then, with the time
        self._redis_receipt: object = None
        # When things happened.
        self._arrived = 0.0
        self._waited: float | None = None  # before it arrived, if that was measured
        self._started: float | None = None  # moved on by the time spent waiting for an upload
        self._paused_at: float | None = None
        self._latency: float | None = None
        self._marked: int | None = None

    def admit(self, request: Request, done: Step | None = None) -> Refusal | Step | None:
        """Returns None if the request may run, a refusal, or a step for the adapter to take.

        After a step, the adapter calls again with that step as `done`.
        """
        state = self.route.state
        try:
            result = self._arrive(request) if done is None else self._after_step(request, done)
            if result is None:
                with self.route.lock:
                    result = self._acquire(request, state.clock())
            if isinstance(result, Refusal):
                result = self._refuse(result)
            if state.store.deferred:
                state.store.run_deferred()
            return result
        except Exception as error:
            state.reporter.once("admission failed, so a request ran unguarded", error)
            return None

    def record(self, outcome: int = SUCCESS, status: int | None = None) -> None:
        """Counts the outcome, or the status with which the response has started.

        Only the first call counts, except that a failure before the response is complete replaces
        a success.
        """
        route, store = self.route, self.route.state.store
        try:
            if self._marked is not None:
                outcome = self._marked
            elif outcome == FAILURE or status in route.failure_statuses:
                outcome = ABANDONED if self.client_left else FAILURE
            with store.lock if route.circuit else store.thread_lock:
                now = route.state.clock()
                if self.outcome is None:
                    self._end_call(now, outcome)
                elif outcome == FAILURE:
                    self._break_off(now)
            if status and self.slots and route.settings.release == "response":
                with store.lock:
                    self._free_slots(now)
            if store.deferred:
                store.run_deferred()
        except Exception as error:
            route.state.reporter.once("an outcome could not be recorded", error)

    def first_chunk(self, request: Request, is_empty: bool = False) -> None:
        """Tells overload control that the client's wait is over, which a stream's start does not.

        An empty body came with the response's start, however long the stream then stayed open.
        """
        state, arrival = self.route.state, self._arrival
        if not self._load or self._started is None:
            return
        try:
            has_waited = arrival and arrival.may_have_left()
            self.client_left |= bool(has_waited and request.has_left())
            with state.store.thread_lock:
                now = state.clock()
                self._leave_app(now, self._latency if is_empty else now - self._started)
            if state.store.deferred:
                state.store.run_deferred()
        except Exception as error:
            state.reporter.once("overload could not be judged; other limits still hold", error)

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
            with store.lock if self.slots else store.thread_lock:
                if self.slots:
                    self._free_slots(route.state.clock())
                if self._load and self._started is not None:
                    self._leave_app(route.state.clock(), None)
                route.counters.outcomes[ABANDONED if self.outcome is None else self.outcome] += 1
            if store.deferred:
                store.run_deferred()
        except Exception as error:
            route.state.reporter.once("a request's slots could not be given back", error)

    def mark(self, outcome: int) -> None:
        """Fixes the outcome, whatever the status turns out to be."""
        self._marked = outcome
        if outcome == FAILURE and self.outcome is not None:
            self.record(FAILURE)

    def pause(self) -> None:
        """Stops the latency's clock while the app waits for the client's upload."""
        with self.route.lock:
            if self._started is not None and self.outcome is None and self._paused_at is None:
                self._paused_at = self.route.state.clock()
                self._stop_watching()
                if self._load:
                    self.route.overload.holding.count(self._load, -1)

    def resume(self) -> None:
        with self.route.lock:
            self._end_pause(self.route.state.clock())

    # Admission. `_acquire` and what it calls run under the route's lock.

    def _arrive(self, request: Request) -> Refusal | Step | None:
        """The checks that come before anything is taken."""
        route = self.route
        self._arrived = route.state.clock()
        if route.state.store.deferred:  # the collector may have queued another's release
            route.state.store.run_deferred()
        if route.preflight and request.header("origin"):
            is_preflight = request.header("access-control-request-method")
            self.route = route = route.preflight if is_preflight else route
            self._load = self._load if route.load else None
        is_due = self._arrived >= route.overload.next_sample
        if self._load and is_due and self._is_shed(request, self._load):
            return route.refusal(OVERLOAD)
        if route.caps and route.settings.max_queueing_time and self._waited is None:
            wait = request.wait() if any(cap.looks_full() for cap in route.caps) else None
            self._waited = route.overload.offset.queued(wait) if wait else None
        if route.rate_limiter:
            if route.rate_limiter.functions:
                return CallFunctions(route.rate_limiter.functions)
            self._rate_check = route.rate_limiter.check_for(request)
        return None

    def _is_shed(self, request: Request, load: Load) -> bool:
        route, state, settings = self.route, self.route.state, self.route.settings
        try:
            wait, client = request.wait(), state.clients.identify(request, is_for_a_limit=False)
            level, timeout = LEVELS[settings.priority], settings.client_timeout
            arrival = Arrival(load, level, client, route.is_write, request.blocks_a_thread, timeout)
            with state.store.thread_lock:
                # Read here: among busy threads, the wait for the lock would put times out of order.
                is_shed = route.overload.refuses_on_arrival(now := state.clock(), arrival, wait)
                is_overloaded = bool(route.overload.cause(now))
            self._arrival, self._waited = arrival, arrival.in_front
            if is_overloaded != (state.overloaded_since is not None):
                state.note_overload()
            return is_shed
        except Exception as error:
            state.reporter.once("overload could not be judged; other limits still hold", error)
            return False

    def _acquire(self, request: Request, now: float) -> Refusal | Step | None:
        """Passes the breaker, takes the slots and spends the rates, keeping what it has already."""
        route = self.route
        if route.forced_open:
            return route.open_refusal(now, route.forced_open)
        if route.circuit:
            self.ticket = route.circuit.admit(now, self.ticket)
            if self.ticket is None:
                return route.open_refusal(now)
        for cap in route.caps[self.slots :]:
            is_taken = cap.acquire(now, LEVELS[route.settings.priority])
            if not is_taken and (result := self._queue_or_refuse(request, now, cap)):
                return result
            self.slots += 1
        if self._rate_check and (result := self._spend(request, now, self._rate_check)):
            return result
        if self._arrival and (result := self._hold(now, self._arrival)):
            return result
        self._start(now)
        return None

    def _hold(self, now: float, arrival: Arrival) -> Pause | None:
        """Keeps the request back while the adaptive limit has no room for it."""
        route, was_held = self.route, arrival.waiter is not None
        seconds = route.overload.hold(now, arrival)
        if arrival.waiter and not was_held:
            route.counters.queued += 1
            route.state.held_routes.add(route.name)
        return Pause(seconds, arrival.waiter, outlasts_client=True) if seconds else None

    def _queue_or_refuse(
        self, request: Request, now: float, cap: CapLimiter
    ) -> Refusal | Step | None:
        """A rate limit's refusal comes before the cap's, and only a request within it may queue."""
        route, check = self.route, self._rate_check
        if not route.settings.max_queueing_time:
            # The request will not run anyway, so it spends nothing, and Redis is not asked.
            over = check and not route.state.uses_redis() and check.refusal(now, request.may_wait)
            return route.rate_refusal(over) if over else route.refusal(CONCURRENCY)
        if check and (result := self._spend(request, now, check)):
            return result
        self._waited = self._waited or 0.0
        waited = self._waited + now - self._arrived
        if (left := route.settings.max_queueing_time - waited) <= 0:
            return route.refusal(QUEUE_TIMEOUT)
        level, blocks = LEVELS[route.settings.priority], request.blocks_a_thread
        if route.settings.mode == "shadow":  # it would wait; it runs, and counts as in the queue
            has_room = cap.take(reserved=-cap.queue_room(blocks))
            return None if has_room else route.refusal(QUEUE_FULL)
        self._waiter = cap.enqueue(now, level, blocks) if request.may_wait() else None
        if self._waiter is None:
            return route.refusal(QUEUE_FULL)
        route.counters.queued += 1
        route.state.caps_with_waiters.add(cap)
        return Pause(left, self._waiter)

    def _spend(self, request: Request, now: float, check: RateCheck) -> Refusal | Step | None:
        """Spends from the rate limits. It holds no slot while it is held up."""
        redis = self.route.state.redis
        result: Refusal | Step | None
        if redis and redis.is_usable():
            result = RunBlocking(partial(redis.spend, check, request.may_wait()))
        else:
            decision = check.spend(now, request.may_wait)
            self._spent = (check, now) if decision.allowed else None
            result = self._apply_rate_decision(decision)
        if result:
            self._free_slots(now)
        return result

    def _apply_rate_decision(self, decision: RateDecision) -> Refusal | Pause | None:
        self._rate_check = None
        if not decision.allowed:
            return self.route.rate_refusal(decision)
        if self.route.settings.mode == "shadow":
            return None
        limit, resets_at = decision.limit.algorithm.capacity, ceil(time() + decision.resets_in)
        self.rate_values = limit, decision.remaining, resets_at
        return Pause(decision.delay) if decision.delay else None

    def _after_step(self, request: Request, done: Step) -> Refusal | Step | None:
        """Goes on from the result of a step."""
        route, check = self.route, self._rate_check
        if isinstance(done, CallFunctions):
            assert route.rate_limiter
            self._rate_check = route.rate_limiter.check_for(request, done.results)
            return None
        if (arrival := self._arrival) and arrival.waiter and isinstance(done, Pause):
            has_left = self.client_left or request.has_left()
            arrival.must_run = done.must_end
            with route.lock:
                now = route.state.clock()
                if forced := route.opened_since():
                    return route.open_refusal(now, forced)
                is_shed = route.overload.refuses_held(now, arrival, has_left)
            return route.refusal(OVERLOAD) if is_shed else None
        with route.lock:
            now = route.state.clock()
            if isinstance(done, RunBlocking):
                assert check
                decision, self._redis_receipt = done.result or (None, None)
                if decision is None or decision.allowed:
                    # Counted here as well, so that an outage does not start every budget afresh.
                    local = check.spend(now, request.may_wait)
                    self._spent, decision = (
                        (check, now) if local.allowed else None,
                        decision or local,
                    )
                return self._apply_rate_decision(decision)
            if done.waiter is None:  # it was paced, which is no part of its wait for a slot
                self._arrived, self._waited = now, 0.0
                return None
            granted = self._leave_queue(now)
            if forced := route.opened_since():
                return route.open_refusal(now, forced)
            if granted:
                return None
            return route.refusal(QUEUE_TIMEOUT if granted is None else QUEUE_FULL)

    def _start(self, now: float) -> None:
        route = self.route
        self._started = now
        route.counters.started += 1
        if self._waited is not None:
            route.counters.add_queueing_time(self._waited + now - self._arrived)
        if self._load:
            route.overload.holding.count(self._load, +1)
        if self._arrival:
            route.counters.queued -= self._arrival.waiter is not None
            route.overload.note_start(now, self._arrival)
        if route.circuit and route.circuit.config.slow_call_duration and self.ticket:
            self._tracked = route.circuit.track(now, self.ticket, now)

    def _refuse(self, refusal: Refusal) -> Refusal | None:
        """Counts the refusal. In shadow mode the request then runs, holding nothing."""
        route, state = self.route, self.route.state
        is_shadow = route.settings.mode == "shadow"
        with route.lock:
            self._give_back(now := state.clock())
            state.count_refusal(route.name, refusal.reason, is_shadow)
            if is_shadow:
                self._start(now)
        self.is_released = not is_shadow
        if state.reporter.listeners:
            reason = REASONS[refusal.reason]
            state.reporter.emit(RequestRefused(route.name, reason, refusal.retry_after, is_shadow))
        return None if is_shadow else refusal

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
            if self._tracked:
                self._stop_watching()
            if route.circuit.report(now, self.ticket, outcome, latency):
                route.counters.slow_calls += 1

    def _leave_app(self, now: float, latency: float | None) -> None:
        overload, load, self._load = self.route.overload, self._load, None
        if load and self._arrival:
            overload.note_end(now, self._arrival, latency, self.client_left)
        elif load:
            overload.holding.note_end(now, load, latency)

    def _break_off(self, now: float) -> None:
        if self.outcome == SUCCESS and not self.response_is_complete:
            self.outcome = FAILURE
            if self.route.circuit and self.ticket:
                self.route.circuit.report_broken_off(now, self.ticket)

    def _end_pause(self, now: float) -> None:
        route = self.route
        if self._started is not None and self._paused_at is not None:
            self._started, self._paused_at = self._started + now - self._paused_at, None
            if self._load:
                route.overload.holding.count(self._load, +1)
            if route.circuit and self.ticket:
                self._tracked = route.circuit.track(now, self.ticket, self._started)

    def _stop_watching(self) -> None:
        if self._tracked and self.route.circuit and self.ticket:
            self.route.circuit.untrack(self.ticket, self._tracked)
            self._tracked = None

    # Giving back.

    def _withdraw(self) -> None:
        """Ends a request that never ran, because its client left or its task was cancelled."""
        route = self.route
        with route.lock:
            now = route.state.clock()
            route.counters.started += 1
            if self._waiter:
                route.counters.add_queueing_time((self._waited or 0.0) + now - self._arrived)
            self._give_back(now)

    def _give_back(self, now: float) -> None:
        """Returns all that a request which will not run has gathered on its way in."""
        route, state = self.route, self.route.state
        if self._waiter:
            self._leave_queue(now)
        if self._arrival and self._arrival.waiter:
            route.counters.queued -= 1
            route.overload.stop_holding(now, self._arrival)
        self._free_slots(now)
        if route.circuit and self.ticket:
            route.circuit.withdraw(self.ticket)
        if self._spent:
            self._spent[0].refund(self._spent[1])
        if state.redis and self._redis_receipt:
            state.store.deferred.append(partial(state.redis.refund, self._redis_receipt))
        self.ticket = self._spent = self._redis_receipt = self.rate_values = None

    def _leave_queue(self, now: float) -> bool | None:
        """Returns True if it was given the slot, False if it was displaced, or else None."""
        waiter, self._waiter = self._waiter, None
        assert waiter
        self.route.counters.queued -= 1
        if waiter.granted is None:
            self.route.caps[self.slots].leave(now, waiter)
        self.slots += bool(waiter.granted)
        return waiter.granted

    def _free_slots(self, now: float) -> None:
        while self.slots:
            self.slots -= 1
            self.route.caps[self.slots].release(now)
