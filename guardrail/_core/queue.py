"""The requests that wait in one worker, for a cap's slot or under the adaptive limit."""

from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter

LEVELS = {"high": 0, "normal": 1, "low": 2}  # by priority
Defer = Callable[[Callable[[], object]], None]  # runs a function once the lock is released
_place = attrgetter("place")


class Waiter:
    """A request in a queue. `granted` is None while it waits, and False if it was displaced."""

    __slots__ = ("level", "turn", "since", "place", "granted", "wake")

    def __init__(self, level: int, turn: int, now: float, number: int) -> None:
        self.level, self.turn, self.since, self.place = level, turn, now, (turn, number)
        self.granted: bool | None = None
        self.wake: Callable[[], object] | None = None

    def notify(self) -> None:
        if wake := self.wake:
            wake()


class WaitQueue:
    """Waiters in order of level, lowest first, then of their turns, and then of arrival."""

    def __init__(self, levels: int, defer: Defer) -> None:
        self.by_level: list[list[Waiter]] = [[] for _ in range(levels)]
        self._defer, self._numbers = defer, count()

    def __bool__(self) -> bool:
        return any(self.by_level)

    def add(self, level: int, now: float, turn: int = 0) -> Waiter:
        waiter = Waiter(level, turn, now, next(self._numbers))
        insort(self.by_level[level], waiter, key=_place)
        return waiter

    def remove(self, waiter: Waiter) -> None:
        waiters = self.by_level[waiter.level]
        del waiters[bisect_left(waiters, waiter.place, key=_place)]

    def end_wait(self, waiter: Waiter, granted: bool) -> None:
        """Takes a waiter out of the queue, and wakes it."""
        self.remove(waiter)
        waiter.granted = granted
        self._defer(waiter.notify)

    def first(self, newest: bool = False) -> Waiter | None:
        """Returns the next to be served: the first of the lowest level, or else its `newest`."""
        return next((each[-1 if newest else 0] for each in self.by_level if each), None)

    def longest_wait(self, now: float) -> float:
        """Returns the longest that any waiter has waited, in a queue without turns."""
        return max((now - each[0].since for each in self.by_level if each), default=0.0)
