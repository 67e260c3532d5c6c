"""Puts a route's breaker together from a store's records, and logs its transitions there."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from guardrail._config.breaker import Breaker
from guardrail._policies.breaker.circuit import Circuit, CircuitRecord, Transition
from guardrail._policies.breaker.slow_calls import SlowCallRecord, SlowCallTracker
from guardrail._policies.breaker.window import CountWindow, TimeWindow, Window, WindowRecord
from guardrail._state.status import RouteStatus, transition_log
from guardrail._state.store import R, Store
from guardrail.events import BreakerChanged

_TRANSITIONS_KEPT = 50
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
    log = transition_log(store)
    with store.lock, suppress(ValueError):  # an entry that does not fit is left out
        log.append(asdict(event), keep=_TRANSITIONS_KEPT)
    return event
