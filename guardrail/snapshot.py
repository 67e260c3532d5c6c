"""What `Guard.snapshot()` returns: the live counts and states of a whole server."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from guardrail._routing.overrides import Override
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
    cap_scope: str = "server"  # or "cluster", if `max_concurrency` is for all servers together
    caps: tuple[str, ...] = ()  # the rules whose caps apply to it
    awaiting_response: int = 0  # of `in_flight`, those whose response has not started
    order: int = 0  # among the routes, by their first requests


@dataclass(frozen=True, slots=True)
class LimitSnapshot:
    """A rate limit, or a cap for each key, that has had a request."""

    rule: str  # its pattern, or "limit:NAME" for a named limit
    allows: str  # such as "5/minute for each client"
    shadow: bool
    refusals: int
    in_flight: int | None  # a cap's, over all keys


@dataclass(frozen=True, slots=True)
class CapSnapshot:
    """One rule's cap, over all the routes that share it."""

    limit: int
    in_flight: int  # on this server, like the next
    queued: int
    scope: str = "server"  # or "cluster", if the limit is for all servers together
    shadow: bool = False  # its counts are a prediction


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
