"""Reads a store into a `Snapshot`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from guardrail._breaker.figures import BreakerSnapshot, read_breaker
from guardrail._breaker.records import IncidentRecord, transition_log
from guardrail._cap.figures import read_caps
from guardrail._clients.figures import read_limits
from guardrail._clients.tables import DroppedCounts
from guardrail._config.owner import DEPENDENCY
from guardrail._core.counters import (
    BUCKETS,
    CACHE_RESULTS,
    OUTCOMES,
    REASONS,
    Counters,
    read_counters,
)
from guardrail._core.recent import RecentRefusals, StartRecord, read_recent_refusals
from guardrail._isolation.figures import IsolationSnapshot, read_isolations
from guardrail._pacing import paced
from guardrail._runtime.overrides import Overrides
from guardrail._runtime.route_status import POLICIES, RouteStatus, cap_number
from guardrail._shared.status import WorkerStatus, server_info
from guardrail._shared.store import Store
from guardrail._warm_up.route import read_share
from guardrail.events import BreakerChanged
from guardrail.snapshot import Histogram, RouteSnapshot, Snapshot, WorkerSnapshot

_STALLED_AFTER = 5.0


def take_snapshot(store: Store, now: float) -> Snapshot:
    """Reads a store, for a worker or for the command. It changes nothing."""
    counters, living = read_counters(store), store.living_workers()
    caps, incidents = dict(read_caps(store, living)), dict(store.records(IncidentRecord))
    cap_rules = {cap_number(key): rule for key, (rule, _) in caps.items()}
    routes, isolations = {}, read_isolations(store, living)
    recent = read_recent_refusals(store, now)
    for order, (name, status) in paced(enumerate(store.records(RouteStatus))):
        shape, incident = status.breaker, incidents.get(name)
        breaker = read_breaker(store, now, name, shape, incident) if shape.window else None
        own = counters[name] or [Counters()]
        lately = isolations.get(name), recent.get(name, ())
        routes[name] = _route(status, own, breaker, cap_rules, order, *lately)
        if status.warm_up:
            recovered_at = breaker.recovered_at if breaker else None
            share = read_share(store, now, status.warm_up_number, status.warm_up, recovered_at)
            routes[name] = replace(routes[name], warm_up_share=share)
    served = [route for name, route in routes.items() if not name.startswith(DEPENDENCY)]
    guard_name, address = server_info(store).read()[1] or (None, None)
    return Snapshot(
        name=guard_name,
        address=address,
        shared=store.shared,
        now=now,
        in_flight=sum(route.in_flight for route in served),
        queued=sum(route.queued for route in served),
        workers=tuple(_workers(store, now, living)),
        routes={name: routes[name] for name in sorted(routes)},
        caps=dict(sorted(caps.values(), key=lambda each: each[0])),
        overrides=tuple(Overrides(store).active(now)),
        transitions=tuple(BreakerChanged(**item) for item in transition_log(store).read()[1]),
        dropped_counts={rule: each.count for rule, each in store.records(DroppedCounts)},
        limits=tuple(sorted(read_limits(store, living), key=lambda each: (each.rule, each.allows))),
        started_at=store.record(StartRecord, "").at or None,
    )


def _workers(store: Store, now: float, living: list[int]) -> Iterator[WorkerSnapshot]:
    for index in (each for each in living if not store.workers.table.is_a_task_worker[each]):
        status, pid = store.record(WorkerStatus, str(index)), store.workers.table.pids[index]
        signal, unwell_for = status.signal.decode() or "none", now - (status.well_at or now)
        flags = status.overloaded, status.stale_rules, status.redis_down, status.blind
        stalled_for = unwell_for if unwell_for >= _STALLED_AFTER else 0.0
        yield WorkerSnapshot(pid, signal, *flags, stalled_for, status.unknown_routes.decode())


def _route(
    status: RouteStatus,
    counters: list[Counters],
    breaker: BreakerSnapshot | None,
    cap_rules: Mapping[int, str],
    order: int,
    isolation: IsolationSnapshot | None,
    recent_refusals: tuple[RecentRefusals, ...],
) -> RouteSnapshot:
    def total(name: str) -> int:
        return sum(getattr(each, name) for each in counters)

    def totals(name: str) -> list[int]:
        arrays = [getattr(each, name)[:] for each in counters]
        return [*map(sum, zip(*arrays, strict=True))] if arrays[1:] else arrays[0]

    def named(name: str, names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, totals(name), strict=False))

    queueing = totals("queueing")
    queueing[0] += max(0, total("started") - sum(queueing))  # those whose wait was not measured
    return RouteSnapshot(
        in_flight=sum(map(Counters.in_flight, counters)),
        queued=total("queued"),
        max_concurrency=status.max_concurrency or None,
        adaptive_limit=total("adaptive_limit") or None,
        forced=status.forced.decode() or None,
        breaker=breaker,
        outcomes=named("outcomes", OUTCOMES),
        refusals=named("refusals", REASONS),
        shadow_refusals=named("shadow_refusals", REASONS),
        slow_calls=total("slow_calls"),
        latency=Histogram(BUCKETS, tuple(totals("latency")), total("latency_sum")),
        queueing_time=Histogram(BUCKETS, tuple(queueing), total("queueing_sum")),
        enforced=tuple(compress(POLICIES, status.enforced[:])),
        in_shadow=tuple(compress(POLICIES, status.in_shadow[:])),
        cap_scope="cluster" if status.cap_is_for_all_servers else "server",
        caps=tuple(cap_rules[each] for each in status.caps[:] if each in cap_rules),
        awaiting_response=sum(map(Counters.awaiting_response, counters)),
        order=order,
        isolation=isolation,
        cache=named("cache", CACHE_RESULTS) if any(totals("cache")) else {},
        error_fallbacks=total("error_fallbacks"),
        recent_refusals=recent_refusals,
        client_timeout=status.client_timeout or None,
    )
