"""The live state that the routes of one guard have in common in one worker."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from guardrail._admission.limit_status import retire_others
from guardrail._admission.rate_tables import RateTables
from guardrail._breaker.circuit import Circuit, Transition
from guardrail._breaker.records import log_transition
from guardrail._cap.keyed import KeyedCap
from guardrail._cap.limiter import CapLimiter, CapRecord
from guardrail._cap.settings import Cap
from guardrail._cap.stalls import StalledClients
from guardrail._clients.addresses import Clients
from guardrail._core.counters import Counters, claim_counters
from guardrail._core.refusal import Cors
from guardrail._core.waits import Request
from guardrail._introspection import is_on_an_event_loop
from guardrail._overload.controller import Overload
from guardrail._overload.grouping import RouteLatencies
from guardrail._overload.shedding import OverloadRecord
from guardrail._redis.store import RedisStore
from guardrail._reporter import Reporter
from guardrail._routing.modes import BoundRule, cluster_name
from guardrail._routing.overrides import DEPENDENCY, Override
from guardrail._rules.settings import Clock, Settings
from guardrail._shadow.timeline import Timeline
from guardrail._shared.status import FleetRecord, WorkerStatus
from guardrail._shared.store import Store
from guardrail.events import OverloadEnded, OverloadStarted

if TYPE_CHECKING:
    from guardrail._admission.rate_limiter import RateLimiter

_NO_CAP = 2**30


class GuardState:
    """One guard's use of one store. It outlives reloads, so requests in flight carry over."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        clock: Clock,
        reporter: Reporter,
        redis: RedisStore | None,
    ) -> None:
        self.store, self.clock, self.reporter, self.redis = store, clock, reporter, redis
        self.status = store.record(WorkerStatus, str(store.workers.index))
        self.status.overloaded = self.status.redis_down = False  # they may be an earlier worker's
        # Shadow routes are never held, so they would fill a limit that they shared with the others.
        self.overloads = {
            mode: Overload(
                store.record(OverloadRecord, mode), store.deferred.append, mode == "shadow"
            )
            for mode in ("enforce", "shadow")
        }
        self.is_serving = False  # it belongs to a worker of a real server
        self.status.well_at = self.last_arrival = 0.0
        self.overloaded_since: float | None = None
        self.caps: dict[str, CapLimiter] = {}
        self.caps_with_waiters: set[CapLimiter] = set()
        self.fleet = store.record(FleetRecord, "")
        self._cluster_caps = WeakKeyDictionary[CapLimiter | KeyedCap, Cap]()
        self.sharers = 0  # the servers that those are divided between; 0 while Redis counts
        self.circuits: dict[str, list[Circuit]] = {}  # by route: the enforced, and the tried
        self.worker_count = 0  # of the server, if known: some may not have joined yet
        self.recent_refusals = Counter[tuple[str, int, bool]]()  # by route, reason and shadow
        self._counters: dict[str, Counters] = {}
        self.held_routes: set[str] = set()  # those that the adaptive limit has held back
        self.loads = {mode: RouteLatencies() for mode in self.overloads}
        self.rate_tables = RateTables(store, settings, clock, reporter)
        self.stalls, self.timeline = StalledClients(reporter.once), Timeline(clock)
        self._client_hasher = blake2b(key=store.secret, digest_size=4)
        # What `configure` sets.
        self.config_version = 0
        self.overrides: Sequence[Override] = ()
        self.lets_requests_wait = False
        self.rate_limiters: dict[tuple[object, ...], tuple[RateLimiter, Sequence[BoundRule]]] = {}
        self.budgets: Mapping[str, BoundRule] = {}
        self.use_settings(settings)

    def use_settings(self, settings: Settings) -> None:
        self.cors = Cors(settings.cors_origins) if settings.cors_origins else None
        self.clients = Clients(
            settings.trusted_proxies, self.reporter.once, settings.client_address_header
        )
        self.functions = settings.functions

    def configure(self, budgets: Mapping[str, BoundRule], overrides: Sequence[Override]) -> None:
        """Takes in new rules. Routes must then be bound anew."""
        self.config_version += 1
        self.budgets, self.overrides, self.rate_limiters = budgets, overrides, {}
        self.lets_requests_wait = any(
            budget.limits.max_queueing_time
            or any(rate.max_wait for rate in budget.limits.rate_limit)
            for budget in budgets.values()
        )
        if self.redis:
            caps = ((b, cap) for b in budgets.values() for cap in b.limits.caps)
            limits = {cluster_name(b, cap): cap.limit for b, cap in caps if cap.scope == "cluster"}
            self.redis.leases.resize(limits, keep=DEPENDENCY)
        retire_others(self.store, budgets.values())
        # Also the caps that only earlier workers used, or snapshots would go on showing them.
        for key, record in self.store.records(CapRecord):
            if not key.startswith(DEPENDENCY):
                record.limit = _limit(budgets.get(key))
        for key, cap in list(self.caps.items()):
            if not key.startswith(DEPENDENCY):
                self._resize(cap, budgets.get(key))

    # What routes bind to. Each is made on first use, so a worker pays only for what it serves.

    def counters(self, route: str) -> Counters:
        if route not in self._counters:
            self._counters[route] = claim_counters(self.store, route)
        return self._counters[route]

    def cap(self, budget: BoundRule) -> CapLimiter:
        store = self.store
        if (cap := self.caps.get(budget.key)) is None:
            cap = CapLimiter(
                store.record(CapRecord, budget.key), store.workers, store.deferred.append
            )
            cap = self.caps.setdefault(budget.key, cap)
        # A request may be binding its route from the rules before the last change.
        is_dependency = budget.key.startswith(DEPENDENCY)
        self._resize(cap, budget if is_dependency else self.budgets.get(budget.key))
        return cap

    def keyed_cap(self, config: Cap, budget: BoundRule) -> KeyedCap:
        cap = self.rate_tables.keyed_cap(config, budget)
        with self.store.lock:
            self._set_limit(cap, config)
        return cap

    # For permits.

    def send_unless_serving(self) -> None:
        """A job's process may end at once, with no time for a thread to tell Redis anything."""
        if self.redis and not (self.is_serving or is_on_an_event_loop()):
            self.store.deferred.append(self.redis.send_if_usable)

    def follow_fleet(self) -> None:
        """Gives the server its share of each cluster cap while Redis is away, and ends that."""
        sharers = 0 if not self.redis or self.redis.is_settled() else max(1, self.fleet.servers)
        if sharers != self.sharers:
            self.sharers = sharers
            for reference in self._cluster_caps.keyrefs():
                if (cap := reference()) and (config := self._cluster_caps.get(cap)):
                    self._set_limit(cap, config)

    def client_number(self, request: Request) -> int:
        """A keyed hash, so that no address is shared. It is never 0."""
        hasher = self._client_hasher.copy()
        hasher.update(self.clients.identify(request, is_for_a_limit=False))
        return int.from_bytes(hasher.digest()) or 1

    def overload_cause(self, now: float) -> str | None:
        return self.overloads["enforce"].cause(now) or self.overloads["shadow"].cause(now)

    def another_worker_is_free(self) -> bool:
        table = self.store.workers.table
        return bool(sum(table.busy[: table.size]) < max(self.worker_count, len(table.taken())))

    def count_refusal(self, route: str, reason: int, is_shadow: bool) -> None:
        """Call it under the thread lock."""
        if (counters := self._counters.get(route)) is None:
            return  # it is exempt, and a named limit has refused it
        (counters.shadow_refusals if is_shadow else counters.refusals)[reason] += 1
        self.recent_refusals[route, reason, is_shadow] += 1

    def announce(self, route: str, is_shadow: bool, transition: Transition) -> None:
        """Reports a breaker's transition, once the caller's lock is released."""
        logged = partial(log_transition, self.store, route, is_shadow, transition)
        self.store.deferred.append(lambda: self.reporter.emit(logged()))

    def note_overload(self) -> None:
        """Reports that overload has started or ended, if it has."""
        with self.store.thread_lock:
            now = self.clock()
            cause = self.overload_cause(now)
            since = self.overloaded_since
            self.overloaded_since = (now if since is None else since) if cause else None
            self.status.overloaded = bool(cause)
        if cause and since is None:
            self.reporter.emit(OverloadStarted(cause))
        elif not cause and since is not None:
            self.reporter.emit(OverloadEnded(now - since))

    # For the background thread, and for snapshots.

    def serve_waiters(self) -> None:
        """Gives this worker's waiters the slots that other workers have freed."""
        self.timeline.advance()
        self.follow_fleet()
        for cap in list(self.caps_with_waiters):
            with self.store.lock:
                cap.refresh(self.clock())
                if not cap.has_waiters():
                    self.caps_with_waiters.discard(cap)
        self.store.run_deferred()
        self.timeline.advance()  # shadow mode's waiters go on only there

    def catch_up(self) -> None:
        """Applies what the passing of time has changed, to predictions and to breakers."""
        self.timeline.advance()
        for circuit in [each for both in list(self.circuits.values()) for each in both]:
            with self.store.lock:
                circuit.review(self.clock())
        self.store.run_deferred()

    def publish_limits(self) -> None:
        """Shows each route's adaptive limit in snapshots."""
        with self.store.thread_lock:
            limit = self.overloads["enforce"].holding.limit
            for route in self.held_routes:
                self._counters[route].adaptive_limit = limit.value if limit else 0
            if not limit:
                self.held_routes.clear()

    def _resize(self, cap: CapLimiter, budget: BoundRule | None) -> None:
        """With its budget gone, a cap lets through whoever still waits."""
        with self.store.lock:
            config = budget.limits.total_cap if budget else None
            cap.record.limit = _limit(budget)
            cap.record.is_for_all_servers = self._set_limit(cap, config)
            if budget:
                cap.record.is_shadow = budget.has_cap("shadow")
                cap.queue_size = budget.limits.max_queue_size
                cap.record.rule = budget.name.encode()[:255]
            cap.refresh(self.clock())

    def _set_limit(self, cap: CapLimiter | KeyedCap, config: Cap | None) -> bool:
        """Sets the limit that this server keeps. Returns whether all servers share the cap."""
        cap.limit = config.limit if config else _NO_CAP
        if not (config and config.scope == "cluster" and self.redis):
            self._cluster_caps.pop(cap, None)
            return False
        self._cluster_caps[cap] = config
        if self.sharers:
            cap.limit = max(1, config.limit // self.sharers)
        elif isinstance(cap, CapLimiter):
            cap.limit = _NO_CAP  # the queue is in Redis
        return True


def _limit(budget: BoundRule | None) -> int:
    cap = budget and budget.limits.total_cap
    return cap.limit if cap else 0
