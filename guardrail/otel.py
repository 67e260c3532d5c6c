"""OpenTelemetry: `instrument(guard)` exports its metrics, and annotates each request's span.

Each worker reports the requests that it has served. One worker reports what is the whole server's,
so that a sum over all workers counts everything once.
"""

import weakref
from collections.abc import Iterable
from ctypes import Structure, c_uint32
from functools import partial
from importlib.metadata import version

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError("opentelemetry-api is missing; add guardrail's otel extra") from error

from guardrail._core.counters import BUCKETS
from guardrail._runtime.runtime import Runtime
from guardrail._samples import FAMILIES, owner_of, samples
from guardrail.guard import Guard
from guardrail.snapshot import Histogram

__all__ = ["instrument"]

_BY_EACH_WORKER = "requests", "refusals", "shadow_refusals", "latency_seconds", "queueing_seconds"


def instrument(guard: Guard, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Without a provider, it uses the global one. Calling it again changes nothing."""
    runtime = guard._runtime
    if runtime.reporter.observer is None:
        provider = meter_provider or metrics.get_meter_provider()
        # Instruments of one name in one scope are the same, so each guard needs its own scope.
        scope = ".".join(filter(None, ("guardrail", runtime.settings.name)))
        meter = provider.get_meter(scope, version("guardrail-middleware"))
        own = {"guard": name} if (name := runtime.settings.name) else {}
        runtime.reporter.observer = _Requests(meter, own)
        runtime.rebind()
        _ServerState(guard, own).export(meter)


def _described(family: str) -> tuple[str, str, str]:
    """Its name, unit and description. Prometheus turns them into those of `guardrail.metrics`."""
    name = family.removesuffix("_seconds")
    unit = "s" if name != family else ""
    return f"guardrail.{name}", unit, FAMILIES[family][1]


class _Requests:
    """The `Observer` of one worker's requests and calls."""

    def __init__(self, meter: metrics.Meter, own: dict[str, str]) -> None:
        self._own = own
        self._counters, self._histograms = {}, {}
        for family in (prefix + each for prefix in ("", "dependency_") for each in _BY_EACH_WORKER):
            if FAMILIES[family][0] == "counter":
                self._counters[family] = meter.create_counter(*_described(family))
            else:
                self._histograms[family] = meter.create_histogram(
                    *_described(family), explicit_bucket_boundaries_advisory=BUCKETS
                )

    def admitted(self, route: str, waited: float) -> None:
        prefix, labels = owner_of(route)
        self._histograms[f"{prefix}queueing_seconds"].record(waited, self._own | labels)
        self.annotate(route, waited)

    def refused(self, route: str, reason: str, is_shadow: bool, waited: float | None) -> None:
        prefix, labels = owner_of(route)
        family = "shadow_refusals" if is_shadow else "refusals"
        self._counters[prefix + family].add(1, self._own | labels | {"reason": reason})
        if not is_shadow:
            self.ended(route, "refused", None)
        self.annotate(route, waited, **{"shadow_reason" if is_shadow else "reason": reason})

    def ended(self, route: str, outcome: str | None, latency: float | None) -> None:
        prefix, labels = owner_of(route)
        if outcome:
            self._counters[f"{prefix}requests"].add(1, self._own | labels | {"outcome": outcome})
        if latency is not None:
            self._histograms[f"{prefix}latency_seconds"].record(latency, self._own | labels)

    def annotate(self, route: str, waited: float | None, **facts: str) -> None:
        """A request's span gets a dependency's facts only if that refuses a call."""
        span, (is_a_dependency, labels) = trace.get_current_span(), owner_of(route)
        if not span.is_recording() or (is_a_dependency and not facts):
            return
        scope = "guardrail.dependency." if is_a_dependency else "guardrail."
        attributes: dict[str, str | float] = {**facts}
        attributes["name" if is_a_dependency else "route"] = next(iter(labels.values()))
        attributes |= {} if waited is None else {"queueing_time": waited}
        span.set_attributes({scope + name: value for name, value in attributes.items()})


class _Exporter(Structure):
    """The id of the worker that reports the server's state."""

    _fields_ = [("worker", c_uint32)]


class _ServerState:
    def __init__(self, guard: Guard, own: dict[str, str]) -> None:
        self._guard, self._own = weakref.ref(guard), own
        self._by_family: dict[str, list[metrics.Observation]] = {}
        self._counted_before: dict[object, float] | None = {}  # by an earlier exporter

    def export(self, meter: metrics.Meter) -> None:
        for family, (kind, _) in FAMILIES.items():
            name, unit, description = _described(family)
            callbacks = [partial(self._observe, family)]
            if family.removeprefix("dependency_") in _BY_EACH_WORKER:
                continue
            if kind == "counter":
                meter.create_observable_counter(name, callbacks, unit, description)
            else:
                meter.create_observable_gauge(name, callbacks, unit, description)

    def _observe(self, family: str, options: object) -> Iterable[metrics.Observation]:
        """The callbacks of one collection share a snapshot. A repeated one starts the next."""
        if family not in self._by_family:
            self._by_family = self._read()
        return self._by_family.pop(family, ())

    def _read(self) -> dict[str, list[metrics.Observation]]:
        found: dict[str, list[metrics.Observation]] = {family: [] for family in FAMILIES}
        guard = self._guard()
        if not (guard and self._is_exporter(guard._runtime)):
            return found
        takes_over, before = self._counted_before is None, self._counted_before or {}
        detailed = guard._runtime.settings.metrics_detailed_routes
        for family, labels, value in samples(guard.snapshot(), detailed):
            if not isinstance(value, Histogram):
                series = family, *labels.items()
                if takes_over and FAMILIES[family][0] == "counter":
                    before[series] = value
                observation = metrics.Observation(value - before.get(series, 0), self._own | labels)
                found[family].append(observation)
        self._counted_before = before
        return found

    def _is_exporter(self, runtime: Runtime) -> bool:
        """A process that has had no request, such as gunicorn's master, knows nothing."""
        if not runtime.apps():
            return False
        store = runtime.store
        record, table = store.record(_Exporter, ""), store.workers.table
        own_id = table.changed_at[store.workers.index]
        with store.lock:
            if not record.worker or record.worker not in table.changed_at[: table.size]:
                self._counted_before = None if record.worker else {}
                record.worker = own_id
            return bool(record.worker == own_id)
