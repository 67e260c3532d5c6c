"""What snapshots show of a breaker."""

from collections.abc import Mapping
from dataclasses import dataclass

from guardrail._breaker.circuit import HALF_OPEN, OPEN, STATE_NAMES
from guardrail._breaker.records import BreakerShape, IncidentRecord, open_circuit
from guardrail._shared.store import Store


@dataclass(frozen=True, slots=True)
class Incident:
    """A breaker's latest run of openings, with what first opened it. A closed minute ends one."""

    began_at: float  # Unix time, like the next
    closed_at: float | None
    openings: int
    cause: str
    calls: int
    failures: int
    slow_calls: int


@dataclass(frozen=True, slots=True)
class BreakerSnapshot:
    """A breaker's state, and what its window holds."""

    state: str  # "closed", "open" or "half_open"
    retry_in: float  # seconds of cool-down left
    calls: int  # in the window, with those that hang now
    failures: int
    slow_calls: int
    transitions: Mapping[str, int]  # how often each state was entered
    shadow: bool = False  # it is in shadow mode, and refuses nothing
    one_client: bool = False  # it refuses only the one client whose calls failed
    incident: Incident | None = None
    scope: str = "server"  # or "cluster", if all servers open and close together
    recovered_at: float | None = None  # on the guard's clock: when it last closed for all


def read_breaker(
    store: Store, now: float, route: str, shape: BreakerShape, record: IncidentRecord | None
) -> BreakerSnapshot:
    circuit = open_circuit(store, route, shape, as_a_copy=True)
    calls, failures, slow, _ = circuit.totals(now)
    state, retry_in = circuit.record.state, circuit.cool_down_left(now)
    if state == OPEN and not retry_in:
        state = HALF_OPEN
    transitions = dict(zip(STATE_NAMES, circuit.record.entered, strict=True))
    incident = None
    if record and record.began_at:
        first = record.cause.decode(), record.calls, record.failures, record.slow_calls
        incident = Incident(record.began_at, record.closed_at or None, record.openings, *first)
    scope = "cluster" if shape.is_for_all_servers else "server"
    one_client = bool(circuit.record.culprit)
    details = transitions, shape.is_shadow, one_client, incident, scope, circuit.recovered_at()
    return BreakerSnapshot(STATE_NAMES[state], retry_in, calls, failures, slow, *details)
