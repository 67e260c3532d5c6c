"""Reads a store into a `Snapshot`."""

from collections.abc import Iterator, Sequence
from itertools import compress

from guardrail._admission.breakers import open_circuit
from guardrail._policies.breaker.circuit import HALF_OPEN, OPEN, STATE_NAMES
from guardrail._policies.cap import CapRecord
from guardrail._routing.overrides import DEPENDENCY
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
from guardrail.snapshot import (
    BreakerSnapshot,
    CapSnapshot,
    Histogram,
    RouteSnapshot,
    Snapshot,
    WorkerSnapshot,
)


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
            counts = cap.held, cap.waiting, cap.awaiting_redis
            held, waiting, in_redis = (sum(each[i] for i in living) for each in counts)
            scope = "cluster" if cap.is_for_all_hosts else "server"
            snapshot = CapSnapshot(cap.limit, max(0, held - in_redis), waiting + in_redis, scope)
            yield cap.rule.decode(errors="ignore"), snapshot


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
        cap_scope="cluster" if status.cap_is_for_all_hosts else "server",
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
