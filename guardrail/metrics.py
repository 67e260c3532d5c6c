"""Prometheus metrics. They come from snapshots, so any worker gives the whole server's totals.

`Guard(metrics_path="/metrics")` serves them. An app with an endpoint of its own calls `register`.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, count
from weakref import WeakKeyDictionary, WeakValueDictionary

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

from guardrail._pacing import paced
from guardrail._samples import FAMILIES, Labels, samples
from guardrail.guard import Guard
from guardrail.snapshot import Histogram

__all__ = ["GuardCollector", "register"]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class GuardCollector(Collector):
    """Exports guards for as long as they live. One registry takes one such collector.

    The `guard` label is a guard's name. Namesakes and further unnamed guards get "#2" and so on.
    """

    def __init__(self, *guards: Guard) -> None:
        self._guards = WeakValueDictionary[str, Guard]()
        self._lock = threading.Lock()
        for guard in guards:
            self.add(guard)

    def add(self, guard: Guard) -> None:
        """Adding a guard again changes nothing."""
        label = name = guard._runtime.settings.name or ""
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
        return _families(guards)


_collectors = WeakKeyDictionary[CollectorRegistry, GuardCollector]()


def register(guard: Guard, registry: CollectorRegistry = REGISTRY) -> None:
    """Adds a guard's metrics to a registry, beside those of any other guard."""
    if registry not in _collectors:
        registry.register(collector := GuardCollector())
        _collectors[registry] = collector
    _collectors[registry].add(guard)


def exposition(guard: Guard) -> bytes:
    registry = CollectorRegistry()
    registry.register(GuardCollector(guard))
    return generate_latest(registry)


class _PacedSamples(list[Sample]):
    """prometheus-client turns them into text in one go, which would hold requests up."""

    def __iter__(self) -> Iterator[Sample]:
        return paced(super().__iter__())


def _empty_families() -> dict[str, Metric]:
    return {
        name: Metric(f"guardrail_{name}", text, kind) for name, (kind, text) in FAMILIES.items()
    }


def _families(guards: Mapping[str, Guard]) -> list[Metric]:
    families = _empty_families()
    for label, guard in guards.items():
        own = {"guard": label} if label else {}
        detailed_routes = guard._runtime.settings.metrics_detailed_routes
        for name, labels, value in samples(guard.snapshot(), detailed_routes):
            _add(families[name], own | labels, value)
    for family in families.values():
        family.samples = _PacedSamples(family.samples)
    return [family for family in families.values() if family.samples]


def _add(family: Metric, labels: Labels, value: float | Histogram) -> None:
    name = family.name
    if not isinstance(value, Histogram):
        family.add_sample(f"{name}_total" if family.type == "counter" else name, labels, value)
        return
    bounds = (*map(floatToGoString, value.bounds), "+Inf")
    for bound, so_far in zip(bounds, accumulate(value.counts), strict=True):
        family.add_sample(f"{name}_bucket", labels | {"le": bound}, so_far)
    family.add_sample(f"{name}_count", labels, value.count)
    family.add_sample(f"{name}_sum", labels, value.sum)
