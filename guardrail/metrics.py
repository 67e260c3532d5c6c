"""Prometheus metrics. They come from snapshots, so any worker gives the whole server's totals.

`Guard(metrics_path="/metrics")` serves them. An app with an endpoint of its own calls `register`.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, count
from typing import Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from guardrail._routing.overrides import DEPENDENCY
from guardrail.snapshot import Histogram, RouteSnapshot, Snapshot

__all__ = ["GuardCollector", "register"]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Dependencies have these under names of their own, so that a sum over routes holds only requests.
_BY_ROUTE = {
    "requests": ("counter", "Calls that have ended, each once, by outcome."),
    "refusals": ("counter", "Refused calls, by reason."),
    "shadow_refusals": ("counter", "Calls that ran in shadow mode and would have been refused."),
    "slow_calls": ("counter", "Calls that took longer than the breaker's slow_call_duration."),
    "in_flight": ("gauge", "Calls that are running."),
    "queued": ("gauge", "Calls that wait for a slot."),
    "concurrency_limit": ("gauge", "The tightest configured cap, and the adaptive limit if any."),
    "breaker_state": ("gauge", "1 for the state that the breaker is in, and 0 for the others."),
    "breaker_transitions": ("counter", "How often the breaker has entered each state."),
    "forced": ("gauge", "1 while an override holds the breaker open or closed."),
    "latency_seconds": ("histogram", "Time from admission to the start of the answer."),
    "queueing_seconds": ("histogram", "Time that calls waited before they were admitted."),
}
_FAMILIES = {
    **_BY_ROUTE,
    **{f"dependency_{name}": family for name, family in _BY_ROUTE.items()},
    "cap_limit": ("gauge", "A rule's max_concurrency."),
    "cap_in_flight": ("gauge", "Slots of a rule's cap that are taken, by all its routes."),
    "cap_queued": ("gauge", "Calls that wait for a slot of a rule's cap."),
    "dropped_counts": ("counter", "Clients that a rule's rate limits forgot, for lack of room."),
    "workers": ("gauge", "Workers that these metrics cover."),
    "workers_overloaded": ("gauge", "Workers that are shedding overload."),
    "workers_blind": ("gauge", "Workers that cannot see the queue in front of them."),
    "workers_with_stale_rules": ("gauge", "Workers that cannot use their rules file as it is now."),
    "workers_with_redis_down": ("gauge", "Workers that cannot use Redis, and count per host."),
    "shared_state": ("gauge", "1 if workers count together, and 0 if this one counts alone."),
    "overrides": ("gauge", "Manual overrides in force."),
}

_Labels = dict[str, str]
_Sample = tuple[str, _Labels, float | Histogram]


class _Guard(Protocol):
    def snapshot(self) -> Snapshot: ...


class GuardCollector(Collector):
    """Exports guards for as long as they live. One registry takes one such collector.

    The `guard` label is a guard's name. Namesakes and further unnamed guards get "#2" and so on.
    """

    def __init__(self, *guards: _Guard) -> None:
        self._guards = WeakValueDictionary[str, _Guard]()
        self._lock = threading.Lock()
        for guard in guards:
            self.add(guard)

    def add(self, guard: _Guard) -> None:
        """Adding a guard again changes nothing."""
        label = name = guard.snapshot().name or ""
        numbers = count(2)
        with self._lock:
            if guard not in self._guards.values():
                while self._guards.setdefault(label, guard) is not guard:
                    label = f"{name}#{next(numbers)}"

    def describe(self) -> Iterable[Metric]:
        return _empty_families().values()

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            guards = dict(self._guards)
        return _families({label: guard.snapshot() for label, guard in guards.items()})


_collectors = WeakKeyDictionary[CollectorRegistry, GuardCollector]()


def register(guard: _Guard, registry: CollectorRegistry = REGISTRY) -> None:
    """Adds a guard's metrics to a registry, beside those of any other guard."""
    if registry not in _collectors:
        registry.register(collector := GuardCollector())
        _collectors[registry] = collector
    _collectors[registry].add(guard)


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterable[Metric]:
        return _families({self._snapshot.name or "": self._snapshot})


def exposition(snapshot: Snapshot) -> bytes:
    registry = CollectorRegistry()
    registry.register(_SnapshotCollector(snapshot))
    return generate_latest(registry)


def _empty_families() -> dict[str, Metric]:
    return {
        name: Metric(f"guardrail_{name}", text, kind) for name, (kind, text) in _FAMILIES.items()
    }


def _families(snapshots: Mapping[str, Snapshot]) -> list[Metric]:
    families = _empty_families()
    for label, snapshot in snapshots.items():
        guard = {"guard": label} if label else {}
        for name, labels, value in _samples(snapshot):
            _add(families[name], guard | labels, value)
    return [family for family in families.values() if family.samples]


def _add(family: Metric, labels: _Labels, value: float | Histogram) -> None:
    name = family.name
    if not isinstance(value, Histogram):
        family.add_sample(f"{name}_total" if family.type == "counter" else name, labels, value)
        return
    bounds = (*map(floatToGoString, value.bounds), "+Inf")
    for bound, so_far in zip(bounds, accumulate(value.counts), strict=True):
        family.add_sample(f"{name}_bucket", labels | {"le": bound}, so_far)
    family.add_sample(f"{name}_count", labels, value.count)
    family.add_sample(f"{name}_sum", labels, value.sum)


def _samples(snapshot: Snapshot) -> Iterator[_Sample]:
    for name, route in snapshot.routes.items():
        prefix, owner = "", {"route": name}
        if name.startswith(DEPENDENCY):
            prefix, owner = "dependency_", {"dependency": name.removeprefix(DEPENDENCY)}
        for family, labels, value in _route_samples(route):
            yield prefix + family, owner | labels, value
    for rule, cap in snapshot.caps.items():
        yield "cap_limit", {"rule": rule}, cap.limit
        yield "cap_in_flight", {"rule": rule}, cap.in_flight
        yield "cap_queued", {"rule": rule}, cap.queued
    for rule, dropped in snapshot.dropped_counts.items():
        yield "dropped_counts", {"rule": rule}, dropped
    yield "workers", {}, len(snapshot.workers)
    yield "workers_overloaded", {}, sum(worker.overloaded for worker in snapshot.workers)
    yield "workers_blind", {}, sum(worker.blind for worker in snapshot.workers)
    yield "workers_with_stale_rules", {}, sum(worker.stale_rules for worker in snapshot.workers)
    yield "workers_with_redis_down", {}, sum(worker.redis_down for worker in snapshot.workers)
    yield "shared_state", {}, int(snapshot.shared)
    yield "overrides", {}, len(snapshot.overrides)


def _route_samples(route: RouteSnapshot) -> Iterator[_Sample]:
    def each(family: str, label: str, values: Mapping[str, int]) -> Iterator[_Sample]:
        return ((family, {label: key}, value) for key, value in values.items())

    # Zeros are exported too: Prometheus cannot see the first rise of a series that was absent.
    refused = sum(route.refusals.values())
    yield from each("requests", "outcome", {**route.outcomes, "refused": refused})
    yield from each("refusals", "reason", route.refusals)
    yield from each("shadow_refusals", "reason", route.shadow_refusals)
    yield "in_flight", {}, route.in_flight
    yield "queued", {}, route.queued
    limits = {"configured": route.max_concurrency, "adaptive": route.adaptive_limit}
    yield from each("concurrency_limit", "kind", {kind: n for kind, n in limits.items() if n})
    if breaker := route.breaker:
        states = {state: int(state == breaker.state) for state in breaker.transitions}
        yield from each("breaker_state", "state", states)
        yield from each("breaker_transitions", "state", breaker.transitions)
        yield "slow_calls", {}, route.slow_calls
    if route.forced:
        yield "forced", {"action": route.forced}, 1
    yield "latency_seconds", {}, route.latency
    yield "queueing_seconds", {}, route.queueing_time
