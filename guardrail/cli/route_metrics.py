"""Computes a route's request counts and latency from the counters in two snapshots."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from guardrail.snapshot import Histogram, RouteSnapshot

SHADOW = "shadow"
OUTCOMES = "served", "failed", "ignored", "abandoned"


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

    def counts(self) -> Counter[str]:
        """Returns all but zeros: by outcome, by reason, and by SHADOW and a reason."""
        outcomes = {name: getattr(self, name) for name in OUTCOMES}
        shadow = {f"{SHADOW} {reason}": count for reason, count in self.shadow_refusals.items()}
        return +Counter({**outcomes, **self.refusals, **shadow})


def mean_of(latency: Histogram) -> float | None:
    return latency.sum / latency.count if latency.count else None


def percentile(latency: Histogram, share: float) -> float | None:
    """Estimates a percentile, as if values were spread evenly in a bucket.

    A bucket is wide, so the estimate is kept down to what the slowest call must have taken.
    """
    if not latency.count:
        return None
    ranges = zip((0.0, *latency.bounds), (*latency.bounds, inf), latency.counts, strict=False)
    *faster, (top, _, in_top) = filled = [each for each in ranges if each[2]]
    slowest = max(top, (latency.sum - sum(upper * count for _, upper, count in faster)) / in_top)
    rank = share * latency.count
    for lower, upper, count in filled:
        if rank <= count:
            return min(slowest, lower + (upper - lower) * rank / count)
        rank -= count
    return slowest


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
