"""Puts a route's breaker together from a store's records, and logs its transitions there."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from guardrail._breaker.circuit import Circuit, CircuitRecord, Transition
from guardrail._breaker.settings import Breaker
from guardrail._breaker.slow_calls import SlowCallRecord, SlowCallTracker
from guardrail._breaker.window import CountWindow, TimeWindow, Window, WindowRecord
from guardrail._shared.status import IncidentRecord, RouteStatus, transition_log
from guardrail._shared.store import R, Store
from guardrail.events import BreakerChanged

_TRANSITIONS_KEPT = 50
_SAME_INCIDENT_WITHIN = 60.0  # seconds for which the breaker was closed
_ANY_BREAKER = Breaker.model_construct()


def open_circuit(
    store: Store,
    route: str,
    status: RouteStatus,
    config: Breaker = _ANY_BREAKER,
    on_transition: Callable[[Transition], None] = lambda transition: None,
    as_a_copy: bool = False,
) -> Circuit:
    """A route's breaker. Whoever only closes or reads it needs no `config`."""

    def record(kind: type[R], name: str) -> R:
        live = store.record(kind, name)
        with store.lock:
            return kind.from_buffer_copy(live) if as_a_copy else live

    route = f"shadow {route}" if status.breaker_is_shadow else route
    # A window of another shape is another record, so a reload never misreads the old one.
    window: Window
    if calls := status.window_calls:
        name = f"{calls}calls {route}"
        window = CountWindow(record(WindowRecord, name), store.buffer("WindowRing", name, calls))
    else:
        window = TimeWindow(record(WindowRecord, f"{status.window!r}s {route}"), status.window)
    workers, slow_calls = store.workers, None
    if status.tracks_slow_calls:
        slow_calls = SlowCallTracker(record(SlowCallRecord, route), workers.index)
    cap = status.max_concurrency or None
    circuit = Circuit(
        config, record(CircuitRecord, route), window, on_transition, workers, slow_calls, cap
    )
    with store.lock:
        circuit.forget_departed()
    return circuit


def log_transition(
    store: Store, route: str, is_shadow: bool, transition: Transition
) -> BreakerChanged:
    """Adds it to the recent transitions that snapshots show, and returns its event."""
    event = BreakerChanged(route, at=time.time(), shadow=is_shadow, **transition._asdict())
    log, incident = transition_log(store), store.record(IncidentRecord, route)
    with store.lock, suppress(ValueError):  # an entry that does not fit is left out
        _note(incident, event)
        log.append(asdict(event), keep=_TRANSITIONS_KEPT)
    return event


def _note(incident: IncidentRecord, change: BreakerChanged) -> None:
    """The log of transitions is short, and a breaker that flaps soon fills it."""
    is_over = not incident.began_at or 0 < incident.closed_at < change.at - _SAME_INCIDENT_WITHIN
    if change.new == "open" and is_over:
        incident.began_at, incident.cause, incident.openings = change.at, change.cause.encode(), 0
        incident.calls, incident.failures = change.calls, change.failures
        incident.slow_calls = change.slow_calls
    incident.openings += change.new == "open"
    incident.closed_at = change.at if change.new == "closed" else 0.0
