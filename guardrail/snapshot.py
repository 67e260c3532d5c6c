"""What `Guard.snapshot()` returns: the live counts and states of a whole server."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from guardrail._breaker.figures import BreakerSnapshot, Incident
from guardrail._cap.figures import CapSnapshot
from guardrail._clients.figures import LimitSnapshot
from guardrail._core.recent import RecentRefusals
from guardrail._isolation.figures import IsolationSnapshot
from guardrail._routing.overrides import Override
from guardrail.events import BreakerChanged

__all__ = [
    "BreakerSnapshot",
    "CapSnapshot",
    "Histogram",
    "Incident",
    "IsolationSnapshot",
    "LimitSnapshot",
    "RecentRefusals",
    "RouteSnapshot",
    "Snapshot",
    "WorkerSnapshot",
]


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
    enforced: tuple[str, ...] = ()  # the names of its policies, such as "breaker" and "cap"
    in_shadow: tuple[str, ...] = ()  # the same; one can be in both
    cap_scope: str = "server"  # or "cluster", if `max_concurrency` is for all servers together
    caps: tuple[str, ...] = ()  # the rules whose caps apply to it
    awaiting_response: int = 0  # of `in_flight`, those whose response has not started
    order: int = 0  # among the routes, by their first requests
    isolation: IsolationSnapshot | None = None  # while it is isolated
    recent_refusals: tuple[RecentRefusals, ...] = ()
    client_timeout: float | None = None
    cache: Mapping[str, int] = field(default_factory=dict)  # requests by result, if it has one
    error_fallbacks: int = 0  # errors that its fallback has replaced
    warm_up_share: float | None = None  # of its limits that it may use now, if it has a warm-up


@dataclass(frozen=True, slots=True)
class WorkerSnapshot:
    """A worker that has had a request."""

    pid: int
    signal: str  # "header", "socket", "backlog", "loop_lag" or "none": how it learns a wait
    overloaded: bool
    stale_rules: bool = False  # its rules file cannot be used, so it keeps the last good rules
    redis_down: bool = False  # it has stopped asking Redis, so its server keeps limits alone
    blind: bool = False  # it should shed overload, but cannot see the queue in front of it
    stalled_for: float = 0.0  # seconds, once it has been unable to take a request for 5 or more
    unknown_routes: str = ""  # "unread", "missed" or "failed": why it cannot name all routes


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
    limits: tuple[LimitSnapshot, ...] = ()
    started_at: float | None = None  # Unix time; None in the summary of an earlier version
