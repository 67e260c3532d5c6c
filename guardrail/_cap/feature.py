"""One worker's caps, and the gates that take their slots."""

from collections.abc import Iterable

from guardrail._cap.cluster import ClusterGate, FleetShare
from guardrail._cap.gate import CapGate, CapUse, KeyedGate, TotalGate
from guardrail._cap.keyed import KeyedLimiter
from guardrail._cap.leases import Leases
from guardrail._cap.limiter import CapLimiter, CapRecord
from guardrail._cap.settings import OwnedCap
from guardrail._cap.stalls import StalledClients
from guardrail._cap.usage import UsageGate
from guardrail._clients.figures import open_status, retire_statuses, status_name
from guardrail._clients.keys import KeyResolver, KeySources
from guardrail._clients.tables import ClientTables
from guardrail._config.owner import DEPENDENCY
from guardrail._core.context import Feature, GuardContext


class Caps(Feature):
    """Keeps one limiter for each total cap, so that its slots and waiters outlive reloads."""

    def __init__(self, context: GuardContext, tables: ClientTables, leases: Leases | None) -> None:
        self._context, self._tables, self._leases = context, tables, leases
        self._share, self._stalls = FleetShare(context), StalledClients(context)
        self._totals: dict[str, OwnedCap] = {}  # as configured, by their owners' keys
        self._limiters: dict[str, CapLimiter] = {}  # of those that have been used
        self._with_waiters: set[CapLimiter] = set()

    def configure(self, caps: Iterable[OwnedCap], sources: KeySources) -> None:
        """Adopts the caps of new rules. Gates must then be made anew."""
        caps, store, self._sources = list(caps), self._context.store, sources
        self._totals = {cap.owner.key: cap for cap in caps if cap.config.is_total}
        if self._leases:
            in_redis = {x.cluster_name: x.config.limit for x in caps if x.config.scope == "cluster"}
            self._leases.resize(in_redis, keep=DEPENDENCY)
        keyed = (cap.for_each_key() if cap.config.is_total else cap for cap in caps)
        retire_statuses(store, but={*map(_status_name, keyed)}, of_caps=True)
        # Also the caps that only earlier workers used, or snapshots would go on showing them.
        for key, record in store.records(CapRecord):
            if not key.startswith(DEPENDENCY):
                record.limit = self._totals[key].config.limit if key in self._totals else 0
        for key in list(self._limiters):
            if not key.startswith(DEPENDENCY):
                self.resize(key, self._totals.get(key))

    def resize(self, key: str, cap: OwnedCap | None) -> None:
        """Sets a total cap's size, if it has been used. A removed one lets its waiters through."""
        if (limiter := self._limiters.get(key)) is None:
            return
        with self._context.store.lock:
            record = limiter.record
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
        for limiter in list(self._with_waiters):
            with store.lock:
                limiter.refresh(context.clock())
                if not limiter.has_waiters():
                    self._with_waiters.discard(limiter)
        store.run_deferred()
        if self._stalls.is_review_due(now := context.clock()):
            self._stalls.put_off_review(now)
            self._stalls.review()

    def _total(self, cap: OwnedCap, use: CapUse) -> TotalGate:
        store, key = self._context.store, cap.owner.key
        if key not in self._limiters:
            new = CapLimiter(store.record(CapRecord, key), store.workers, store.deferred.append)
            self._limiters.setdefault(key, new)
        # A request may be binding its route from the rules before the last change.
        self.resize(key, cap if key.startswith(DEPENDENCY) else self._totals.get(key))
        arguments = self._context, cap, use, self._stalls
        return TotalGate(*arguments, limiter=self._limiters[key], with_waiters=self._with_waiters)

    def _keyed(self, cap: OwnedCap, use: CapUse) -> KeyedGate:
        store, config = self._context.store, cap.config
        status = open_status(store, _status_name(cap), cap.mode == "shadow", is_a_cap=True)
        table = self._tables.get(f"Cap {cap.name}", cap.owner.name)
        limiter = KeyedLimiter(table, store.workers, status)
        with store.lock:
            self._share.set_limit(limiter, config)
        arguments = self._context, cap, use._replace(queueing_time=0.0), self._stalls
        resolver = KeyResolver(config.per, config.exempt, self._sources)
        return KeyedGate(*arguments, limiter=limiter, resolver=resolver)


def _status_name(cap: OwnedCap) -> str:
    return status_name(cap.owner.name, cap.config.describe())
