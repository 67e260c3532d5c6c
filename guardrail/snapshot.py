"""What `Guard.snapshot()` returns: the live counts and states of a whole server."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

from guardrail._admission.breakers import open_circuit
from guardrail._policies.breaker.circuit import HALF_OPEN, OPEN, STATE_NAMES
from guardrail._policies.cap import CapRecord
from guardrail._routing.overrides import DEPENDENCY, Override
from guardrail._runtime.overrides import Overrides
from guardrail._state.counters import BUCKETS, OUTCOMES, REASONS, Counters, read_counters
from guardrail._state.status import (
    POLICIES,
    DroppedCounts,
    RouteStatus,
    WorkerStatus,
    server_info,
    transition_log,
)
from guardrail._state.store import Store
from guardrail.events import BreakerChanged


@dataclass(frozen=True, slots=True)
class Histogram:
    """`counts[i]` is for the values up to `bounds[i]`, not cumulative. A last one has the rest."""

    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    sum: float

    @property
    def count(self) -> int:
        return sum(self.counts)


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


@dataclass(frozen=True, slots=True)
class RouteSnapshot:
    """A route or a dependency. Its counts are since the server's start."""

    in_flight: int
    queued: int
    max_concurrency: int | None  # the tightest cap that applies
    adaptive_limit: int | None  # the sum over the workers that have one
    forced: str | None  # "open" or "close", by an override
    breaker: BreakerSnapshot | None
    outcomes: Mapping[str, int]  # finished requests
    refusals: Mapping[str, int]  # by reason
    shadow_refusals: Mapping[str, int]  # these ran, so they are among the outcomes too
    slow_calls: int
    latency: Histogram
    queueing_time: Histogram
    enforced: tuple[str, ...] = ()  # of "overload", "breaker", "cap" and "rate_limit"
    in_shadow: tuple[str, ...] = ()  # the same; one can be in both


@dataclass(frozen=True, slots=True)
class CapSnapshot:
    """One rule's cap, over all the routes that share it."""

    limit: int
    in_flight: int
    queued: int


@dataclass(frozen=True, slots=True)
class WorkerSnapshot:
    """A worker that has had a request."""

    pid: int
    signal: str  # "header", "socket", "backlog", "loop_lag" or "none": how it learns a wait
    overloaded: bool
    stale_rules: bool = False  # its rules file cannot be used, so it keeps the last good rules
    redis_down: bool = False  # it has stopped asking Redis, so its rate limits count per host
    blind: bool = False  # it should shed overload, but cannot see the queue in front of it


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A server. Routes appear with their first request, and dependencies as "dependency:NAME"."""

    name: str | None
    address: str | None
    shared: bool
    now: float  # on the guard's clock, like an override's `until`
    in_flight: int
    queued: int
    workers: tuple[WorkerSnapshot, ...]
    routes: Mapping[str, RouteSnapshot]
    caps: Mapping[str, CapSnapshot]  # by rule; "*" is the guard's own
    overrides: tuple[Override, ...]
    transitions: tuple[BreakerChanged, ...]  # the latest, oldest first
    dropped_counts: Mapping[str, int] = field(default_factory=dict)  # clients forgotten, by rule


def take_snapshot(store: Store, now: float) -> Snapshot:
    """Reads a store, for a worker or for the command. It changes nothing."""
    counters, living = read_counters(store), store.living_workers()
    routes = {
        name: _route(store, now, name, status, counters[name])
        for name, status in sorted(store.records(RouteStatus), key=lambda each: each[0])
    }
    served = [route for name, route in routes.items() if not name.startswith(DEPENDENCY)]
    guard_name, address = server_info(store).read()[1] or (None, None)
    return Snapshot(
        name=guard_name,
        address=address,
        shared=store.shared,
        now=now,
        in_flight=sum(route.in_flight for route in served),
        queued=sum(route.queued for route in served),
        workers=tuple(_workers(store, living)),
        routes=routes,
        caps=dict(sorted(_caps(store, living), key=lambda each: each[0])),
        overrides=tuple(Overrides(store).active(now)),
        transitions=tuple(BreakerChanged(**item) for item in transition_log(store).read()[1]),
        dropped_counts={rule: each.count for rule, each in store.records(DroppedCounts)},
    )


def _workers(store: Store, living: list[int]) -> Iterator[WorkerSnapshot]:
    for index in living:
        status, pid = store.record(WorkerStatus, str(index)), store.workers.table.pids[index]
        signal = status.signal.decode() or "none"
        flags = status.overloaded, status.stale_rules, status.redis_down, status.blind
        yield WorkerSnapshot(pid, signal, *flags)


def _caps(store: Store, living: list[int]) -> Iterator[tuple[str, CapSnapshot]]:
    for _, live in store.records(CapRecord):
        if live.limit:
            store.workers.table.forget_departed(cap := CapRecord.from_buffer_copy(live))
            held, waiting = (sum(each[i] for i in living) for each in (cap.held, cap.waiting))
            yield cap.rule.decode(errors="ignore"), CapSnapshot(cap.limit, held, waiting)


def _route(
    store: Store, now: float, name: str, status: RouteStatus, counters: list[Counters]
) -> RouteSnapshot:
    def total(name: str) -> int:
        return sum(getattr(each, name) for each in counters)

    def totals(name: str) -> list[int]:
        arrays = (getattr(each, name)[:] for each in (Counters(), *counters))
        return [sum(column) for column in zip(*arrays, strict=True)]

    def named(name: str, names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, totals(name), strict=False))

    queueing = totals("queueing")
    queueing[0] += max(0, total("started") - sum(queueing))  # those whose wait was not measured
    return RouteSnapshot(
        in_flight=sum(each.in_flight() for each in counters),
        queued=total("queued"),
        max_concurrency=status.max_concurrency or None,
        adaptive_limit=total("adaptive_limit") or None,
        forced=status.forced.decode() or None,
        breaker=_breaker(store, now, name, status) if status.window else None,
        outcomes=named("outcomes", OUTCOMES),
        refusals=named("refusals", REASONS),
        shadow_refusals=named("shadow_refusals", REASONS),
        slow_calls=total("slow_calls"),
        latency=Histogram(BUCKETS, tuple(totals("latency")), total("latency_sum")),
        queueing_time=Histogram(BUCKETS, tuple(queueing), total("queueing_sum")),
        enforced=tuple(compress(POLICIES, status.enforced)),
        in_shadow=tuple(compress(POLICIES, status.tried)),
    )


def _breaker(store: Store, now: float, route: str, status: RouteStatus) -> BreakerSnapshot:
    circuit = open_circuit(store, route, status, as_a_copy=True)
    calls, failures, slow, _ = circuit.totals(now)
    state, retry_in = circuit.record.state, circuit.cool_down_left(now)
    if state == OPEN and not retry_in:
        state = HALF_OPEN
    transitions = dict(zip(STATE_NAMES, circuit.record.entered, strict=True))
    flags = status.breaker_is_shadow, bool(circuit.record.culprit)
    return BreakerSnapshot(STATE_NAMES[state], retry_in, calls, failures, slow, transitions, *flags)
