"""Who is refused first: low priority, and then whatever has had more than its share of the work."""

from collections import deque
from collections.abc import Hashable

from guardrail._core.queue import LEVELS

RANKS = 2 * len(LEVELS)
_MEMORY = 128  # requests: a flood stands out among so many, and a quiet client has had a few


class Ranking:
    """Ranks a request by its route and its client. One that is light in either way is spared."""

    def __init__(self) -> None:
        self._routes, self._clients = _Shares(), _Shares()

    def rank(self, level: int, route: Hashable, client: Hashable) -> int:
        """0 is refused last, and served first."""
        return 2 * level + (self._routes.is_heavy(route) and self._clients.is_heavy(client))

    def note_work(self, route: Hashable, client: Hashable, seconds: float) -> None:
        """It counts work done, not asked for, so that two floods are served alike."""
        microseconds = 1 + int(seconds * 1e6)  # whole numbers, so that the sums never drift
        self._routes.add(route, microseconds)
        self._clients.add(client, microseconds)


class _Shares:
    """The work of the latest requests, by key. Its size is fixed, however many keys there are."""

    def __init__(self) -> None:
        self._latest = deque[tuple[int, int]]()
        self._work: dict[int, int] = {}
        self._total = self._squares = 0

    def add(self, key: Hashable, work: int) -> None:
        self._latest.append((hash(key), work))
        self._change(hash(key), work)
        if len(self._latest) > _MEMORY:
            oldest, its_work = self._latest.popleft()
            self._change(oldest, -its_work)

    def is_heavy(self, key: Hashable) -> bool:
        """Whether it has had half as much as the keys that most of the work goes to."""
        # An unknown key counts as one average request, or a flood of new keys would be spared.
        work = self._work.get(hash(key)) or self._total / (len(self._latest) or 1)
        return 2 * work * self._total >= self._squares

    def _change(self, key: int, change: int) -> None:
        before = self._work.pop(key, 0)
        if after := before + change:
            self._work[key] = after
        self._total += change
        self._squares += after**2 - before**2
