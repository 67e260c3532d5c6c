"""The adaptive concurrency limit of one route, or of several that wait in the same queue.

Routes that share a pool win throughput from each other by queueing more. With a limit each they
would bid each other up, so they get one, and each is sure of an equal part of it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import inf
from operator import attrgetter

from guardrail._policies.overload.backlog import LIGHT_ROUTE
from guardrail._policies.overload.congestion import patience
from guardrail._policies.overload.estimator import LimitEstimator
from guardrail._policies.overload.load import RouteLoad
from guardrail._policies.overload.samples import OpenWindow, SampleWindow

_SPAN_ANSWERS, _SPAN_SECONDS = 30, 0.25
_UNUSED_FOR = 100  # answers; a limit that refuses nothing for so long is lifted
_MARGIN = 1.1  # capacity is an estimate, and lifting the limit too soon brings the queue back
_FAVOUR = 2  # times the limit, for a route that outranks another
_IN_FLIGHT = attrgetter("in_flight")


class _Stuck:
    """Requests that outlast the whole queue are not in it: they hang, or wait for something else.

    Counted against the limit, enough of them would keep everything else out for good.
    """

    def __init__(self, now: float, in_flight: int, patience: float, capacity: float) -> None:
        self.known, self._known_began = 0, -inf
        self._watched, self._watched_began = 0, -inf
        self._watch(now, in_flight, patience, capacity)

    def count(self, now: float, in_flight: int, patience: float, capacity: float) -> int:
        if now >= self._due:
            self.known, self._known_began = self._watched, self._watched_began
            self._watch(now, in_flight, patience, capacity)
        self.known = min(self.known, in_flight)
        return self.known

    def answered(self, began: float) -> None:
        self._watched = max(0, self._watched - (began <= self._watched_began))
        self.known = max(0, self.known - (began <= self._known_began))

    def _watch(self, now: float, in_flight: int, patience: float, capacity: float) -> None:
        self._watched, self._watched_began = in_flight, now
        self._due = now + patience + 2 * max(0, in_flight - self.known) / capacity


class ConcurrencyLimit:
    _span: OpenWindow
    _is_settling: bool
    _changed_at: float

    def __init__(
        self, now: float, routes: Iterable[RouteLoad], queues: Mapping[RouteLoad, SampleWindow]
    ) -> None:
        """`queues` is the evidence: each route's own, or that of all of them together."""
        self.routes = list(routes)
        self.is_lifted = False
        self.limit = self._refused = 0
        self._levels = Counter(route.level for route in self.routes)
        self._estimator = estimator = _estimator(queues)
        # The queue that there would be without the limit. Once it is empty, the overload is over.
        self._surplus, self._last_arrival = self._patience(), now
        self._stuck = _Stuck(now, self._all_in_flight(), self._patience(), estimator.capacity)
        self._follow_estimator(now)

    def add(self, route: RouteLoad) -> None:
        self.routes.append(route)
        self._levels[route.level] += 1

    def refuses(self, now: float, route: RouteLoad) -> bool:
        estimator, bound, in_flight = self._estimator, self._patience(), self._all_in_flight()
        self._surplus = min(bound, self._surplus + _MARGIN / estimator.capacity)
        self.rest(now)
        self._surplus, self._last_arrival = self._surplus - (now - self._last_arrival), now
        in_flight -= self._stuck.count(now, in_flight, bound, estimator.capacity)
        if self.is_lifted or in_flight < self.limit or self._spares(route, in_flight):
            return False
        self._refused += 1
        return True

    def rest(self, now: float) -> None:
        if now - self._last_arrival >= self._surplus:
            self._lift()

    def answered(self, now: float, latency: float) -> None:
        self._stuck.answered(began=now - latency)
        # A straggler's wait under an earlier limit says nothing of this one.
        if not self._span.add(now, min(latency, now - self._changed_at)):
            return
        span = self._span.so_far(now, self._in_flight())
        if self._is_settling:
            if self._span.began_with > 1.5 * self.limit:
                self._estimator.drained(span)
                self._changed_at = now
            else:
                self._is_settling = False
            self._begin_span(now)
        elif not self._refused and span.answers >= _UNUSED_FOR * self._estimator.spread:
            self._lift()
        elif self._refused and self._estimator.judge(span, self._refused):
            self._follow_estimator(now)
        else:
            self._span.extend(_SPAN_ANSWERS)

    def _patience(self) -> float:
        return patience(self._estimator.capacity, self._estimator.baseline, self._estimator.spread)

    def _all_in_flight(self) -> int:
        return sum(map(_IN_FLIGHT, self.routes))

    def _in_flight(self) -> int:
        return max(0, self._all_in_flight() - self._stuck.known)

    def _spares(self, route: RouteLoad, in_flight: int) -> bool:
        """Whether a route may go on although the limit is reached."""
        if len(self.routes) == 1:
            return False
        if route.last_latency * LIGHT_ROUTE < self._estimator.baseline:
            return True  # it does not wait in this queue
        if route.level < max(self._levels):
            own_part = _FAVOUR * self.limit // self._levels[route.level]
            return route.in_flight < own_part or in_flight < _FAVOUR * self.limit
        return len(self._levels) == 1 and route.in_flight < self.limit // len(self.routes)

    def _follow_estimator(self, now: float) -> None:
        limit = self._estimator.limit
        self._is_settling = abs(limit - self.limit) > self.limit / 5
        if self._is_settling:
            self._changed_at = now
        self.limit = limit
        self._begin_span(now)

    def _begin_span(self, now: float) -> None:
        in_flight, self._refused = self._in_flight(), 0
        if self._is_settling:  # until those admitted under the earlier limit have answered
            answers = max(self.limit, in_flight - self.limit)
            self._span = OpenWindow(now, in_flight, answers, 0)
        else:
            seconds = max(_SPAN_SECONDS, 2 * self._estimator.baseline)
            self._span = OpenWindow(now, in_flight, _SPAN_ANSWERS, seconds)

    def _lift(self) -> None:
        self.is_lifted = True
        if len(self.routes) == 1:
            self.routes[0].baseline = self._estimator.baseline


def _estimator(queues: Mapping[RouteLoad, SampleWindow]) -> LimitEstimator:
    throughput = sum(span.throughput for span in queues.values())
    answers = sum(span.answers for span in queues.values())
    seconds = answers / throughput
    growth = round(seconds * sum(span.growth / span.seconds for span in queues.values()))
    baseline = spread = 0.0
    is_proven = True
    for route, span in queues.items():
        own, proven = route.baseline_under(span)
        baseline += own * span.throughput / throughput
        spread += route.spread * span.throughput / throughput
        is_proven &= proven
    return LimitEstimator(
        SampleWindow(seconds, answers, 0, 0, 0, 0, growth), baseline, spread, is_proven
    )
