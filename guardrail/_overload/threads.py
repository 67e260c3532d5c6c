"""The queue for anyio's threads, which run `def` handlers and dependencies.

Requests beyond them wait here, where they would have waited anyway, but can be ordered and dropped.
It also keeps requests that are under way from waiting for a thread behind those that need what they
hold, such as a database connection.
"""

from functools import partial
from math import inf

from guardrail._core.pools import ThreadLimiter
from guardrail._core.queue import Defer, Waiter, WaitQueue
from guardrail._core.threads import Schedule
from guardrail._overload.ranking import RANKS

# A request counts as having a thread until it has had both this time, in seconds, and these turns
# of the loop in which to take one. On a busy machine a single turn can outlast the time.
TAKES_A_THREAD_WITHIN, _TURNS = 0.01, 32
_KEPT = 1 / 4  # of the threads, for requests that are under way and need one again


class _Batch:
    """The requests that were starting at one moment, and the loop's turns since then."""

    def __init__(self, size: int, now: float) -> None:
        self.size, self.since, self.turns = size, now, 0

    def count_turns(self, schedule: Schedule) -> None:
        self.turns += 1
        if self.turns < _TURNS:
            schedule(partial(self.count_turns, schedule))

    def has_started(self, now: float) -> bool:
        return not self.size or (self.turns >= _TURNS and now - self.since > TAKES_A_THREAD_WITHIN)


class ThreadQueue:
    """Lets as many requests run as there are threads, and more while threads are idle."""

    def __init__(self, threads: ThreadLimiter, defer: Defer) -> None:
        self.threads, self.queue, self._defer = threads, WaitQueue(RANKS, defer), defer
        self.running = 0
        self._starting = 0  # of the running, those that may be on their way to a thread
        self._batch = _Batch(0, -inf)
        self._first: Waiter | None = None

    def take(self, now: float) -> bool:
        """Counts a request in, if there is room for it."""
        size, batch = self.threads.size(), self._batch
        if 2 * self.running >= size and batch.has_started(now):
            self._starting = min(self.running, self._starting - batch.size)
            self._batch = _Batch(self._starting, now)
            if self._starting:
                self._batch.count_turns(self.threads.schedule)
        if self.running >= size and self.threads.busy() + self._starting >= (1 - _KEPT) * size:
            return False
        self.running, self._starting = self.running + 1, self._starting + 1
        return True

    def update(self, now: float) -> None:
        """Gives waiters any room, and wakes the first of the rest, which watches for more."""
        while (first := self.queue.first()) and self.take(now):
            self.queue.end_wait(first, granted=True)
        if first and first is not self._first:
            self._defer(first.notify)
        self._first = first
