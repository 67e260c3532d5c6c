"""One request's way in: overload, then the breaker, then slots and rate limits.

`enter` returns None when the request may run, a `Refusal`, or something for the adapter to do
first (see `steps`), after which `_admit` goes on from where the request has got to. `Call`, the
base class, takes over once it runs. Whatever happens in between, the adapter ends with `finish`.
"""

from collections.abc import Callable
from functools import partial

from guardrail._admission.call import Call
from guardrail._admission.refusal import (
    CONCURRENCY,
    OVERLOAD,
    QUEUE_FULL,
    QUEUE_TIMEOUT,
    Headers,
    Refusal,
    Refused,
    passed_on,
)
from guardrail._admission.steps import Ask, Block, Pause, Step
from guardrail._policies.cap import Slots
from guardrail._policies.overload.backlog import Wait
from guardrail._policies.overload.load import RouteLoad
from guardrail._policies.rate_limit.check import Standing
from guardrail._state.counters import IGNORED, REASONS
from guardrail.events import RequestRefused


class Permit(Call):
    """Adapters subclass it, to say what the request looks like and how it would wait."""

    __slots__ = ()
    blocks_a_thread = False

    def header(self, name: str) -> str | None:
        return None

    def peer(self) -> str | None:
        return None

    def wait(self) -> Wait | None:
        return None

    def may_wait(self) -> bool:
        return True

    def enter(self) -> Step:
        route = self.route
        clock = route.clock
        try:
            self.arrived = now = clock()
            if route.effects:
                route.ledger.store.run_effects()
            if route.preflight is not None and self._is_preflight():
                self.route = route = route.preflight
            if now >= route.overload.next_look and route.load and self._is_shed(route.load):
                return self._refuse(route.refusal(OVERLOAD))
            if route.needs_no_lock:
                self.start(now)
                return None
            rates = route.rates
            if rates is not None:
                bill = rates.fixed_bill or rates.bills_by_peer.get(self.peer())
                if bill is None and rates.functions:
                    return Ask(rates.functions, self._answered_by_functions)
                self.bill = rates.bill(self) if bill is None else bill
        except Exception as error:
            return self._let_through(error)
        return self._admit()

    def cors_headers(self) -> Headers:
        cors = self.route.ledger.cors
        return cors.headers(self.header("origin")) if cors else ()

    def pass_on(self, refused: Refused) -> Refusal | None:
        """A dependency's refusal has escaped the handler. It is not this route's failure.

        Returns the answer to give, unless the response has begun.
        """
        can_answer = self.outcome is None
        self.mark(IGNORED)
        self.settle(IGNORED)
        return passed_on(refused, self.route.replies) if can_answer else None

    def _admit(self) -> Step:
        route = self.route
        clock = route.clock
        try:
            route.entry_lock.acquire()
            try:
                now = clock()  # under the lock, so that charges reach an account in order
                if route.circuit is not None:
                    self.ticket = route.circuit.admit(now, self.ticket)
                if route.may_be_open and self.ticket is None:
                    step: Step = route.while_open(now)
                else:
                    step = self._take_slots(now) if route.caps else None
                if step is None and route.rates is not None and (step := self._charge(now)):
                    self.put_back_slots()  # nobody has seen them taken
                if step is None:
                    self.start(now)
            finally:
                route.entry_lock.release()
            return self._go_on(step) if step is not None or route.effects else None
        except Exception as error:
            return self._let_through(error)

    def _resume(self, stage: Callable[[float], Step]) -> Step:
        """After a step: takes in how it went, and then tries again."""
        try:
            with self.route.entry_lock:
                step = stage(self.route.clock())
            return self._go_on(step) if step else self._admit()
        except Exception as error:
            return self._let_through(error)

    def _go_on(self, step: Step) -> Step:
        """What must wait until the lock is released."""
        if self.route.effects:
            self.route.ledger.store.run_effects()
        return self._refuse(step) if isinstance(step, Refusal) else step

    # Overload.

    def _is_shed(self, load: RouteLoad) -> bool:
        route, wait = self.route, self.wait()
        self.waited = wait.seconds if wait else 0.0
        with route.thread_lock:
            before = route.overload.cause
            # Read here: among busy threads, the wait for this lock would put times out of order.
            shed = route.overload.sheds(route.clock(), load, wait)
        if route.overload.cause != before:
            route.ledger.on_overload()
        return shed

    # Rate limits.

    def _answered_by_functions(self, answers: list[object]) -> Step:
        assert self.route.rates is not None
        try:
            self.bill = self.route.rates.bill(self, answers)
        except Exception as error:
            return self._let_through(error)
        return self._admit()

    def _charge(self, now: float) -> Step:
        if self.rate_figures is not None:
            return None
        if (remote := self.route.remote) is not None:
            self.remote_receipt = None
            if remote.is_usable():
                charge = partial(remote.charge, self.bill.charges, self.may_wait())
                return Block(charge, lambda told: self._resume(partial(self._told_remotely, told)))
        self.charged_at = now
        wait, refusal, self.rate_figures = self.bill.pay(now, self)
        return (refusal or self._pace(wait)) if wait else None

    def _told_remotely(self, told: tuple[Standing, object] | None, now: float) -> Step:
        self.charged_at = now
        standing, self.remote_receipt = told or (self.bill.pay(now, self), None)
        wait, refusal, self.rate_figures = standing
        # Counted here too, so that an outage does not start every budget afresh.
        if told and not refusal and self.bill.pay(now, self)[1]:
            self.charged_at = None
        return refusal or self._pace(wait)

    def _over_its_rate(self, now: float) -> Refusal | None:
        """For a request that will not run anyway: it spends nothing, and Redis is not asked."""
        if self.rate_figures or (self.route.remote and self.route.remote.is_usable()):
            return None
        standing = self.bill.refusal(now, self)
        return standing[1] if standing else None

    def _pace(self, wait: float) -> Pause | None:
        return Pause(wait, None, self._paced) if wait and not self.route.shadow else None

    def _paced(self) -> Step:
        self.arrived, self.waited = self.route.clock(), 0.0
        return self._admit()

    # Slots, and waiting for one.

    def _take_slots(self, now: float) -> Step:
        route = self.route
        for cap in route.caps[self.slots_held :] if self.slots_held else route.caps:
            if not cap.take(now, route.level) and (step := self._held_up(now, cap)):
                return step
            self.slots_held += 1
        return None

    def _held_up(self, now: float, cap: Slots) -> Step:
        """A rate limit's refusal comes first, and only a request that has paid may queue."""
        route = self.route
        if route.rates and (
            step := self._charge(now) if route.max_queueing_time else self._over_its_rate(now)
        ):
            self.put_back_slots()
            return step
        return self._queue(now, cap) if route.max_queueing_time else route.refusal(CONCURRENCY)

    def _queue(self, now: float, cap: Slots) -> Step:
        route = self.route
        if self.waited is None:
            wait = self.wait()
            self.waited = max(0.0, wait.seconds - (now - self.arrived)) if wait else 0.0
        if (left := route.max_queueing_time - self.waited - (now - self.arrived)) <= 0:
            return route.refusal(QUEUE_TIMEOUT)
        if route.shadow:  # it would wait; it runs instead, and fills the queue's place
            has_room = cap.take(now, route.level, claims=-cap.room_to_wait(self.blocks_a_thread))
            return None if has_room else route.refusal(QUEUE_FULL)
        waiter = cap.enqueue(now, route.level, self.blocks_a_thread) if self.may_wait() else None
        if waiter is None:
            return route.refusal(QUEUE_FULL)
        self.waiter = waiter
        route.tally.queued += 1
        return Pause(left, waiter, partial(self._resume, self._after_queueing))

    def _after_queueing(self, now: float) -> Step:
        granted = self.leave_queue(now)
        if forced := self.route.opened_since():
            return self.route.while_open(now, forced)
        if granted:
            return None
        return self.route.refusal(QUEUE_TIMEOUT if granted is None else QUEUE_FULL)

    # Refusing.

    def _is_preflight(self) -> bool:
        return bool(self.header("access-control-request-method") and self.header("origin"))

    def _refuse(self, refusal: Refusal) -> Refusal | None:
        route = self.route
        self.turn_back()
        with route.thread_lock:
            route.refusals[refusal.reason] += 1
            if route.shadow:
                self.start(route.clock())
            else:
                self.finished = True
        if (reporter := route.ledger.reporter).listeners:
            reason = REASONS[refusal.reason]
            reporter.emit(RequestRefused(route.name, reason, refusal.retry_after, route.shadow))
        return None if route.shadow else refusal

    def _let_through(self, error: Exception) -> Step:
        self.route.ledger.reporter.once("admission failed, so a request ran unguarded", error)
        return None
