"""The queue for anyio's threads, which run `def` handlers and dependencies.

Requests beyond them wait here, where they would have waited anyway, but can be ordered and dropped.
It also keeps requests that are under way from waiting for a thread behind those that need what they
hold, such as a database connection.
"""

from math import inf

from guardrail._core.pools import ThreadLimiter
from guardrail._core.queue import Defer, Waiter, WaitQueue
from guardrail._overload.ranking import RANKS

TAKES_A_THREAD_WITHIN = 0.01  # seconds after its start; until then a request counts as having one
_KEPT = 1 / 4  # of the threads, for requests that are under way and need one again


class ThreadQueue:
    """Lets as many requests run as there are threads, and more while threads are idle."""

    def __init__(self, threads: ThreadLimiter, defer: Defer) -> None:
        self.threads, self.queue, self._defer = threads, WaitQueue(RANKS, defer), defer
        self.running = 0
        self._latest, self._latest_since = 0, -inf
        self._first: Waiter | None = None

    def take(self, now: float) -> bool:
        """Counts a request in, if there is room for it."""
        if now - self._latest_since > TAKES_A_THREAD_WITHIN:
            self._latest, self._latest_since = 0, now
        size = self.threads.size()
        if self.running >= size and self.threads.busy() + self._latest >= (1 - _KEPT) * size:
            return False
        self.running, self._latest = self.running + 1, self._latest + 1
        return True

    def update(self, now: float) -> None:
        """Gives waiters any room, and wakes the first of the rest, which watches for more."""
        while (first := self.queue.first()) and self.take(now):
            self.queue.end_wait(first, granted=True)
        if first and first is not self._first:
            self._defer(first.notify)
        self._first = first
