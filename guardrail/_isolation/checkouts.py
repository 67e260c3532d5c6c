"""Takes checkouts through a pool of connections, and isolates the route whose waiting does harm.

The isolation is the usual one, so the route's gate then refuses its excess before it has a thread.
"""

import threading
import time
from collections.abc import Generator
from contextlib import suppress
from weakref import WeakSet

from guardrail._core.context import GuardContext
from guardrail._core.counters import ISOLATED, OVERLOAD
from guardrail._core.permit import Permit
from guardrail._core.queue import Waiter
from guardrail._core.waits import Pause
from guardrail._isolation.blame import describe_share
from guardrail._isolation.cap import ON
from guardrail._isolation.connections import Checkout, Connections, Obstacle
from guardrail._isolation.gate import IsolationGate
from guardrail._isolation.usage import LONG, RouteUsage

_FIRST_LOOKS_EVERY, _REST_LOOK_EVERY = 0.1, 2.0  # seconds; whoever becomes first is woken
_HICCUP = 1.0  # seconds for which a route may be stuck with all threads, before any is refused
_REGULAR, _LATELY = 4, 5.0  # so many responses in so many seconds, and more requests will come

watched = WeakSet["Checkouts"]()


class NoConnection(Exception):
    """A checkout is refused."""

    def __init__(self, reason: int) -> None:
        self.reason = reason


class Checkouts:
    """The way to one pool's connections. Its lock comes before any guard's."""

    def __init__(self, size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        self.after_fork()
        watched.add(self)

    def after_fork(self) -> None:
        self._lock, self._pool = threading.Lock(), Connections(self._size)
        self._gates: dict[RouteUsage, tuple[IsolationGate, RouteUsage]] = {}

    def waits(
        self, checkout: Checkout, permit: Permit, gate: IsolationGate | None, may_wait: bool
    ) -> Generator[Pause, None, None]:
        """Yields the pauses that a request must take first, or raises `NoConnection`."""
        pool, store = self._pool, permit.route.context.store
        requests = gate.use.usage_at(permit.request.path) if gate else None
        with self._lock:
            checkout.permit, checkout.since = permit, permit.clock()
            name = requests.name if requests else permit.route.name
            checkout.usage = usage = pool.usage_of(name, checkout.since)
            if gate and requests:
                self._gates[usage] = gate, requests
                if (server := gate.context.pool).unit == "threads":
                    pool.usable = min(pool.size, server.size())
            # A request that waited for its second connection might be waiting for itself.
            if not (gate and may_wait) or any(each.permit is permit for each in pool.held()):
                return
            checkout.requests = requests
            pool.enqueue(checkout)
        has_left, give_up = False, time.monotonic() + self._timeout
        try:
            while True:
                with self._lock:
                    now = permit.clock()
                    checkout.waiter = waiter = Waiter(0, 0, now, 0)  # first, to miss no return
                    checkout.obstacle = pool.obstacle(now, checkout)
                    if checkout.obstacle is None:
                        pool.dequeue(checkout)
                        pool.take(checkout, now)
                        return
                    is_first = next(iter(pool.queues[usage])) is checkout
                waited = now - checkout.since
                leaves = waited > LONG and not has_left and permit.request.has_left()
                has_left |= leaves
                self._judge(now, checkout, gate, leaves and not permit.is_impatient)
                store.run_deferred()
                if (left := give_up - time.monotonic()) <= 0:
                    raise NoConnection(OVERLOAD)
                seconds = _FIRST_LOOKS_EVERY if is_first else _REST_LOOK_EVERY
                yield Pause(store, min(seconds, left), waiter)
        finally:
            with self._lock:
                pool.dequeue(checkout)
            self._wake()

    def note_connected(self, checkout: Checkout) -> None:
        """Counts a checkout that has its connection. Connecting is no part of its use."""
        with self._lock:
            self._pool.take(checkout, checkout.permit.clock() if checkout.permit else 0.0)

    def give_back(self, checkout: Checkout, was_used: bool = True) -> None:
        self._pool.give_back(checkout, was_used)
        self._wake()

    def update(self, context: GuardContext) -> None:
        """Judges a guard's routes, which may be stuck with no request at a checkout."""
        with self._lock:
            in_use = {each.usage for each in self._pool.held()}.union(self._pool.queues)
            self._gates = {usage: x for usage, x in self._gates.items() if usage in in_use}
            for usage, (gate, requests) in self._gates.items():
                if gate.context is context:
                    with context.store.thread_lock:
                        if self._does_harm(now := context.clock(), usage, gate, requests):
                            self._isolate(now, usage, gate, requests)
        context.store.run_deferred()

    def _wake(self) -> None:
        """Wakes the first in each route's queue. It takes no lock."""
        for queue in self._pool.queues.copy().values():
            first = next(iter(queue.copy()), None)
            if first and (waiter := first.waiter) and waiter.granted is None:
                waiter.granted = True
                with suppress(RuntimeError):  # another thread has just woken it
                    waiter.notify()

    def _judge(self, now: float, checkout: Checkout, gate: IsolationGate, leaves: bool) -> None:
        """Refuses a waiting checkout if its route is isolated, or has to be."""
        usage, requests, isolator = checkout.usage, checkout.requests, gate.isolator
        assert usage and requests
        with self._lock, gate.context.store.thread_lock:
            is_kept, waited = checkout.obstacle is Obstacle.RESERVE, now - checkout.since
            is_too_long = waited > gate.use.timeout
            if is_kept and leaves:
                is_too_long |= isolator.waiters_who_left.left(now, waited)
            if (is_kept and is_too_long) or self._does_harm(now, usage, gate, requests):
                self._isolate(now, usage, gate, requests)
            isolation, _ = isolator.find(requests, None)
            if not (isolation and isolation.state == ON):
                return
            if not (is_kept or self._pool.stuck_for(now, usage)):
                return
            isolation.hit_at = now
            self._isolate(now, usage, gate, requests)  # its cap may have been for threads
        gate.context.store.run_deferred()
        raise NoConnection(ISOLATED)

    def _does_harm(
        self, now: float, usage: RouteUsage, gate: IsolationGate, requests: RouteUsage
    ) -> bool:
        pool, timeout = self._pool, gate.use.timeout
        if (stuck_for := pool.stuck_for(now, usage)) <= min(_HICCUP, timeout / 4):
            return False
        wants_more = usage in pool.queues or len(pool.ages(now, usage)) > pool.unreserved
        if stuck_for > timeout and wants_more and pool.is_shared(now, usage, within=timeout):
            return True
        return _keeps_others_from_threads(now, gate, requests, stuck_for)

    def _isolate(
        self, now: float, usage: RouteUsage, gate: IsolationGate, requests: RouteUsage
    ) -> None:
        pool, threads, ages = self._pool, gate.use.pool, self._pool.ages(now, usage)
        cap = min(pool.unreserved, threads.unreserved()) if threads else pool.unreserved
        unit = "connections" if pool.usable == pool.size else "threads"
        held = describe_share(len(ages), pool.usable, unit)
        gate.isolator.isolate_for_connections(now, requests, held, max(ages, default=0.0), cap)


def _keeps_others_from_threads(
    now: float, gate: IsolationGate, requests: RouteUsage, stuck_for: float
) -> bool:
    """Returns whether all threads are taken, while another route needs one."""
    if not (threads := gate.use.pool):
        return False
    others = [x for x, its in gate.isolator.active.items() if its is threads and x is not requests]
    busy, is_needed = threads.busy(), any(now - each.seen_at < stuck_for for each in others)
    if gate.context.pool.unit:  # on WSGI a queued request has a thread, or else cannot be seen
        busy += gate.context.counters(gate.use.route).queued
        responses = sum(now - at < _LATELY for each in others for at in each.ends)
        is_needed = (is_needed or responses >= _REGULAR) and threads.is_too_small(0)
    return is_needed and busy >= threads.size()
