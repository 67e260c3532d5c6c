"""What one route takes of a worker: the requests that it runs, and for how long."""

from collections import deque
from math import exp, inf
from zlib import crc32

from guardrail._core.gate import Passage
from guardrail._core.latency import RouteLatency, late_after

LONG = 0.25  # seconds; a request that runs or waits for less is in nobody's way
_MEMORY = 5.0  # seconds, of its work
_LONGEST_FADES = 0.9  # with each request
_UNKNOWN_DUE = 1.0  # seconds, on a route that has never responded
_MOST_ENDS = 64


def key_of(name: str) -> int:
    """Returns a route's number, which is the same in every worker, and never 0."""
    return crc32(name.encode(errors="backslashreplace")) or 1


class RouteUsage(RouteLatency):
    """A route's requests. Their latency is the time for which they hold a thread, if they do."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.key = key_of(name)
        self.route = name  # in snapshots; a catch-all's paths share one
        self.running: dict[Passage, float] = {}  # each with its start, oldest first
        self.ends = deque[float](maxlen=_MOST_ENDS)
        self.latencies = deque[float](maxlen=_MOST_ENDS)  # one for each of those
        self.last = self.longest = self._work = 0.0
        self.is_held = False  # its latest late request was, under the adaptive limit
        self.quick = 0  # how many requests in a row have not been slow
        self.blocks = 0  # how many requests in a row have kept their event loop from all others
        self.seen_at = self.left_at = self.judged_at = self.cleared_until = -inf
        self.credit = LONG * 2  # see `Reserve`

    def note_end(self, now: float, seconds: float) -> None:
        self.note_latency(seconds, len(self.running))
        self.last, self.longest = seconds, max(seconds, _LONGEST_FADES * self.longest)
        self.quick = 0 if self.is_slow(seconds) else self.quick + 1
        self._work = self.work(now) + seconds
        self.ends.append(now)
        self.latencies.append(seconds)

    def work(self, now: float) -> float:
        """Returns the seconds in flight of the requests that have lately ended."""
        return self._work * exp((self.ends[-1] - now) / _MEMORY) if self.ends else 0.0

    def latest(self, count: int = _MOST_ENDS) -> list[tuple[float, float]]:
        """Returns the start and the latency of each of its latest responses."""
        responses = zip(self.ends, self.latencies, strict=True)
        return [(end - latency, latency) for end, latency in responses][-count:]

    def throughput(self, now: float, seconds: float) -> float:
        """Returns how many requests have ended in a second, over the last so many."""
        seconds = min(seconds, now - self.ends[0])
        return sum(now - at < seconds for at in self.ends) / seconds if seconds else 0.0

    def due(self) -> float:
        """Returns the age past which nothing says when a request will end."""
        return late_after(self.longest) if self.longest else _UNKNOWN_DUE

    def is_slow(self, seconds: float) -> bool:
        """Returns whether requests of that length are long, or far longer than its usual ones."""
        return seconds > min(LONG, 2 * late_after(self.baseline))
