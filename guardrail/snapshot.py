"""The live figures of a whole server, read from its store by a worker or by an observer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from ctypes import Structure, c_bool
from dataclasses import dataclass

from guardrail._policies.breaker.circuit import HALF_OPEN, OPEN, STATE_NAMES, CircuitRecord
from guardrail._policies.breaker.slow_calls import UnansweredRecord
from guardrail._policies.cap import SlotRecord
from guardrail._runtime.overrides import DEPENDENCY, Override, Overrides
from guardrail._state.circuits import window_of
from guardrail._state.counters import BUCKETS, OUTCOMES, REASONS, Tally
from guardrail._state.status import ABOUT, TRANSITIONS, Board, RouteNotice, WorkerNotice
from guardrail._state.store import Store
from guardrail.events import BreakerChanged


class RulesNotice(Structure):
    """Named for a worker's row."""

    _fields_ = [("stale", c_bool)]


class RedisNotice(Structure):
    """Named for a worker's row."""

    _fields_ = [("down", c_bool)]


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
    state: str  # "closed", "open" or "half_open"
    retry_in: float  # seconds of cool-down left
    calls: int  # in the window, with those that hang now
    failures: int
    slow_calls: int
    transitions: Mapping[str, int]  # how often each state was entered


@dataclass(frozen=True, slots=True)
class RouteSnapshot:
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


@dataclass(frozen=True, slots=True)
class CapSnapshot:
    limit: int
    in_flight: int
    queued: int


@dataclass(frozen=True, slots=True)
class WorkerSnapshot:
    pid: int
    signal: str  # "header", "socket", "loop_lag" or "none": how it learns a request's wait
    overloaded: bool
    stale_rules: bool = False  # its rules file cannot be used, so it keeps the last good rules
    redis_down: bool = False  # it has stopped asking Redis, so its rate limits count per host


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Routes appear with their first request, and dependencies as "dependency:NAME"."""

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


def take_snapshot(store: Store, now: float) -> Snapshot:
    """Takes no lock that a request needs, so it answers while the server is drowning."""
    lived = store.living_rows()
    copies = [(name, Tally.from_buffer_copy(live)) for name, live in store.records(Tally)]
    living = store.living_rows()
    tallies = defaultdict[str, list[Tally]](list)
    for name, tally in copies:
        row, _, route = name.partition(" ")
        # Giving up on a worker that came or went meanwhile would make a counter fall back later.
        if int(row) not in lived and int(row) not in living:
            tally.abandon()
        tallies[route].append(tally)
    routes = {
        name: _route(store, now, name, notice, tallies[name])
        for name, notice in sorted(store.records(RouteNotice), key=lambda each: each[0])
    }
    served = [route for name, route in routes.items() if not name.startswith(DEPENDENCY)]
    guard_name, address = Board(store, ABOUT).read() or (None, None)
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
        transitions=tuple(BreakerChanged(**item) for item in Board(store, TRANSITIONS).read()),
    )


def _workers(store: Store, living: list[int]) -> Iterable[WorkerSnapshot]:
    # Asking for a record by name would wait to create that of a worker that is just joining.
    notices, rules = dict(store.records(WorkerNotice)), dict(store.records(RulesNotice))
    redis = dict(store.records(RedisNotice))
    for row in living:
        notice = notices.get(str(row), WorkerNotice())
        stale = rules.get(str(row), RulesNotice()).stale
        signal = notice.signal.decode() or "none"
        down = redis.get(str(row), RedisNotice()).down
        yield WorkerSnapshot(store.crew.roster.pids[row], signal, notice.overloaded, stale, down)


def _caps(store: Store, living: list[int]) -> Iterable[tuple[str, CapSnapshot]]:
    for _, record in store.records(SlotRecord):
        if record.limit:
            held, waiting = (sum(t[row] for row in living) for t in (record.held, record.waiting))
            yield record.rule.decode(errors="ignore"), CapSnapshot(record.limit, held, waiting)


def _route(
    store: Store, now: float, name: str, notice: RouteNotice, tallies: list[Tally]
) -> RouteSnapshot:
    def total(field: str) -> int:
        return sum(getattr(tally, field) for tally in tallies)

    def totals(field: str, columns: Sequence[object]) -> list[int]:
        rows = ([0] * len(columns), *(getattr(tally, field)[:] for tally in tallies))
        return [sum(column) for column in zip(*rows, strict=True)]

    def named(field: str, names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, totals(field, names), strict=True))

    latency, queueing = (totals(field, (*BUCKETS, None)) for field in ("latency", "queueing"))
    queueing[0] += max(0, total("started") - sum(queueing))
    return RouteSnapshot(
        in_flight=sum(tally.in_flight() for tally in tallies),
        queued=total("queued"),
        max_concurrency=notice.max_concurrency or None,
        adaptive_limit=total("adaptive_limit") or None,
        forced=notice.forced.decode() or None,
        breaker=_breaker(store, now, name, notice) if notice.window else None,
        outcomes=named("outcomes", OUTCOMES),
        refusals=named("refusals", REASONS),
        shadow_refusals=named("shadow_refusals", REASONS),
        slow_calls=total("slow_calls"),
        latency=Histogram(BUCKETS, tuple(latency), total("latency_sum")),
        queueing_time=Histogram(BUCKETS, tuple(queueing), total("queueing_sum")),
    )


def _breaker(store: Store, now: float, route: str, notice: RouteNotice) -> BreakerSnapshot:
    record = store.record(CircuitRecord, route)
    calls, failures, slow = window_of(store, route, notice).totals(now)
    hung = store.record(UnansweredRecord, route).overdue_at(now) if notice.watches_slow_calls else 0
    state, retry_in = record.state, 0.0
    if state == OPEN and not (retry_in := max(0.0, record.open_until - now)):
        state = HALF_OPEN
    transitions = dict(zip(STATE_NAMES, record.entered, strict=True))
    return BreakerSnapshot(
        STATE_NAMES[state], retry_in, calls + hung, failures, slow + hung, transitions
    )
