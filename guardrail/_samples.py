"""The metrics that Prometheus and OpenTelemetry both get, and their values in a snapshot."""

from collections.abc import Iterator, Mapping

from guardrail._config.owner import DEPENDENCY
from guardrail._core.counters import CACHE_RESULTS
from guardrail._pacing import paced
from guardrail._runtime.totals import REMAINING_ROUTES, total_of_routes
from guardrail.snapshot import Histogram, RouteSnapshot, Snapshot

# Dependencies have these under names of their own, so that a sum over routes holds only requests.
_BY_ROUTE = {
    "requests": ("counter", "Calls that have ended, each once, by outcome."),
    "refusals": ("counter", "Refused calls, by reason."),
    "shadow_refusals": ("counter", "Calls that ran in shadow mode and would have been refused."),
    "slow_calls": ("counter", "Calls that took longer than the breaker's slow_call_duration."),
    "in_flight": ("gauge", "Calls that are running."),
    "queued": ("gauge", "Calls that wait for a slot."),
    "concurrency_limit": (
        "gauge",
        "The tightest configured cap, and any that the guard has set.",
    ),
    "breaker_state": ("gauge", "1 for the state that the breaker is in, and 0 for the others."),
    "breaker_transitions": ("counter", "How often the breaker has entered each state."),
    "forced": ("gauge", "1 while an override holds the breaker open or closed."),
    "latency_seconds": ("histogram", "Time from admission to the start of the answer."),
    "queueing_seconds": ("histogram", "Time that calls waited before they were admitted."),
}
FAMILIES = {
    **_BY_ROUTE,
    "isolated": ("gauge", "1 while a route is isolated, because it took what others need."),
    "cache": ("counter", "Requests to a route that has a response cache, by result."),
    "error_fallbacks": ("counter", "Errors that a route's fallback has replaced."),
    "warm_up_share": ("gauge", "The part of its limits that a route with a warm-up may use."),
    **{f"dependency_{name}": family for name, family in _BY_ROUTE.items()},
    "cap_limit": ("gauge", "A rule's max_concurrency."),
    "cap_in_flight": ("gauge", "Slots of a rule's cap that are taken, by all its routes."),
    "cap_queued": ("gauge", "Calls that wait for a slot of a rule's cap."),
    "dropped_counts": ("counter", "Clients of a rule's limits that a table, or Redis, forgot."),
    "workers": ("gauge", "Workers that these metrics cover."),
    "workers_overloaded": ("gauge", "Workers that are shedding overload."),
    "workers_blind": ("gauge", "Workers that cannot see the queue in front of them."),
    "workers_stalled": ("gauge", "Workers that have been unable to take a request for 5 s."),
    "workers_with_stale_rules": ("gauge", "Workers that cannot use their rules file as it is now."),
    "workers_with_unknown_routes": ("gauge", "Workers that cannot tell all of the app's routes."),
    "workers_with_redis_down": (
        "gauge",
        "Workers that cannot use Redis, and keep limits per server.",
    ),
    "shared_state": ("gauge", "1 if workers count together, and 0 if this one counts alone."),
    "overrides": ("gauge", "Manual overrides in force."),
}

Labels = dict[str, str]
_Sample = tuple[str, Labels, float | Histogram]


def owner_of(route: str) -> tuple[str, Labels]:
    """What a route's or a dependency's families start with, and the label that names it."""
    if route.startswith(DEPENDENCY):
        return "dependency_", {"dependency": route.removeprefix(DEPENDENCY)}
    return "", {"route": route}


def samples(snapshot: Snapshot, detailed_routes: int) -> Iterator[_Sample]:
    """The routes that were requested first are given in detail.

    Those tend to be the busy ones, and they are the same in every worker and at every scrape.
    """
    remaining = []
    for name, route in paced(snapshot.routes.items()):
        prefix, owner = owner_of(name)
        is_detailed = prefix or route.order < detailed_routes
        remaining += [] if is_detailed else [route]
        for family, labels, value in _route_samples(route) if is_detailed else _in_brief(route):
            yield prefix + family, owner | labels, value
    if remaining:
        total = total_of_routes(remaining)
        yield "latency_seconds", {"route": REMAINING_ROUTES}, total.latency
        yield "queueing_seconds", {"route": REMAINING_ROUTES}, total.queueing_time
    for rule, cap in snapshot.caps.items():
        yield "cap_limit", {"rule": rule}, cap.limit
        yield "cap_in_flight", {"rule": rule}, cap.in_flight
        yield "cap_queued", {"rule": rule}, cap.queued
    for rule, dropped in snapshot.dropped_counts.items():
        yield "dropped_counts", {"rule": rule}, dropped
    yield "workers", {}, len(snapshot.workers)
    yield "workers_overloaded", {}, sum(worker.overloaded for worker in snapshot.workers)
    yield "workers_blind", {}, sum(worker.blind for worker in snapshot.workers)
    yield "workers_stalled", {}, sum(bool(worker.stalled_for) for worker in snapshot.workers)
    yield "workers_with_stale_rules", {}, sum(worker.stale_rules for worker in snapshot.workers)
    yield "workers_with_redis_down", {}, len([x for x in snapshot.workers if x.redis_down])
    yield "workers_with_unknown_routes", {}, sum(bool(x.unknown_routes) for x in snapshot.workers)
    yield "shared_state", {}, int(snapshot.shared)
    yield "overrides", {}, len(snapshot.overrides)


def _in_brief(route: RouteSnapshot) -> Iterator[_Sample]:
    """Without histograms, and without zeros but for the states of a breaker that has opened."""
    has_opened = route.breaker and route.breaker.incident
    for family, labels, value in _route_samples(route):
        if not isinstance(value, Histogram) and (value or (has_opened and "state" in labels)):
            yield family, labels, value


def _route_samples(route: RouteSnapshot) -> Iterator[_Sample]:
    def each(family: str, label: str, values: Mapping[str, int]) -> Iterator[_Sample]:
        return ((family, {label: key}, value) for key, value in values.items())

    # Zeros are exported too: Prometheus cannot see the first rise of a series that was absent.
    refused = sum(route.refusals.values())
    yield from each("requests", "outcome", {**route.outcomes, "refused": refused})
    yield from each("refusals", "reason", route.refusals)
    if route.in_shadow or any(route.shadow_refusals.values()):
        yield from each("shadow_refusals", "reason", route.shadow_refusals)
    yield "in_flight", {}, route.in_flight
    yield "queued", {}, route.queued
    limits = {"configured": route.max_concurrency, "adaptive": route.adaptive_limit}
    if isolation := route.isolation:
        yield "isolated", {"mode": "shadow" if isolation.shadow else "enforce"}, 1
        limits["isolation"] = None if isolation.shadow else isolation.cap
    yield from each("concurrency_limit", "kind", {kind: n for kind, n in limits.items() if n})
    if breaker := route.breaker:
        states = {state: int(state == breaker.state) for state in breaker.transitions}
        yield from each("breaker_state", "state", states)
        yield from each("breaker_transitions", "state", breaker.transitions)
        yield "slow_calls", {}, route.slow_calls
    if mode := _mode_of("cache", route):
        for result in CACHE_RESULTS:
            yield "cache", {"mode": mode, "result": result}, route.cache.get(result, 0)
    if mode := _mode_of("fallback", route):
        yield "error_fallbacks", {"mode": mode}, route.error_fallbacks
    if route.warm_up_share and (mode := _mode_of("warm_up", route)):
        yield "warm_up_share", {"mode": mode}, route.warm_up_share
    if route.forced:
        yield "forced", {"action": route.forced}, 1
    yield "latency_seconds", {}, route.latency
    yield "queueing_seconds", {}, route.queueing_time


def _mode_of(policy: str, route: RouteSnapshot) -> str | None:
    return (
        "enforce" if policy in route.enforced else "shadow" if policy in route.in_shadow else None
    )
