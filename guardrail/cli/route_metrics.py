"""Computes a route's request counts and latency from the counters in two snapshots."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from guardrail.snapshot import Histogram, RouteSnapshot, Snapshot

SHADOW = "shadow"


@dataclass(frozen=True, slots=True)
class RouteMetrics:
    """One route's request counts and latency, in seconds, over an interval."""

    served: int
    failed: int
    ignored: int  # such as the 503 for a dependency's refusal
    abandoned: int
    refusals: Mapping[str, int]  # by reason, most frequent first
    shadow_refusals: Mapping[str, int]  # by reason, most frequent first
    latency: Histogram

    @property
    def refused(self) -> int:
        return sum(self.refusals.values())

    @property
    def shadow_refused(self) -> int:
        return sum(self.shadow_refusals.values())

    @property
    def mean(self) -> float | None:
        return self.latency.sum / self.latency.count if self.latency.count else None

    @property
    def p99(self) -> float | None:
        """Estimates the 99th percentile, assuming that values are spread evenly in a bucket."""
        rank, lower = 0.99 * self.latency.count, 0.0
        if not rank:
            return None
        for upper, count in zip(self.latency.bounds, self.latency.counts, strict=False):
            if rank <= count:
                return lower + (upper - lower) * rank / count
            rank, lower = rank - count, upper
        return lower


def metrics_since(route: RouteSnapshot, before: RouteSnapshot | None = None) -> RouteMetrics:
    """Returns a route's metrics for the interval since the snapshot `before`.

    They count from the server's start if there is no `before`, or if it has restarted since.
    """
    if before and any(route.outcomes[name] < n for name, n in before.outcomes.items()):
        before = None

    def increase(field: str) -> dict[str, int]:
        old = getattr(before, field, {})
        return {name: max(0, n - old.get(name, 0)) for name, n in getattr(route, field).items()}

    def by_frequency(field: str) -> dict[str, int]:
        return dict((+Counter(increase(field))).most_common())

    outcomes, latency = increase("outcomes"), route.latency
    if before:
        pairs = zip(latency.counts, before.latency.counts, strict=True)
        counts = tuple(max(0, new - old) for new, old in pairs)
        latency = Histogram(latency.bounds, counts, max(0.0, latency.sum - before.latency.sum))
    return RouteMetrics(
        served=outcomes["success"],
        failed=outcomes["failure"],
        ignored=outcomes["ignored"],
        abandoned=outcomes["abandoned"],
        refusals=by_frequency("refusals"),
        shadow_refusals=by_frequency("shadow_refusals"),
        latency=latency,
    )


def metrics_by_route(snapshot: Snapshot, before: Snapshot | None) -> dict[str, RouteMetrics]:
    """Returns `metrics_since` for each of a server's routes, by the route's name."""
    earlier = before.routes if before else {}
    return {name: metrics_since(each, earlier.get(name)) for name, each in snapshot.routes.items()}


def breaker_state(route: RouteSnapshot) -> str | None:
    """Returns the state forced by an override, else the breaker's own, else None."""
    if route.forced:
        return "forced_open" if route.forced == "open" else "forced_closed"
    return route.breaker.state if route.breaker else None


def breaker_scopes(route: RouteSnapshot) -> list[str]:
    """Returns what narrows a breaker's refusals: "one address", then "shadow", as they apply."""
    if route.forced or not route.breaker:
        return []
    scopes = {"one address": route.breaker.one_client, SHADOW: route.breaker.shadow}
    return [scope for scope, applies in scopes.items() if applies]


def enforced_state(route: RouteSnapshot) -> str | None:
    """Returns a route's `breaker_state`, or None if its breaker is in shadow mode."""
    return None if SHADOW in breaker_scopes(route) else breaker_state(route)
