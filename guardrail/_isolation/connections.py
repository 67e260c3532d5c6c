"""A pool of database connections: who holds them, and who may take the next.

Nothing says which request will want a connection, or when. So this pool is asked at each checkout,
where the others are asked at admission. Every method needs the pool's lock, except `give_back`.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum
from math import inf

from cachetools import LRUCache

from guardrail._core.gate import Passage
from guardrail._core.latency import late_after
from guardrail._core.queue import Waiter
from guardrail._core.request import CLIENT_TIMEOUT
from guardrail._isolation.pools import Holder, unreserved_of
from guardrail._isolation.reserve import IN_USE_FOR, Reserve
from guardrail._isolation.usage import RouteUsage, key_of

_MOST_ROUTES = 1024
_SHORT = 1.0  # seconds; a request can afford to wait so long for its turn
_JUST_NOW = 1 / 4  # of a route's usual time


class Obstacle(Enum):
    """Why a checkout must wait."""

    FULL, PRECAUTION, RESERVE = range(3)


@dataclass(slots=True, eq=False)
class Checkout:
    """One use of a connection, from the wish for it until its return."""

    permit: Passage | None = None  # None outside a request
    usage: RouteUsage | None = None  # how long its route keeps a connection
    requests: RouteUsage | None = None  # its route's requests, if it may be made to wait
    since: float = inf  # the start of its wait, and then of its use
    waiter: Waiter | None = None
    obstacle: Obstacle | None = None  # its latest


class Connections:
    """One worker's pool. Routes take turns at it, each with a queue of its own."""

    def __init__(self, size: int) -> None:
        self.size = self.usable = size  # requests can use fewer, if the server has fewer threads
        self.queues: dict[RouteUsage, dict[Checkout, None]] = {}
        self._held: dict[Checkout, None] = {}
        self._returned = deque[tuple[RouteUsage, float, float]](maxlen=_MOST_ROUTES)
        self._usages = LRUCache[int, RouteUsage](_MOST_ROUTES)
        self._reserve = Reserve(self._usages)
        self._starved_at = -inf  # when a route that held none had last waited long

    @property
    def unreserved(self) -> int:
        return unreserved_of(self.usable)

    def usage_of(self, name: str, now: float) -> RouteUsage:
        """Records that a route wants a connection."""
        if (usage := self._usages.get(key := key_of(name))) is None:
            usage = self._usages[key] = RouteUsage(name)
        usage.seen_at = now
        self._note_returns()
        return usage

    def take(self, checkout: Checkout, now: float) -> None:
        checkout.since, self._held[checkout] = now, None

    def give_back(self, checkout: Checkout, was_used: bool = True) -> None:
        """Frees a connection. It needs no lock, as the collector may call it under any."""
        if was_used and checkout.usage and checkout.permit:
            self._returned.append((checkout.usage, checkout.since, checkout.permit.clock()))
        self._held.pop(checkout, None)
        checkout.permit = None

    def enqueue(self, checkout: Checkout) -> None:
        assert checkout.usage
        self.queues.setdefault(checkout.usage, {})[checkout] = None

    def dequeue(self, checkout: Checkout) -> None:
        """Ends any wait. The rest of its route go behind the other routes."""
        if checkout.usage and checkout in self.queues.get(checkout.usage, ()):
            queue = self.queues.pop(checkout.usage)
            del queue[checkout]
            if queue:
                self.queues[checkout.usage] = queue

    def held(self) -> list[Checkout]:
        return list(self._held.copy())

    def ages(self, now: float, usage: RouteUsage) -> list[float]:
        """Returns for how long the route has had each of its connections."""
        return [now - each.since for each in self.held() if each.usage is usage]

    def is_shared(self, now: float, usage: RouteUsage, within: float = IN_USE_FOR) -> bool:
        """Returns whether another route has lately wanted a connection."""
        return any(x is not usage and now - x.seen_at < within for x in self._usages.values())

    def stuck_for(self, now: float, usage: RouteUsage) -> float:
        """Returns for how long the route keeps a connection, if that is in the others' way."""
        self._note_returns()
        held = self.held()
        holders = [Holder(each.usage.key, each.since) for each in held if each.usage]
        size = min(self.usable, self.size - len(held) + len(holders))  # what requests can have
        holds_most = 2 * sum(each.key == usage.key for each in holders) >= size
        slow_for = usage.last if holds_most and self._runs_long(now, usage) else 0.0
        return max(slow_for, self._reserve.stuck_for(now, usage, holders, size))

    def obstacle(self, now: float, checkout: Checkout) -> Obstacle | None:
        """Returns what keeps a queued checkout from a connection, if anything does."""
        usage, held = checkout.usage, self.held()
        assert usage
        holds_any = any(each.usage is usage for each in held)
        is_into_reserve = (
            len(held) >= unreserved_of(self.size)
            or sum(each.usage is not None for each in held) >= self.unreserved
        )
        if is_into_reserve and holds_any and self.is_shared(now, usage):
            if self.stuck_for(now, usage):
                return Obstacle.RESERVE
            if self._is_precaution_due(checkout, usage):
                return Obstacle.PRECAUTION
        # Whoever never waits here does so in the pool's own queue, and must not always come first.
        free = self.size - sum(each.requests is not None for each in held)
        if free <= 0 and not holds_any and now - checkout.since > _SHORT:
            self._starved_at = now
        for queue in self.queues.values():
            if (first := next(iter(queue))) is checkout and free > 0:
                return None
            if first.obstacle is Obstacle.FULL:
                free -= 1
        return Obstacle.FULL

    def _runs_long(self, now: float, usage: RouteUsage) -> bool:
        """Returns whether the route's connections do come back, but too slowly for the others."""
        has_slowed = usage.last > late_after(usage.baseline)
        return usage.last > _SHORT and (
            now - self._starved_at < CLIENT_TIMEOUT
            or (has_slowed and self.is_shared(now, usage, within=CLIENT_TIMEOUT))
        )

    def _is_precaution_due(self, checkout: Checkout, usage: RouteUsage) -> bool:
        """A burst can fill the pool before any of it is overdue, so the route must be moving.

        A whole request must have ended too, as a first query may work where the second hangs.
        """
        assert checkout.requests
        since = checkout.since - _JUST_NOW * usage.baseline
        is_moving = all(x.ends and x.ends[-1] >= since for x in (usage, checkout.requests))
        return usage.baseline < _SHORT and not is_moving

    def _note_returns(self) -> None:
        while self._returned:
            usage, since, until = self._returned.popleft()
            usage.note_end(until, until - since)
