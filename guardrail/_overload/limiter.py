"""Moves a queue out of the app's pool into the guard, where it can be ordered and dropped from."""

from math import inf

from guardrail._core.queue import Defer, Waiter, WaitQueue
from guardrail._overload.latency import QueueEstimate, RouteLatency
from guardrail._overload.limit import ConcurrencyLimit
from guardrail._overload.ranking import RANKS
from guardrail._overload.stragglers import Stragglers

QUICK = 0.001  # seconds; such a response waited in no queue
_CPU_BOUND = 0.85  # of the one core that the GIL allows
_MOST_UNHELD = 2  # or a flood of new paths would all pass the limit
_ALIKE = 4  # a route that is so many times quicker or slower does not wait in the same queue


class AdaptiveLimiter:
    """One worker's limit, while it has one, and the requests that it holds back.

    Routes that share a pool would bid each other up under a limit each. So one limit covers all
    that are delayed, and those that are on time pass it by.
    """

    def __init__(self, defer: Defer) -> None:
        self.limit: ConcurrencyLimit | None = None
        self.queue = WaitQueue(RANKS, defer)
        self.in_flight = 0  # on the routes that are not on time
        self._unheld = 0  # of those, the ones that `lets_pass` let run
        self.cores_used = 0.0  # by this process, lately
        self._woken = 0  # requests that have been given room, and are yet to start
        self._has_lost_clients = False
        self._stragglers = Stragglers()
        self._all = RouteLatency()  # a queue that is spread over many routes shows only here
        self._suspect = self._all  # the route that set the limit off

    @property
    def is_confirmed(self) -> bool:
        return self.limit is not None and self.limit.is_confirmed

    @property
    def concurrency(self) -> int:
        """The requests that count against the limit."""
        return max(0, self.in_flight - self._stragglers.count)

    def unmoved_wait(self, load: RouteLatency) -> float:
        """What may be a wait inside the app, in a queue that no limit has moved yet."""
        return 0.0 if self.limit else load.delay()

    def enqueue(self, now: float, load: RouteLatency, rank: int) -> Waiter | None:
        """Returns None if the request need not wait."""
        if not self.limit or load.is_on_time:
            return None
        has_room = self.concurrency + self._woken < self.limit.value
        return None if has_room and not self.queue else self.queue.add(rank, now)

    def lets_pass(self, load: RouteLatency) -> bool:
        """Whether a request may run with no room, as nothing shows that its idle route queues."""
        return not (load.in_flight or self.is_confirmed) and self._unheld < _MOST_UNHELD

    def note_unheld(self, change: int) -> None:
        """Counts a request that `lets_pass` let run into the app, or out of it."""
        self._unheld += change

    def leave(self, now: float, waiter: Waiter) -> None:
        if waiter.granted:
            self._woken -= 1
            self.update(now)
        else:
            self.queue.remove(waiter)

    def count(self, load: RouteLatency, change: int) -> None:
        """Counts a request into the app, or out of it for a while."""
        load.in_flight += change
        self._all.in_flight += change
        if not load.is_on_time:
            self.in_flight += change

    def note_end(
        self, now: float, load: RouteLatency, latency: float | None, concurrency: int = 0
    ) -> None:
        """Counts a request out. `concurrency` is what it was as it started, if it was sampled."""
        self.count(load, -1)
        if self.limit and not load.is_on_time and (latency is None or latency > QUICK):
            self.limit.note_end(now, latency, concurrency)
            self._stragglers.note_end(now, latency)
        if latency is not None and (latency > QUICK or concurrency or not load.is_on_time):
            self._learn(now, load, latency)
        if self.limit:
            self.update(now)

    def meet_harm(self, now: float, load: RouteLatency) -> None:
        """Starts a limit, if there is none and the route seems to queue: clients are harmed."""
        if not self.limit and (queue := load.suspected_queue(now)):
            self._start_limit(now, load, queue)

    def note_departure(self) -> None:
        self._has_lost_clients = self.limit is not None

    def update(self, now: float) -> None:
        """Reviews the limit, and wakes the held requests for which it has room."""
        if self.limit and self.queue:
            self._stragglers.review(now, self.in_flight, self.limit.latency)
            self.limit.check_throughput(now, has_cpu_to_spare=self.cores_used < _CPU_BOUND)
        if self.limit and self.limit.is_over(now):
            if self.limit.is_wrong and not self.limit.was_confirmed:  # the delay is the route's own
                self._suspect.baseline = self._suspect.latency
            self.limit, self._has_lost_clients = None, False
        room = self.limit.value - self.concurrency if self.limit else inf
        # Until it may refuse, it spends its room on those whose clients are still waiting.
        newest = self._has_lost_clients and not self.is_confirmed
        while self._woken < room and (waiter := self.queue.first(newest)):
            self._woken += 1
            self.queue.end_wait(waiter, granted=True)

    def _learn(self, now: float, load: RouteLatency, latency: float) -> None:
        load.note_latency(latency)
        is_on_time = not load.is_late(latency)
        if limit := self.limit:
            # Its routes are quick again under it, and must stay under it all the same.
            least, most = sorted((limit.latency, limit.queue.latency))
            is_slower = min(latency, load.baseline) >= max(most * _ALIKE, load.latency / _ALIKE)
            is_alike = load.latency > least / _ALIKE and not is_slower
            is_on_time = (is_on_time and load.is_on_time) or not (is_alike or load is self._suspect)
            if load.is_on_time and not is_on_time:
                limit.note_joined(now, load.in_flight)
        self._set_on_time(load, is_on_time)
        if latency > QUICK:
            self._all.note_latency(latency)
            own, common = load.find_queue(now, latency), self._all.find_queue(now, latency)
            # Threads that share the GIL respond too erratically for any trend to show.
            if not (limit or own) and self.cores_used >= _CPU_BOUND:
                own = load.suspected_queue(now, is_of_the_cpu=True)
            if not limit and (queue := own or common):
                self._start_limit(now, load, queue)

    def _start_limit(self, now: float, load: RouteLatency, queue: QueueEstimate) -> None:
        self._set_on_time(load, False)
        self.limit, self._suspect = ConcurrencyLimit(now, queue, max(1, self.in_flight)), load
        self._stragglers = Stragglers()

    def _set_on_time(self, load: RouteLatency, is_on_time: bool) -> None:
        if is_on_time != load.is_on_time:
            self.in_flight += -load.in_flight if is_on_time else load.in_flight
        load.is_on_time = is_on_time
