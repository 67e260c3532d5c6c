"""Turns successive samples into rates, for `status --watch` and the dashboard."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from guardrail._runtime.totals import total_of_counts, total_of_histograms
from guardrail.cli.route_metrics import metrics_since
from guardrail.cli.sources import WHOLE_FLEET, Sample, Seen
from guardrail.snapshot import Histogram, Snapshot

_PUBLISHES_WITHIN = 1.5  # seconds; a fleet's server whose summary is older has nothing new to tell


class Activity(NamedTuple):
    """What one route did between two samples. The names are those of `RouteMetrics.counts`."""

    counts: Counter[str]
    rates: Mapping[str, float]
    latency: Histogram


Activities = dict[str, Activity]  # by route


@dataclass(slots=True)
class _Last:
    """What the meter keeps of one server. Its times are on the meter's clock."""

    seen: Seen
    read_at: float
    changed_at: float
    activities: Activities | None = None


class Meter:
    """Measures each server on its own, since a fleet's servers publish at different moments."""

    def __init__(self, longest: float = inf) -> None:
        """What happened in a gap of more than `longest` seconds is left out, as it has no time."""
        self._longest, self._last = longest, dict[str, _Last]()

    def read(self, sample: Sample, now: float) -> dict[str, Activities]:
        """Returns the activity of each server that it can be known of, and a fleet's total."""
        running = [each for each in sample.servers if not each.absence]
        self._last = {each.id: self._follow(each, now) for each in running}
        found = {id: x.activities for id, x in self._last.items() if x.activities is not None}
        if sample.fleet and found:
            found[WHOLE_FLEET] = _total(found.values())
        return found

    def _follow(self, seen: Seen, now: float) -> _Last:
        last, snapshot = self._last.get(seen.id), seen.snapshot
        if last is None or last.seen.run_id != seen.run_id or now - last.read_at > self._longest:
            return _Last(seen, now, now)
        if snapshot.now < (before := last.seen.snapshot).now:  # a slower worker's summary
            seen, snapshot = last.seen, before
        if snapshot.now == before.now:
            nothing = activities(snapshot, snapshot)
            if now - last.changed_at <= _PUBLISHES_WITHIN:  # or its rates would flicker
                for name, each in (last.activities or {}).items():
                    nothing[name] = nothing[name]._replace(rates=each.rates)
            return _Last(seen, now, last.changed_at, nothing)
        seconds = snapshot.now - before.now
        if seen.redis_failed_at != last.seen.redis_failed_at:  # it was cut off, and not idle
            if seconds > self._longest:
                return _Last(seen, now, now)
        elif last.read_at - last.changed_at > _PUBLISHES_WITHIN:  # idle until the last sample
            seconds = min(seconds, max(1.0, now - last.read_at))
        return _Last(seen, now, now, activities(snapshot, before, seconds))


def activities(
    snapshot: Snapshot, before: Snapshot | None = None, seconds: float = 1
) -> Activities:
    """Returns what each route has done since `before`, or else since the server's start."""
    found, earlier = {}, before.routes if before else {}
    for name, route in snapshot.routes.items():
        metrics = metrics_since(route, earlier.get(name))
        counts = metrics.counts()
        rates = {kind: count / seconds for kind, count in counts.items()}
        found[name] = Activity(counts, rates, metrics.latency)
    return found


def _total(servers: Iterable[Activities]) -> Activities:
    by_route = defaultdict[str, list[Activity]](list)
    for server in servers:
        for name, activity in server.items():
            by_route[name].append(activity)
    return {
        name: Activity(
            total_of_counts(each.counts for each in found),
            total_of_counts(each.rates for each in found),
            total_of_histograms([each.latency for each in found]),
        )
        for name, found in by_route.items()
    }
