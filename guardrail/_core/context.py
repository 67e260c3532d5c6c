"""What the gates of one guard have in common in one worker."""

from collections import Counter
from typing import Any, Protocol

from guardrail._config.values import Clock
from guardrail._core.counters import Counters, claim_counters
from guardrail._core.pools import ServerPool, ThreadLimiter
from guardrail._core.recent import RefusalLog
from guardrail._core.refusal import Cause
from guardrail._core.timeline import Timeline
from guardrail._introspection import is_on_an_event_loop
from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation
from guardrail._reporter import Reporter
from guardrail._shared.status import WorkerStatus
from guardrail._shared.store import Store


class Redis(Protocol):
    """A guard's Redis, and whether it is well."""

    connection: RedisConnection

    def is_usable(self) -> bool:
        """Returns whether a request may wait for Redis."""

    def is_settled(self) -> bool:
        """Returns whether Redis has been well for long enough to have heard from all servers."""

    def later(self, *operations: Operation[Any]) -> None:
        """Has a thread send the operations, once Redis is usable."""

    def send_if_usable(self) -> None:
        """Sends now what that thread would. It blocks."""


class GuardContext:
    """One guard's store, clock, log and Redis. It outlives reloads, but not a change of store."""

    def __init__(
        self, store: Store, clock: Clock, reporter: Reporter, redis: Redis | None, is_serving: bool
    ) -> None:
        """`is_serving` is true in a worker of a real server."""
        self.store, self.clock, self.reporter, self.redis = store, clock, reporter, redis
        self.is_serving, self.timeline = is_serving, Timeline(clock)
        self.pool, self.threads = ServerPool(), ThreadLimiter()
        self.status = store.record(WorkerStatus, str(store.workers.index))
        self.status.overloaded = self.status.redis_down = False  # they may be an earlier worker's
        self.status.well_at = self.last_arrival = 0.0
        self.recent_refusals = Counter[tuple[str, int, bool]]()  # by route, reason and shadow
        self.recent_departures = Counter[str]()  # of clients, by route
        self._counters: dict[str, Counters] = {}
        self._refusal_log = RefusalLog(store)

    def counters(self, route: str) -> Counters:
        """Returns this worker's counters for a route, which it claims on first use."""
        if route not in self._counters:
            self._counters[route] = claim_counters(self.store, route)
        return self._counters[route]

    def count_refusal(self, route: str, reason: int, is_shadow: bool, cause: Cause) -> None:
        """Counts a refusal, unless the route is exempt. Call it under the thread lock."""
        if (counters := self._counters.get(route)) is not None:
            (counters.shadow_refusals if is_shadow else counters.refusals)[reason] += 1
            self.recent_refusals[route, reason, is_shadow] += 1
            self._refusal_log.add((route, reason, is_shadow, cause.rule, cause.limit), self.clock())

    def flush_redis_unless_serving(self) -> None:
        """Defers a flush, as a job's process may end before a thread can tell Redis anything."""
        if self.redis and not (self.is_serving or is_on_an_event_loop()):
            self.store.deferred.append(self.redis.send_if_usable)


class Feature:
    """The state that a feature keeps in a worker, across routes and reloads."""

    def update(self) -> None:
        """Does the feature's upkeep. The background thread calls it at least every 0.1 s."""

    def before_snapshot(self) -> None:
        """Brings the feature's figures up to date."""
