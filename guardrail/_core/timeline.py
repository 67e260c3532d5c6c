"""Tasks that are due at given times, such as the steps of shadow mode's predictions."""

import heapq
import threading
from collections.abc import Callable
from itertools import count

from guardrail._config.values import Clock


class Timeline:
    """Tasks by time. It has no timer: requests, snapshots and a thread advance it."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._order = clock, count()
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._lock, self._advancing = threading.Lock(), threading.Lock()
        self._moment: float | None = None
        self.times_hurried, self._is_hurrying = 0, False

    def now(self) -> float:
        """Returns when the running task was due, or else the present time."""
        return self._clock() if (moment := self._moment) is None else moment

    def add(self, moment: float, task: Callable[[], None]) -> None:
        with self._lock:
            heapq.heappush(self._due, (moment, next(self._order), task))

    def hurry(self) -> None:
        """Does all tasks now, in order, and those that they add. Call it with no lock held."""
        self.times_hurried, self._is_hurrying = self.times_hurried + 1, True
        self.advance()

    def advance(self) -> None:
        """Does all that is due, unless another thread is at it. Call it with no lock held."""
        while (self._due or self._is_hurrying) and self._advancing.acquire(blocking=False):
            try:
                with self._lock:
                    now, self._is_hurrying = self._clock(), self._is_hurrying and bool(self._due)
                    if not (self._is_hurrying or (self._due and self._due[0][0] <= now)):
                        return
                    due, _, task = heapq.heappop(self._due)
                    self._moment = min(due, now)
                task()
            finally:
                self._moment = None
                self._advancing.release()
