"""Estimates a queue inside the app, from the order in which requests respond.

A queue serves in order. So a request that a later one has overtaken is in no queue: it is being
served, or it hangs. The rest are the queue, and the latency of a response that overtakes all before
it is the least that any of them takes.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass
from math import inf

from guardrail._core.latency import RouteLatency
from guardrail._core.request import CLIENT_TIMEOUT

WORTH_MOVING = 0.2  # seconds of waiting; a shorter queue harms nobody where it is
LEAST_SAMPLES = 4
_STEEP = 1 / 3  # seconds of latency gained in a second: a load of 1.5 times the capacity
_STEPS = 5.5  # chance alone moves a latency by fewer of its mean steps
_ALIKE = 0.8  # the ratio between latencies that have waited in one queue
_OUT_OF_ORDER = 1.0  # seconds by which a thread may overtake one that waits in the same queue
_SURGE = 1.5  # times the usual arrivals
_USUAL_OVER = 60.0  # seconds
_LEAST_SECONDS, _LEAST_ARRIVALS = 2.0, 20  # from which to tell what is usual


class RouteLoad(RouteLatency):
    """A route's latency, its arrivals, and its part in the queue."""

    def __init__(self, name: str = "") -> None:
        super().__init__(name)
        self.in_flight, self.tickets = 0, OrderedDict[Ticket, None]()  # those not overtaken
        self.latest = deque[float](maxlen=4 * LEAST_SAMPLES)  # latencies
        self.is_delayed = True  # until it responds in time. Only then is it known not to queue
        self.keeps_order = True  # threads do not: a newcomer takes a lock before its waiters wake
        self._alike = 0, inf, 0  # the crowd and latency at the start of a run of like responses
        self._arrivals, self._counted_since = 0.0, 0.0

    def is_new(self) -> bool:
        return self.responses < 2 * LEAST_SAMPLES

    def note_arrival(self, now: float) -> None:
        if not self._arrivals:
            self._counted_since = now
        elif (seconds := now - self._counted_since) > _USUAL_OVER:
            self._arrivals, self._counted_since = self._arrivals / 2, now - seconds / 2
        self._arrivals += 1

    def is_surging(self, now: float, latency: float) -> bool:
        """Returns whether more than usual arrived in the last `latency`, or nothing is usual."""
        before, lately = now - self._counted_since - latency, len(self.tickets)
        earlier = self._arrivals - lately
        is_new = before < 2 * latency and (before < _LEAST_SECONDS or earlier < _LEAST_ARRIVALS)
        return is_new or lately * before > _SURGE * earlier * latency

    def note_crowd(self, crowd: int, latency: float) -> None:
        """Adopts a new baseline if twice the requests in the app have brought no longer wait."""
        first_crowd, first_latency, count = self._alike
        if not _ALIKE * first_latency < latency < first_latency / _ALIKE:
            self._alike = crowd, latency, 1
        elif count < LEAST_SAMPLES:
            self._alike = max(crowd, first_crowd), first_latency, count + 1
        elif crowd > 2 * first_crowd and latency > WORTH_MOVING:
            self.latency = self.baseline = min(latency, first_latency)

    def has_jumped(self, latency: float) -> bool:
        """Returns whether a response was far quicker than the others, which a queue makes alike."""
        slowest = sorted(self.latest)[-LEAST_SAMPLES:]
        return self.keeps_order and slowest[0] > max(2 * latency, _ALIKE * slowest[-1])


@dataclass(slots=True, eq=False)
class Ticket:
    """A request in the app."""

    load: RouteLoad
    started: float
    place: int  # in the queue, as it started; the first has 1
    crowd: int  # how many were in the app then


class _Climb:
    """A stretch of time in which the delay has been rising."""

    def __init__(self, now: float, delay: float) -> None:
        self._began, self._first, self._last = now, delay, delay
        self._steps, self._distance, self._largest_step = 0, 0.0, 0.0

    def goes_on(self, now: float, delay: float) -> bool:
        self._steps, self._distance = self._steps + 1, self._distance + abs(delay - self._last)
        self._largest_step, self._last = max(self._largest_step, delay - self._last), delay
        return delay - self._first > _STEEP / 2 * (now - self._began)

    def is_steep(self, now: float, clear_at: float) -> bool:
        """Returns whether it is steep, and far higher than its usual step or than `clear_at`."""
        height, steps = self._last - self._first, self._steps
        is_clear = height * steps > _STEPS * self._distance or (height > clear_at and steps > 2)
        is_a_jump = self._largest_step > _ALIKE * height  # as when a dependency slows down
        return is_clear and not is_a_jump and height > _STEEP * (now - self._began)


class QueueEstimate:
    """The requests of delayed routes that no later one has overtaken."""

    def __init__(self) -> None:
        self.length = self.in_flight = 0
        self.latency = self.throughput = self.baseline = 0.0  # of the latest to leave its head
        self.moved_at, self.keeps_order = 0.0, True
        self._tickets = OrderedDict[Ticket, None]()  # of all routes, as any may become delayed
        self._climb = _Climb(0.0, 0.0)

    def is_first(self, ticket: Ticket) -> bool:
        return next(iter(ticket.load.tickets), None) is ticket

    def join(self, now: float, load: RouteLoad) -> Ticket:
        place = 1 + self.length + (0 if load.is_delayed else len(load.tickets))
        ticket = Ticket(load, now, place, self.in_flight)
        self._tickets[ticket] = load.tickets[ticket] = None
        self.length += load.is_delayed
        return ticket

    def remove(self, ticket: Ticket) -> None:
        if ticket in self._tickets:
            del self._tickets[ticket], ticket.load.tickets[ticket]
            self.length -= ticket.load.is_delayed

    def set_delayed(self, load: RouteLoad, is_delayed: bool) -> None:
        if is_delayed != load.is_delayed:
            load.is_delayed = is_delayed
            self.length += len(load.tickets) * (1 if is_delayed else -1)

    def overtake(self, ticket: Ticket) -> None:
        """Removes a request and all before it: of its own route, and if that is delayed of all."""
        tickets = self._tickets if ticket.load.is_delayed else ticket.load.tickets
        latest = ticket.started - (WORTH_MOVING if ticket.load.keeps_order else _OUT_OF_ORDER)
        while ticket in tickets and (first := next(iter(tickets))).started <= latest:
            self.remove(first)
        self.remove(ticket)

    def note_latency(self, now: float, ticket: Ticket, latency: float) -> None:
        """Records the response of a delayed request that had not been overtaken."""
        self.keeps_order = ticket.load.keeps_order
        weight = 1 if now - self.moved_at > latency else 1 / LEAST_SAMPLES
        self.throughput += (ticket.place / latency - self.throughput) * weight
        self.baseline += (ticket.load.baseline - self.baseline) * weight**2  # routes may differ
        self.latency, self.moved_at, delay = latency, now, latency - ticket.load.baseline
        if not self._climb.goes_on(now, delay):
            self._climb = _Climb(now, delay)

    def wait(self) -> float:
        """Returns how long a request that joins it now will wait."""
        return self.length / self.throughput - self.baseline if self.throughput else 0.0

    def is_flooded(self, now: float, load: RouteLoad) -> bool:
        """Returns whether more arrivals have brought a steeply rising wait, and no more responses.

        A dependency that slows down under the usual traffic does not count.
        """
        # A slow pool gives few responses to go by, and its queue is soon too long to drain in time.
        clear_at = self.baseline if self.wait() > CLIENT_TIMEOUT / 2 else inf
        return self._climb.is_steep(now, clear_at) and load.is_surging(now, self.latency)
