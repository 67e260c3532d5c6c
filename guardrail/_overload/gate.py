"""Overload control as gates: one sheds before all others, and two hold after them.

The first leaves an `Arrival` among the tokens of a request that it samples. Only such a request can
be held, and every request is sampled while any may be.
"""

from collections.abc import Callable
from math import inf

from guardrail._core.context import GuardContext
from guardrail._core.counters import OVERLOAD
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.latency import QUICK
from guardrail._core.queue import Waiter
from guardrail._core.refusal import Refusal, Refusals
from guardrail._core.route import Route
from guardrail._core.waits import Pause
from guardrail._overload.controller import Arrival, Overload
from guardrail._overload.estimate import RouteLoad, Ticket
from guardrail._overload.threads import TAKES_A_THREAD_WITHIN


class _OverloadGate(Gate):
    policy = "overload"

    def __init__(self, context: GuardContext, overload: Overload, refusals: Refusals) -> None:
        self._store, self._overload, self._refusals = context.store, overload, refusals

    def _shed(self, permit: Passage) -> Refusal:
        permit.is_shed = True
        return self._refusals.make(OVERLOAD)

    def _wait_on(
        self, permit: Passage, now: float, waiter: Waiter, longest: float = inf
    ) -> Refusal | Pause | None:
        """Judges a request that has a place in a queue. Returns None once it may go on."""
        arrival, overload = permit.tokens[Arrival], self._overload
        left_after = arrival.queued + arrival.held if permit.client_left else None
        if overload.refuses(now, arrival, left_after):
            return self._shed(permit)
        must_end = (permit.pause and permit.pause.must_end) or overload.has_probed_enough(arrival)
        if waiter.granted or must_end:
            return None
        seconds = min(longest, overload.next_judgement(now, arrival))
        pause = Pause(self._store, seconds, waiter, is_queued=True, outlasts_client=True)
        pause.is_brief = overload.is_strict(now, arrival)
        return pause


class ShedGate(_OverloadGate):
    """Samples a request's wait when a sample is due, and refuses one that has waited too long."""

    describe: Callable[[Passage], Arrival]
    report: Callable[[], None]  # tells of any overload that has started or ended

    def prepare(self, permit: Passage, now: float) -> Refusal | None:
        if now < self._overload.next_sample:
            return None
        wait, arrival = permit.request.queue_wait(), self.describe(permit)
        with self._store.thread_lock:
            # Read here: among busy threads, the wait for the lock would put times out of order.
            is_shed = self._overload.refuses_on_arrival(permit.clock(), arrival, wait)
        permit.tokens[Arrival], permit.client_left = arrival, arrival.has_left
        permit.waited = permit.queued = arrival.queued
        self.report()
        return self._shed(permit) if is_shed and not permit.is_spared else None


class ThreadGate(_OverloadGate):
    """Keeps a request back while anyio has no thread for it. Its token is True, or a `Waiter`."""

    def prepare(self, permit: Passage, now: float) -> None:
        self._overload.threads.threads.find()

    def enter(self, permit: Passage, now: float) -> Verdict:
        tokens, pool = permit.tokens, self._overload.threads
        if pool.running + 1 >= pool.threads.size():
            self._overload.next_sample = now
        if (waiter := tokens.get(self)) is None:
            if not pool.queue and pool.take(now):
                tokens[self] = True
                return None
            if Arrival not in tokens:
                return None
            waiter = tokens[self] = pool.queue.add(tokens[Arrival].queue_rank, now)
        pool.update(now)
        permit.queued = tokens[Arrival].queued = (permit.waited or 0.0) + now - waiter.since
        longest = TAKES_A_THREAD_WITHIN if waiter is pool.queue.first() else inf
        if (verdict := self._wait_on(permit, now, waiter, longest)) is None and not waiter.granted:
            self.undo(permit, now)
        return verdict

    def undo(self, permit: Passage, now: float) -> None:
        pool, token = self._overload.threads, permit.tokens.pop(self, None)
        if token is True or (token and token.granted):
            pool.running -= 1
        elif token:
            pool.queue.remove(token)
        pool.update(now)

    def first_chunk(self, permit: Passage, latency: float | None) -> None:
        with self._store.thread_lock:
            self.undo(permit, permit.clock())


class HoldGate(_OverloadGate):
    """Counts a request into the app, and keeps it back while the adaptive limit has no room.

    Its token is a `Waiter`, and then until the first chunk a `Ticket`.
    """

    load_at: Callable[[str], RouteLoad]  # by path
    keeps_order: bool
    on_hold: Callable[[], None] | None  # None in shadow mode, where the queue stays in the app
    shortcuts: set[Route]  # a route whose shortcut opens joins them
    route: Route | None = None  # its own, if that has a shortcut

    def enter(self, permit: Passage, now: float) -> Verdict:
        tokens, limiter = permit.tokens, self._overload.limiter
        arrival, waiter = tokens.get(Arrival), tokens.get(self)
        if permit.is_isolated:
            self.undo(permit, now)
            return None
        load = arrival.load if arrival else self.load_at(permit.request.path)
        if waiter is None:
            load.note_arrival(now)
            load.keeps_order = self.keeps_order
            if (
                arrival
                and self.on_hold
                and (waiter := limiter.enqueue(now, load, arrival.queue_rank))
            ):
                tokens[self] = waiter
                self.on_hold()
        if arrival and waiter:
            permit.held = arrival.held = now - waiter.since
            limiter.update(now)
            if verdict := self._wait_on(permit, now, waiter):
                return verdict
        tokens[self] = limiter.note_start(now, load)
        if waiter:
            limiter.leave(now, waiter)
        if arrival:
            self._overload.note_start(now, arrival)
        return None

    def undo(self, permit: Passage, now: float) -> None:
        if isinstance(token := permit.tokens.pop(self, None), Waiter):
            self._overload.limiter.leave(now, token)
        elif token:
            self._overload.limiter.note_end(now, token, None)

    def paused(self, permit: Passage, now: float) -> None:
        if ticket := permit.tokens.get(self):
            self._overload.limiter.note_end(now, ticket, None)

    def resumed(self, permit: Passage, now: float) -> None:
        if ticket := permit.tokens.get(self):
            permit.tokens[self] = self._overload.limiter.note_start(now, ticket.load)

    def first_chunk(self, permit: Passage, latency: float | None) -> None:
        arrival, overload = permit.tokens.get(Arrival), self._overload
        with self._store.thread_lock:
            now = permit.clock()
            ticket: Ticket | None = permit.tokens.pop(self, None)
            if ticket and arrival:
                overload.note_end(now, arrival, latency, permit.client_left)
            if ticket:
                overload.limiter.note_end(now, ticket, latency)
            # A route that responds at once, with nothing else in flight, has no queue inside the
            # app. Once its baseline is known, it needs no such gate until the next sample is due.
            route, is_quick = self.route, latency is not None and latency <= QUICK
            is_known = ticket is not None and not ticket.load.is_new()
            if route and is_quick and is_known and route.counters.in_flight() <= 1:
                route.shortcut_until = overload.next_sample
                self.shortcuts.add(route)
