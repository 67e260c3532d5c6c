"""Puts a breaker together from its records, for a worker or for an observer."""

from collections.abc import Callable

from guardrail._config.breaker import Breaker
from guardrail._policies.breaker.circuit import Change, Circuit, CircuitRecord
from guardrail._policies.breaker.slow_calls import Unanswered, UnansweredRecord
from guardrail._policies.breaker.window import CountWindow, TimeWindow, Window, WindowRecord
from guardrail._state.status import RouteNotice
from guardrail._state.store import Store


def window_of(store: Store, route: str, notice: RouteNotice) -> Window:
    """A window of another shape is another record, so a reload never misreads the old one."""
    name = f"{notice.window_shape} {route}"
    record = store.record(WindowRecord, name)
    if notice.window_calls:
        return CountWindow(record, store.buffer("WindowRing", name, notice.window_calls))
    return TimeWindow(record, notice.window, store.crew)


def circuit_of(
    store: Store,
    route: str,
    notice: RouteNotice,
    config: Breaker,
    on_change: Callable[[Change], None],
) -> Circuit:
    row = store.crew.row
    unanswered = None
    if notice.watches_slow_calls:
        unanswered = Unanswered(store.record(UnansweredRecord, route), row)
    record, window = store.record(CircuitRecord, route), window_of(store, route, notice)
    cap = notice.max_concurrency or None
    return Circuit(config, record, window, unanswered, row, cap, on_change)
