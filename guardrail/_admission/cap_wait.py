"""A request's wait for a slot that it could not take: in its server's queue, or in Redis's."""

from guardrail._cap.cluster import ClusterSlot
from guardrail._cap.limiter import LEVELS, CapLimiter
from guardrail._core.counters import QUEUE_FULL, QUEUE_TIMEOUT
from guardrail._core.queue import Waiter
from guardrail._core.refusal import Refusal
from guardrail._core.route import Route
from guardrail._core.waits import Pause, Request, Step


class CapWait:
    """Use it under the route's lock."""

    def __init__(self, route: Route, slot: CapLimiter | ClusterSlot) -> None:
        self._route, self._slot = route, slot
        self.waiter: Waiter | None = None  # while it is in the server's queue

    def begin(self, request: Request, now: float, waited: float, client: int) -> Refusal | Step:
        """`waited` is how much of its queueing time the request has used."""
        route, slot = self._route, self._slot
        level, left = LEVELS[route.settings.priority], route.settings.max_queueing_time - waited
        if isinstance(slot, ClusterSlot):
            return self._in_redis(request, slot, level, left)
        if left <= 0:
            return route.refusal(QUEUE_TIMEOUT)
        if request.may_wait():
            self.waiter = slot.enqueue(now, level, request.blocks_a_thread, client)
        if self.waiter is None:
            return route.refusal(QUEUE_FULL)
        route.counters.queued += 1
        route.state.caps_with_waiters.add(slot)
        return Pause(left, self.waiter)

    def end(self, now: float) -> bool | None:
        """Returns True if the server's queue gave it the slot, and False if it was displaced."""
        waiter, self.waiter = self.waiter, None
        if isinstance(self._slot, ClusterSlot):
            self._slot.release(now)
        elif waiter:
            self._route.counters.queued -= 1
            if waiter.granted is None:
                self._slot.leave(now, waiter)
        return waiter.granted if waiter else None

    def _in_redis(
        self, request: Request, slot: ClusterSlot, level: int, left: float
    ) -> Refusal | Step:
        route = self._route
        if isinstance(slot.own, CapLimiter) and route.settings.max_queueing_time:
            room = slot.own.queue_room(request.blocks_a_thread, slot.config.limit)
            step = slot.next_step(level, left, room * request.may_wait(), route.counters)
        else:
            step = slot.next_step(level)
        if not isinstance(step, int):
            return step
        return route.refusal(step) if slot.config.is_total else route.keyed_refusal(slot.config)
