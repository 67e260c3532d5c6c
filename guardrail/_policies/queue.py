"""The requests that wait in one worker, for a cap's slot or under the adaptive limit."""

from collections import OrderedDict
from collections.abc import Callable

Defer = Callable[[Callable[[], object]], None]  # runs a function once the lock is released


class Waiter:
    """A request in a queue. `granted` is None while it waits, and False if it was displaced."""

    __slots__ = ("level", "since", "granted", "wake")

    def __init__(self, level: int, now: float) -> None:
        self.level, self.since = level, now
        self.granted: bool | None = None
        self.wake: Callable[[], object] | None = None

    def notify(self) -> None:
        if wake := self.wake:
            wake()


class WaitQueue:
    """Waiters in order of level, lowest first, and then of arrival."""

    def __init__(self, levels: int, defer: Defer) -> None:
        self.by_level: list[OrderedDict[Waiter, None]] = [OrderedDict() for _ in range(levels)]
        self._defer = defer

    def __bool__(self) -> bool:
        return any(self.by_level)

    def add(self, level: int, now: float) -> Waiter:
        self.by_level[level][waiter := Waiter(level, now)] = None
        return waiter

    def remove(self, waiter: Waiter) -> None:
        del self.by_level[waiter.level][waiter]

    def end_wait(self, waiter: Waiter, granted: bool) -> None:
        """Takes a waiter out of the queue, and wakes it."""
        self.remove(waiter)
        waiter.granted = granted
        self._defer(waiter.notify)

    def first(self, newest: bool = False) -> Waiter | None:
        """The next to be served: the oldest of the lowest level, or else its `newest`."""
        for waiters in self.by_level:
            if waiters:
                return next(reversed(waiters) if newest else iter(waiters))
        return None

    def longest_wait(self, now: float) -> float:
        return max((now - next(iter(each)).since for each in self.by_level if each), default=0.0)
