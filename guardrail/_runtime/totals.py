"""Adds snapshots up: those of several routes, or of several servers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from guardrail._core.recent import total_of_refusals
from guardrail._isolation.figures import total_of_isolations
from guardrail.snapshot import CapSnapshot, Histogram, LimitSnapshot, RouteSnapshot, Snapshot

T = TypeVar("T")
REMAINING_ROUTES = "(remaining routes)"  # the name of a sum of those that are not shown apart
_WORST_LAST = "closed", "half_open", "open"


def total_of_servers(name: str, snapshots: Sequence[Snapshot], now: float) -> Snapshot:
    """Adds up servers' snapshots, less their overrides, whose times are on different clocks."""
    routes = _by_name(each.routes for each in snapshots)
    caps = _by_name(each.caps for each in snapshots)
    limits = _by_name({f"{x.rule} {x.allows}": x for x in each.limits} for each in snapshots)
    return Snapshot(
        name=name,
        address=None,
        shared=all(each.shared for each in snapshots),
        now=now,
        in_flight=sum(each.in_flight for each in snapshots),
        queued=sum(each.queued for each in snapshots),
        workers=tuple(worker for each in snapshots for worker in each.workers),
        routes={route: total_of_routes(found) for route, found in routes.items()},
        caps={rule: _total_of_caps(found) for rule, found in caps.items()},
        overrides=(),
        transitions=tuple(
            sorted((t for each in snapshots for t in each.transitions), key=lambda t: t.at)
        ),
        dropped_counts=dict(total_of_counts(each.dropped_counts for each in snapshots)),
        limits=tuple(map(_total_of_limits, limits.values())),
    )


def with_ended(snapshot: Snapshot, ended: Sequence[Snapshot]) -> Snapshot:
    """Adds what servers counted before they ended, and nothing of the state that they were in."""
    if not ended:
        return snapshot
    remains = [
        replace(
            each,
            routes={name: _counts_only(route) for name, route in each.routes.items()},
            caps={
                rule: replace(cap, limit=0, in_flight=0, queued=0)
                for rule, cap in each.caps.items()
                if rule in snapshot.caps
            },
            limits=tuple(replace(limit, in_flight=None) for limit in each.limits),
        )
        for each in ended
    ]
    total = total_of_servers("", [snapshot, *remains], snapshot.now)
    return replace(snapshot, routes=total.routes, caps=total.caps, limits=total.limits)


def _counts_only(route: RouteSnapshot) -> RouteSnapshot:
    counts = route.outcomes, route.refusals, route.shadow_refusals, route.slow_calls
    times, recent = (route.latency, route.queueing_time), route.recent_refusals
    idle = RouteSnapshot(0, 0, None, None, None, None, *counts, *times, recent_refusals=recent)
    return replace(idle, cache=route.cache, error_fallbacks=route.error_fallbacks)


def total_of_routes(routes: Sequence[RouteSnapshot]) -> RouteSnapshot:
    """Adds up routes' snapshots. The total has the breaker that is in the worst state."""
    breakers = (each.breaker for each in routes if each.breaker)
    return replace(
        routes[0],
        in_flight=sum(each.in_flight for each in routes),
        queued=sum(each.queued for each in routes),
        max_concurrency=_total_limit([(r.max_concurrency or 0, r.cap_scope) for r in routes])
        or None,
        adaptive_limit=None,
        warm_up_share=min(filter(None, (each.warm_up_share for each in routes)), default=None),
        isolation=total_of_isolations(each.isolation for each in routes),
        awaiting_response=sum(each.awaiting_response for each in routes),
        forced=next((each.forced for each in routes if each.forced), None),
        breaker=max(breakers, key=lambda each: _WORST_LAST.index(each.state), default=None),
        outcomes=dict(total_of_counts(each.outcomes for each in routes)),
        refusals=dict(total_of_counts(each.refusals for each in routes)),
        shadow_refusals=dict(total_of_counts(each.shadow_refusals for each in routes)),
        recent_refusals=total_of_refusals(x for each in routes for x in each.recent_refusals),
        cache=dict(total_of_counts(each.cache for each in routes)),
        error_fallbacks=sum(each.error_fallbacks for each in routes),
        slow_calls=sum(each.slow_calls for each in routes),
        latency=total_of_histograms([each.latency for each in routes]),
        queueing_time=total_of_histograms([each.queueing_time for each in routes]),
    )


def _total_of_caps(caps: Sequence[CapSnapshot]) -> CapSnapshot:
    return replace(
        caps[0],
        limit=_total_limit([(each.limit, each.scope) for each in caps]),
        in_flight=sum(each.in_flight for each in caps),
        queued=sum(each.queued for each in caps),
        refusals=sum(each.refusals for each in caps),
    )


def _total_of_limits(limits: Sequence[LimitSnapshot]) -> LimitSnapshot:
    held = [each.in_flight for each in limits if each.in_flight is not None]
    refusals = sum(each.refusals for each in limits)
    return replace(limits[0], refusals=refusals, in_flight=sum(held) if held else None)


def _total_limit(limits: Sequence[tuple[int, str]]) -> int:
    """Adds up (limit, scope) pairs, counting a cap for the whole cluster only once."""
    for_all = max((limit for limit, scope in limits if scope == "cluster"), default=0)
    return for_all + sum(limit for limit, scope in limits if scope != "cluster")


def total_of_histograms(histograms: Sequence[Histogram]) -> Histogram:
    counts = tuple(map(sum, zip(*(each.counts for each in histograms), strict=False)))
    return Histogram(histograms[0].bounds, counts, sum(each.sum for each in histograms))


def total_of_counts(counts: Iterable[Mapping[str, float]]) -> Counter[str]:
    """Returns the sum for each name. A name that none of the mappings has reads as 0."""
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return total


def _by_name(mappings: Iterable[Mapping[str, T]]) -> dict[str, list[T]]:
    found = defaultdict[str, list[T]](list)
    for mapping in mappings:
        for name, value in mapping.items():
            found[name].append(value)
    return dict(sorted(found.items(), key=lambda each: each[0]))
