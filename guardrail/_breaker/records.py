"""Puts a route's breaker together from a store's records, and logs its transitions there."""

import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import Structure, c_bool, c_char, c_double, c_int32, c_int64
from dataclasses import asdict

from guardrail._breaker.circuit import Circuit, CircuitRecord, Transition
from guardrail._breaker.history import History
from guardrail._breaker.settings import Breaker
from guardrail._breaker.slow_calls import SlowCallRecord, SlowCallTracker
from guardrail._breaker.window import CountWindow, TimeWindow, Window, WindowRecord
from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import R, Store
from guardrail.events import BreakerChanged

_TRANSITIONS_KEPT = 50
_SAME_INCIDENT_WITHIN = 60.0  # seconds for which the breaker was closed
_ANY_BREAKER = Breaker.model_construct()


class BreakerShape(Structure):
    """The settings by which any process finds a route's breaker among the records."""

    _fields_ = [
        ("window", c_double),  # 0: the route has no breaker
        ("window_calls", c_int32),
        ("reaches_for", c_int64),  # the calls that its window reaches back for, if it does
        ("tracks_slow_calls", c_bool),
        ("is_shadow", c_bool),
        ("is_for_all_servers", c_bool),
    ]

    @classmethod
    def of(cls, config: Breaker, is_shadow: bool) -> "BreakerShape":
        reaches_for = config.min_calls if config.reaches_back else 0
        tracks_slow_calls = bool(config.slow_call_duration)
        flags = tracks_slow_calls, is_shadow, config.scope == "cluster"
        return cls(config.window, config.window_calls or 0, reaches_for, *flags)


class IncidentRecord(Structure):
    """Since when a route's breaker has been opening, and why it first did."""

    _fields_ = [
        ("began_at", c_double),  # Unix time, like the next
        ("closed_at", c_double),  # 0 while it is not closed
        ("openings", c_int64),
        ("cause", c_char * 24),
        ("calls", c_int64),
        ("failures", c_int64),
        ("slow_calls", c_int64),
    ]


def breaker_name(route: str, is_shadow: bool) -> str:
    return f"shadow {route}" if is_shadow else route


def transition_log(store: Store) -> SharedJson:
    """Returns the breakers' latest changes of state, oldest first."""
    return SharedJson(store, "transitions")


def open_circuit(
    store: Store,
    route: str,
    shape: BreakerShape,
    config: Breaker = _ANY_BREAKER,
    on_transition: Callable[[Transition], None] = lambda transition: None,
    cap: int | None = None,
    as_a_copy: bool = False,
) -> Circuit:
    """Returns a route's breaker. Whoever only closes or reads it needs no `config` or `cap`."""

    def record(kind: type[R], name: str) -> R:
        live = store.record(kind, name)
        with store.lock:
            return kind.from_buffer_copy(live) if as_a_copy else live

    route = breaker_name(route, shape.is_shadow)
    # A window of another shape is another record, so a reload never misreads the old one.
    window: Window
    if calls := shape.window_calls:
        name = f"{calls}calls {route}"
        window = CountWindow(record(WindowRecord, name), store.buffer("WindowRing", name, calls))
    else:
        name, history = f"{shape.window!r}s {route}", None
        if calls := shape.reaches_for:
            buffer = store.buffer("WindowHistory", f"{calls}calls {route}", History.size(calls))
            with store.lock:
                history = History(memoryview(bytearray(buffer)) if as_a_copy else buffer, calls)
        window = TimeWindow(record(WindowRecord, name), shape.window, history)
    workers, slow_calls = store.workers, None
    if shape.tracks_slow_calls:
        slow_calls = SlowCallTracker(record(SlowCallRecord, route), workers.index)
    circuit = Circuit(
        config, record(CircuitRecord, route), window, on_transition, workers, slow_calls, cap
    )
    with store.lock:
        circuit.forget_departed()
    return circuit


def log_transition(
    store: Store, route: str, is_shadow: bool, transition: Transition
) -> BreakerChanged:
    """Adds a change to the recent transitions that snapshots show, and returns its event."""
    event = BreakerChanged(route, at=time.time(), shadow=is_shadow, **transition._asdict())
    log, incident = transition_log(store), store.record(IncidentRecord, route)
    with store.lock, suppress(ValueError):  # an entry that does not fit is left out
        _note(incident, event)
        log.append(asdict(event), keep=_TRANSITIONS_KEPT)
    return event


def close_circuit(
    store: Store, route: str, shape: BreakerShape, now: float
) -> list[BreakerChanged]:
    """Closes a route's breaker by hand, and returns the event if it was not closed."""
    transitions: list[Transition] = []
    circuit = open_circuit(store, route, shape, on_transition=transitions.append)
    with store.lock:
        circuit.close(now, "manual")
    return [log_transition(store, route, shape.is_shadow, each) for each in transitions]


def _note(incident: IncidentRecord, change: BreakerChanged) -> None:
    """Records how an incident began, as a breaker that flaps soon fills the log of transitions."""
    is_over = not incident.began_at or 0 < incident.closed_at < change.at - _SAME_INCIDENT_WITHIN
    if change.new == "open" and is_over:
        incident.began_at, incident.cause, incident.openings = change.at, change.cause.encode(), 0
        incident.calls, incident.failures = change.calls, change.failures
        incident.slow_calls = change.slow_calls
    incident.openings += change.new == "open"
    incident.closed_at = change.at if change.new == "closed" else 0.0
