"""Keeps two minutes of each server's metrics, and remembers servers that have stopped."""

import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from guardrail._routing.overrides import Override
from guardrail._runtime.totals import total_of_counts
from guardrail.cli.fleet import Fleet
from guardrail.cli.route_metrics import enforced_state, metrics_since
from guardrail.cli.sources import Sample, Seen
from guardrail.snapshot import RouteSnapshot, Snapshot

SAMPLE_INTERVAL = 1.0
MOST_POINTS = 120
WHOLE_FLEET = "fleet"
_MOST_STOPPED = 50


class Point(NamedTuple):
    """One route in one sample. `counts` has outcomes, and refusals by their reasons."""

    tick: int  # the sample's number
    counts: Mapping[str, int]  # since the previous sample
    rates: Mapping[str, float]  # `counts` per second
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
    points: dict[str, deque[Point]] = field(default_factory=dict)  # by route
    overloaded_at: deque[int] = field(default_factory=lambda: deque(maxlen=MOST_POINTS))  # ticks
    seen_at: float = field(default_factory=time.time)
    is_missing: bool = False
    restart: Restart | None = None

    def add(self, seen: Seen, tick: int, before: Snapshot | None = None) -> None:
        before, snapshot = before or self.seen.snapshot, seen.snapshot
        if seen.run_id != self.seen.run_id:
            kept = {each.id for each in snapshot.overrides}
            lasting = (o for o in before.overrides if o.until is None or o.until > snapshot.now)
            self.restart = Restart(time.time(), [o for o in lasting if o.id not in kept])
            before = replace(before, routes={})
        self.seen, self.seen_at, self.is_missing = seen, time.time(), False
        is_overloaded = any(worker.overloaded for worker in snapshot.workers)
        for name, route in snapshot.routes.items():
            points = self.points.setdefault(name, deque(maxlen=MOST_POINTS))
            if (seconds := snapshot.now - before.now) > 0:
                points.append(_point(tick, route, before.routes.get(name), seconds))
            elif points:  # the server's summary in Redis has not changed
                points.append(points[-1]._replace(tick=tick, counts={}, responses=0))
            # Requests whose clients have left are dropped before a worker declares overload.
            is_overloaded |= bool(points and points[-1].counts.get("overload"))
        if is_overloaded:
            self.overloaded_at.append(tick)

    def since(self, route: str, tick: int) -> list[Point]:
        """Returns a route's points that are later than `tick`."""
        return [each for each in self.points.get(route, ()) if each.tick > tick]

    def latest_rates(self, route: str) -> Mapping[str, float]:
        return points[-1].rates if (points := self.points.get(route)) else {}


class History:
    """The history of every server. For a fleet, the first is the total of those that run."""

    def __init__(self) -> None:
        self.servers: dict[str, ServerHistory] = {}
        self.fleet: Fleet | None = None
        self.problem: str | None = None
        self.tick, self.sampled_at = 0, 0.0

    def add(self, sample: Sample) -> None:
        self.tick, self.sampled_at = self.tick + 1, time.time()
        self.problem, self.fleet = sample.problem, sample.fleet
        before = {id: each.seen.snapshot for id, each in self.servers.items()}
        for history in self.servers.values():
            history.is_missing = True
        for seen in sample.servers:
            if seen.id in self.servers and not seen.absence:
                self.servers[seen.id].add(seen, self.tick)
            else:
                history = self.servers.setdefault(seen.id, ServerHistory(seen))
                history.seen, history.is_missing = seen, False
        if sample.fleet and sample.servers:
            self._add_total(sample.fleet, before)
        for id in [id for id, each in self.servers.items() if each.is_missing][:-_MOST_STOPPED]:
            del self.servers[id]

    def _add_total(self, fleet: Fleet, before: Mapping[str, Snapshot]) -> None:
        seen = Seen(WHOLE_FLEET, fleet.label, fleet.total())
        if (total := self.servers.get(WHOLE_FLEET)) is None:
            self.servers = {WHOLE_FLEET: ServerHistory(seen), **self.servers}
            return
        total.add(seen, self.tick, fleet.total(before))
        # Servers publish at different moments, so only their own rates add up to a steady one.
        members = [self.servers[each.id] for each in fleet.running]
        for name, points in total.points.items():
            if points and points[-1].tick == self.tick:
                rates = total_of_counts(each.latest_rates(name) for each in members)
                points[-1] = points[-1]._replace(rates=rates)


def _point(tick: int, route: RouteSnapshot, before: RouteSnapshot | None, seconds: float) -> Point:
    metrics = metrics_since(route, before)
    outcomes = {
        name: getattr(metrics, name) for name in ("served", "failed", "ignored", "abandoned")
    }
    counts = +Counter({**outcomes, **metrics.refusals, "shadow": metrics.shadow_refused})
    rates = {name: round(count / seconds, 1) for name, count in counts.items()}
    responses, waiting = metrics.latency.count, route.awaiting_response
    return Point(
        tick, counts, rates, responses, waiting, metrics.mean, metrics.p99, enforced_state(route)
    )
