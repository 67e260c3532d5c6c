"""One worker's caps, and the gates that take their slots."""

from collections.abc import Callable, Iterable
from functools import partial

from guardrail._cap.cluster import ClusterGate, FleetShare
from guardrail._cap.gate import CapGate, CapUse, KeyedGate, TotalGate
from guardrail._cap.keyed import KeyedLimiter
from guardrail._cap.leases import Leases
from guardrail._cap.limiter import CapLimiter, CapRecord
from guardrail._cap.rising import RISING, Rise, RisingKeyedGate, RisingTotalGate
from guardrail._cap.settings import OwnedCap
from guardrail._cap.stalls import StalledClients
from guardrail._cap.usage import UsageGate
from guardrail._clients.figures import LimitStatus, open_status, retire_statuses, status_name
from guardrail._clients.keys import KeyResolver, KeySources
from guardrail._clients.tables import ClientTables
from guardrail._config.owner import DEPENDENCY, OF_ROUTES
from guardrail._core.context import Feature, GuardContext
from guardrail._shared.status import FleetRecord
from guardrail._shared.table import TableFull

_UNSHARED = "there is no memory to share more keys of the cap of {!r}, so each worker counts those"


class Caps(Feature):
    """Keeps one limiter for each cap, so that its slots and waiters outlive reloads and stores."""

    def __init__(self, leases: Leases | None) -> None:
        self._leases, self._share, self._stalls = leases, FleetShare(), StalledClients()
        self._totals: dict[str, OwnedCap] = {}  # as configured, by their owners' keys
        self._limiters: dict[str, CapLimiter] = {}  # of those that have been used
        self._sized: dict[str, OwnedCap | None] = {}  # what each of those was last sized for
        self._keyed_limiters: dict[str, tuple[KeyedLimiter, OwnedCap]] = {}
        self._with_waiters: set[CapLimiter] = set()
        self._with_unleased: set[str] = set()
        self._rises: dict[CapLimiter, Rise] = {}

    def move_to(self, context: GuardContext, tables: ClientTables) -> None:
        """Starts to use a store. Call `configure` next."""
        self._context = self._stalls.context = context
        self._tables, store = tables, context.store
        self._share.move_to(context)
        for key, limiter in list(self._limiters.items()):
            record = store.record(CapRecord, key)
            with store.lock:
                record.has_unleased |= limiter.record.has_unleased
                limiter.move_to(context.clock(), record, store.workers)
                self._with_waiters.add(limiter)
            self.resize(key, self._sized.get(key))
        for keyed, cap in list(self._keyed_limiters.values()):
            self._give_table(keyed, cap)

    def configure(self, caps: Iterable[OwnedCap], sources: KeySources) -> None:
        """Adopts the caps of new rules. Gates must then be made anew."""
        caps, store, self._sources = list(caps), self._context.store, sources
        self._totals = {cap.owner.key: cap for cap in caps if cap.config.is_total}
        keyed = (cap.for_each_key() if cap.config.is_total else cap for cap in caps)
        self._configs = {cap.name: cap.config for cap in caps}
        retire_statuses(store, but={*map(_status_name, keyed)}, of_caps=True)
        # Also the caps that only earlier workers used, or snapshots would go on showing them.
        for key, record in store.records(CapRecord):
            if key in self._totals or not key.startswith((DEPENDENCY, *OF_ROUTES)):
                record.limit = self._totals[key].config.limit if key in self._totals else 0
        for key in list(self._limiters):
            if not key.startswith((DEPENDENCY, RISING)):
                self.resize(key, self._totals.get(key))
        if self._leases:  # last, as a waiter that it wakes must find the server's new limit
            in_redis = {x.cluster_name: x.config.limit for x in caps if x.config.scope == "cluster"}
            self._leases.resize(in_redis, keep=DEPENDENCY)

    def resize(self, key: str, cap: OwnedCap | None) -> None:
        """Sets a total cap's size, if it has been used. A removed one lets its waiters through."""
        if (limiter := self._limiters.get(key)) is None:
            return
        context = self._context
        with context.store.lock:
            record, before, self._sized[key] = limiter.record, self._sized.get(key), cap
            if cap and before and before.mode == "shadow" and cap.mode == "enforce":
                # Real requests must not queue behind predictions of those that have ended.
                context.store.deferred.append(context.timeline.hurry)
            if cap and before and (before.config.scope, cap.config.scope) == ("server", "cluster"):
                record.has_unleased = True
            if record.has_unleased:
                self._with_unleased.add(key)
            record.limit = cap.config.limit if cap else 0
            record.is_for_all_servers = self._share.set_limit(limiter, cap.config if cap else None)
            if cap:
                record.is_shadow, record.rule = cap.mode == "shadow", cap.owner.name.encode()[:255]
                limiter.queue_size = cap.queue_size
            limiter.refresh(self._context.clock())

    def gate(self, cap: OwnedCap, use: CapUse) -> CapGate:
        context, redis = self._context, self._context.redis
        own = self._total(cap, use) if cap.config.per == "all" else self._keyed(cap, use)
        if cap.config.scope == "cluster" and redis and self._leases:
            return ClusterGate(context, self._stalls, own, redis, self._leases, self._share)
        return own

    def rising_gate(
        self, cap: OwnedCap, use: CapUse, ramp: str, share: Callable[[float], float]
    ) -> CapGate:
        """Returns the gate of a share of the cap, for the routes with the ramp of that name."""
        context, store, config = self._context, self._context.store, cap.config
        is_divided = config.scope == "cluster" and context.redis
        rise = Rise(config.limit, share, store.record(FleetRecord, "") if is_divided else None)
        name = f"{RISING}{ramp} {cap.name}"
        if config.per != "all":
            keyed = self._keyed_limiter(cap._replace(name=name))
            resolver = KeyResolver(config.per, config.exempt, self._sources)
            arguments = context, cap, use._replace(queueing_time=0.0), self._stalls
            return RisingKeyedGate(*arguments, limiter=keyed, resolver=resolver, rise=rise)
        limiter = self._limiter(name)
        with store.lock:
            self._rises[limiter], limiter.queue_size = rise, cap.queue_size
            limiter.record.rule = cap.owner.name.encode()[:255]
        waiters = self._with_waiters
        return RisingTotalGate(
            context,
            cap,
            use,
            self._stalls,
            limiter=limiter,
            with_waiters=waiters,
            rises=self._rises,
        )

    def usage_gate(self, cap: OwnedCap, use: CapUse) -> UsageGate:
        gate, redis = self.gate(cap, use), self._context.redis
        if isinstance(gate, ClusterGate) and redis and self._leases:
            return UsageGate(gate.own, (redis, self._leases, gate.in_redis))
        return UsageGate(gate, None)

    def update(self) -> None:
        """Gives waiters the slots that other workers have freed, and cuts off stalled clients."""
        context, store = self._context, self._context.store
        if context.redis:
            with store.lock:
                self._share.follow()
        self._follow_rises()
        for limiter in list(self._with_waiters):
            with store.lock:
                limiter.refresh(context.clock())
                if limiter.is_idle():
                    self._with_waiters.discard(limiter)
        for key in list(self._with_unleased):
            self._follow_unleased(key)
        store.run_deferred()
        if self._stalls.is_review_due(now := context.clock()):
            self._stalls.put_off_review(now)
            self._stalls.review()

    def before_snapshot(self) -> None:
        self._follow_rises()
        self._context.store.run_deferred()

    def _follow_rises(self) -> None:
        for limiter in list(self._with_waiters):
            if rise := self._rises.get(limiter):
                with self._context.store.lock:
                    rise.resize(limiter, self._context.clock())

    def _follow_unleased(self, key: str) -> None:
        """Leaves a new cluster cap's queue to Redis, once all that Redis never saw have ended."""
        limiter = self._limiters[key]
        with self._context.store.lock:
            if not (limiter.held(self._context.clock()) or limiter.record.contended):
                limiter.record.has_unleased = False
            self._with_unleased.discard(key)
        self.resize(key, self._sized[key])

    def _limiter(self, key: str) -> CapLimiter:
        store = self._context.store
        if key not in self._limiters:
            record = store.record(CapRecord, key)
            with store.lock:
                if key not in self._limiters:
                    self._limiters[key] = CapLimiter(record, store.workers, store.deferred.append)
        return self._limiters[key]

    def _total(self, cap: OwnedCap, use: CapUse) -> TotalGate:
        limiter = self._limiter(key := cap.owner.key)
        # A request may be binding its route from the rules before the last change.
        self.resize(key, cap if key.startswith(DEPENDENCY) else self._totals.get(key))
        arguments = self._context, cap, use, self._stalls
        return TotalGate(*arguments, limiter=limiter, with_waiters=self._with_waiters)

    def _keyed_limiter(self, cap: OwnedCap) -> KeyedLimiter:
        store, reporter = self._context.store, self._context.reporter
        warn = partial(reporter.once, _UNSHARED.format(cap.owner.name))
        new = KeyedLimiter(partial(store.deferred.append, warn))
        limiter, _ = self._keyed_limiters.setdefault(cap.name, (new, cap))
        self._keyed_limiters[cap.name] = limiter, cap
        self._give_table(limiter, cap)
        return limiter

    def _keyed(self, cap: OwnedCap, use: CapUse) -> KeyedGate:
        limiter, config = self._keyed_limiter(cap), cap.config
        with self._context.store.lock:
            self._share.set_limit(limiter, self._configs.get(cap.name, config))  # as for a total
        arguments = self._context, cap, use._replace(queueing_time=0.0), self._stalls
        resolver = KeyResolver(config.per, config.exempt, self._sources)
        return KeyedGate(*arguments, limiter=limiter, resolver=resolver)

    def _give_table(self, limiter: KeyedLimiter, cap: OwnedCap) -> None:
        store = self._context.store
        if cap.name.startswith(RISING):  # the whole cap shows its slots
            status = LimitStatus()
        else:
            status = open_status(store, _status_name(cap), cap.mode == "shadow", is_a_cap=True)
        table = self._tables.get(f"Cap {cap.name}", cap.owner.name)
        while True:
            try:
                with store.lock:
                    return limiter.use(table, store.workers, status)
            except TableFull as full:
                full.grow()


def _status_name(cap: OwnedCap) -> str:
    return status_name(cap.owner.name, cap.config.describe())
