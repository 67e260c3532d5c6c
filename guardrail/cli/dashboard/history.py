"""Keeps two minutes of each server's metrics, and remembers servers that have stopped."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from guardrail._routing.overrides import Override
from guardrail.cli.fleet import Fleet
from guardrail.cli.rates import Activities, Meter, activities
from guardrail.cli.route_metrics import enforced_state, mean_of, percentile
from guardrail.cli.sources import Sample, Seen

SAMPLE_INTERVAL = 1.0
MOST_POINTS = 120
_LONGEST_GAP = 10  # seconds between two samples, beyond which the charts show a gap
_MOST_STOPPED = 50


class Point(NamedTuple):
    """One route in one second. `counts` has outcomes, and refusals by their reasons."""

    tick: int  # seconds since the dashboard's start
    counts: Mapping[str, int]
    rates: Mapping[str, float]
    responses: int
    awaiting_response: int
    mean: float | None
    p99: float | None
    state: str | None


class Restart(NamedTuple):
    """A server's restart, and the overrides that it lost."""

    at: float  # Unix time
    lost: list[Override]


@dataclass(slots=True)
class ServerHistory:
    """One server's latest sample, and the recent points of its routes."""

    seen: Seen
    seen_at: float  # Unix time
    tick: int  # of that sample
    watched_at: deque[int] = field(default_factory=lambda: deque(maxlen=MOST_POINTS))  # ticks
    points: dict[str, deque[Point]] = field(default_factory=dict)  # by route
    overloaded_at: deque[int] = field(default_factory=lambda: deque(maxlen=MOST_POINTS))  # ticks
    is_missing: bool = False
    restart: Restart | None = None

    def add(self, seen: Seen, now: float, tick: int, done: Activities | None) -> None:
        before, snapshot = self.seen.snapshot, seen.snapshot
        if seen.run_id != self.seen.run_id:
            kept = {each.id for each in snapshot.overrides}
            lasting = (o for o in before.overrides if o.until is None or o.until > snapshot.now)
            self.restart = Restart(now, [o for o in lasting if o.id not in kept])
        ticks = range(max(self.tick, tick - _LONGEST_GAP) + 1, tick + 1)
        self.seen, self.seen_at, self.tick, self.is_missing = seen, now, tick, False
        if done is None:
            return
        self.watched_at.extend(ticks)
        if snapshot.routes.keys() - done.keys():  # those of a fleet's stopped servers
            done = activities(snapshot, snapshot) | done
        for name, route in snapshot.routes.items():
            counts, rates, latency = done[name]
            rates = {kind: round(rate, 1) for kind, rate in rates.items()}
            times = mean_of(latency), percentile(latency, 0.99)
            state = route.awaiting_response, *times, enforced_state(route)
            points = self.points.setdefault(name, deque(maxlen=MOST_POINTS))
            points.extend(Point(skipped, {}, rates, 0, *state) for skipped in ticks[:-1])
            points.append(Point(tick, counts, rates, latency.count, *state))
        # Requests whose clients have left are dropped before a worker declares overload.
        has_shed = any(each.counts["overload"] for each in done.values())
        if has_shed or any(worker.overloaded for worker in snapshot.workers):
            self.overloaded_at.extend(ticks)

    def since(self, route: str, tick: int) -> list[Point]:
        """Returns a route's points that are later than `tick`."""
        return [each for each in self.points.get(route, ()) if each.tick > tick]


class History:
    """The history of every server. For a fleet, the first is the total."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        """The clock is the wall's, as a monotonic one stands still while a laptop sleeps."""
        self.servers: dict[str, ServerHistory] = {}
        self.fleet: Fleet | None = None
        self.problem: str | None = None
        self.tick = 0
        self.now = self.sampled_at = time.time()  # on the source's clock
        self._clock, self._meter = clock, Meter(_LONGEST_GAP)
        self._read_at, self._seconds = clock(), 0.0

    def add(self, sample: Sample) -> None:
        self._advance()
        self.now = self.sampled_at = sample.at
        self.problem, self.fleet = sample.problem, sample.fleet
        done, total = self._meter.read(sample, self._read_at), sample.total()
        for history in self.servers.values():
            history.is_missing = True
        for seen in [total, *sample.servers] if total else sample.servers:
            new = ServerHistory(seen, self.now, self.tick)
            self.servers.setdefault(seen.id, new).add(seen, self.now, self.tick, done.get(seen.id))
        # A fleet says itself which of its servers have gone.
        missing = [id for id, each in self.servers.items() if each.is_missing]
        for id in missing if total else missing[:-_MOST_STOPPED]:
            del self.servers[id]

    def fail(self, problem: str) -> None:
        """Records that no sample could be taken. What is known grows older all the same."""
        self.now += self._advance()
        self.problem = problem

    def _advance(self) -> float:
        before, self._read_at = self._read_at, self._clock()
        passed = max(0.0, self._read_at - before)
        self._seconds += max(1.0, passed)  # each sample has a tick of its own
        self.tick = int(self._seconds)
        return passed
