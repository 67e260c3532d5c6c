"""The gate of a cap that all servers share. A request takes a slot here, and then a lease in Redis.

The server's own cap holds nobody back while Redis counts. While Redis is away it is the server's
share of the whole, and leases are taken without asking.
"""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from guardrail._cap.gate import CapGate, TotalGate
from guardrail._cap.keyed import KeyedLimiter
from guardrail._cap.leases import Lease, Leases
from guardrail._cap.limiter import NO_CAP, CapLimiter
from guardrail._cap.settings import Cap
from guardrail._cap.stalls import StalledClients
from guardrail._core.context import GuardContext, Redis
from guardrail._core.counters import CONCURRENCY, QUEUE_FULL, QUEUE_TIMEOUT
from guardrail._core.gate import Passage, Verdict
from guardrail._core.refusal import Cause, Refusal
from guardrail._core.waits import AskRedis, Pause
from guardrail._redis.script import Operation
from guardrail._shared.status import FleetRecord

# A client can have its response, and ask again, a moment before Redis hears that its slot is free.
# So a request that may not queue still waits this long, and a round trip for the news.
_HANDOVER = 0.05
_TRIES = 3  # of a Redis that seems well, but cannot be asked


class FleetShare:
    """Sets the limit that this server keeps of each cap. Use it under the store's lock."""

    def __init__(self) -> None:
        self._cluster_caps = WeakKeyDictionary[CapLimiter | KeyedLimiter, Cap]()
        self._servers = 0

    def move_to(self, context: GuardContext) -> None:
        self._redis, self._fleet = context.redis, context.store.record(FleetRecord, "")

    def follow(self) -> int:
        """Returns how many servers the cluster caps are divided between: 0 while Redis counts."""
        servers = 0 if not self._redis or self._redis.is_settled() else max(1, self._fleet.servers)
        if servers != self._servers:
            self._servers = servers
            for limiter, config in list(self._cluster_caps.items()):
                self.set_limit(limiter, config)
        return servers

    def set_limit(self, limiter: CapLimiter | KeyedLimiter, config: Cap | None) -> bool:
        """Returns whether all servers share the cap. With no `config`, it limits nothing."""
        limiter.limit = config.limit if config else NO_CAP
        if not (config and config.scope == "cluster" and self._redis):
            self._cluster_caps.pop(limiter, None)
            return False
        self._cluster_caps[limiter] = config
        if self._servers:
            limiter.limit = max(1, config.limit // self._servers)
        elif isinstance(limiter, CapLimiter) and not limiter.record.has_unleased:
            limiter.limit = NO_CAP  # the queue is in Redis
        return True


@dataclass(slots=True)
class _Claim:
    """One request's progress through the gate."""

    servers: int  # what `FleetShare.follow` gave before it took its own server's slot
    is_after_removal: bool  # of the cap from Redis
    losses: int = 0  # of leases, on earlier tries
    has_own_slot: bool = False
    awaits_redis: bool = False
    leases: dict[bytes, Lease] = field(default_factory=dict)  # by key
    waited_for: Lease | None = None


class ClusterGate(CapGate):
    """Wraps the gate of the same cap on this server."""

    def __init__(
        self,
        context: GuardContext,
        stalls: StalledClients,
        own: CapGate,
        redis: Redis,
        leases: Leases,
        share: FleetShare,
    ) -> None:
        super().__init__(context, own.cap, own.use, stalls)
        self.own, self._redis, self._leases, self._share = own, redis, leases, share
        self.in_redis = leases.cap(own.cap.cluster_name, own.cap.config.limit)
        self._total = own.limiter if isinstance(own, TotalGate) else None

    def prepare(self, permit: Passage, now: float) -> Verdict:
        return self.own.prepare(permit, now)

    def enter(self, permit: Passage, now: float) -> Verdict:
        claim = self._claim(permit)
        if not claim.has_own_slot:
            if verdict := self.own.enter(permit, now):
                return verdict
            claim.has_own_slot = True
        for key in self.own.keys(permit):
            lease = claim.leases.get(key)
            if lease and lease.state in ("skipped", "expired"):
                self._leases.release(claim.leases.pop(key))
                lease = None
            if lease is None and self.in_redis.is_removed:
                if not claim.is_after_removal:  # its own slot may have come with no limit
                    return self._start_over(permit, now, claim.losses)
                continue
            if lease.state == "lost" if lease else claim.servers != self._share.follow():
                return self._start_over(permit, now, claim.losses + (1 if lease else 0))
            if lease is None:
                if claim.losses < self._tries():
                    self._set_awaiting(claim, True)
                    return AskRedis(self._redis.connection, *self._ask(permit, now, False))
                lease = claim.leases[key] = self._leases.new(self.in_redis, key)
                self._leases.assume(lease)
            if lease.state != "held":
                return self._wait_or_refuse(permit, now, claim, lease)
        self._set_awaiting(claim, False)
        if self.holders is not None:
            self.holders[permit] = permit.request.watch_transfer()
        return None

    def ask_ahead(self, permit: Passage, now: float) -> list[Operation[Any]]:
        if self.in_redis.is_removed or self.peek(permit, now) or self._share.follow():
            return []
        if self._total and self._total.limit != NO_CAP:  # it may wait for its own slot first
            return []
        return self._ask(permit, now, follows=True)

    def left(self, permit: Passage, now: float) -> None:
        if claim := permit.tokens.pop(self, None):
            if self.holders:
                self.holders.pop(permit, None)
            self._set_awaiting(claim, False)
            for lease in claim.leases.values():
                self._leases.release(lease)
            self._context.flush_redis_unless_serving()
        self.own.left(permit, now)

    def peek(self, permit: Passage, now: float) -> Refusal | None:
        self._share.follow()
        return self.own.peek(permit, now)

    def cause(self, permit: Passage) -> Cause:
        return self.own.cause(permit)

    def is_full(self, permit: Passage) -> bool:
        return any(lease.cap_is_full for lease in permit.tokens[self].leases.values())

    def _claim(self, permit: Passage) -> _Claim:
        if self not in permit.tokens:
            permit.tokens[self] = _Claim(self._share.follow(), self.in_redis.is_removed)
        claim: _Claim = permit.tokens[self]
        return claim

    def _tries(self) -> int:
        return _TRIES if self._redis.is_settled() else 1 if self._redis.is_usable() else 0

    def _start_over(self, permit: Passage, now: float, losses: int) -> Verdict:
        """Takes the server's slot anew, as its limit may have changed along with Redis's health."""
        self.left(permit, now)
        permit.tokens[self] = _Claim(self._share.follow(), self.in_redis.is_removed, losses)
        return self.enter(permit, now)

    def _ask(self, permit: Passage, now: float, follows: bool) -> list[Operation[Any]]:
        """Returns the operations for the leases that it lacks, and for those of the next caps."""
        request, room, claim = permit.request, self.cap.config.limit, self._claim(permit)
        if self._total and self.use.queueing_time:
            may_wait = self.queueing_time_left(permit, now) > 0 and request.may_wait()
            room = self._total.queue_room(request.blocks_a_thread, room) if may_wait else 0
        operations = []
        for key in self.own.keys(permit):
            if (lease := claim.leases.get(key)) is None or lease.state == "skipped":
                if lease:
                    self._leases.release(lease)
                lease = claim.leases[key] = self._leases.new(self.in_redis, key)
                operations.append(self._leases.ask(lease, self.level(permit), room, follows))
                follows = True
        return operations + (self.next_cap.ask_ahead(permit, now) if self.next_cap else [])

    def _handover(self) -> float:
        """Returns how long to wait for a slot without a queue: with the asking, one time-out."""
        trip, timeout = self._redis.connection.round_trip, self._redis.connection.timeout
        return _HANDOVER + max(0.0, min(trip, timeout - trip - 2 * _HANDOVER))

    def _wait_or_refuse(self, permit: Passage, now: float, claim: _Claim, lease: Lease) -> Verdict:
        self._set_awaiting(claim, True)
        if first := self.before_waiting(permit, now):
            return first
        has_a_queue = bool(self.use.queueing_time)
        seconds = self.queueing_time_left(permit, now) if has_a_queue else self._handover()
        if lease.state != "refused" and claim.waited_for is not lease and seconds > 0:
            claim.waited_for = lease
            return Pause(self._context.store, seconds, lease.waiter, is_queued=has_a_queue)
        if not has_a_queue:
            return self.own.refuse(CONCURRENCY)
        return self.own.refuse(
            QUEUE_FULL if lease.state == "refused" and seconds > 0 else QUEUE_TIMEOUT
        )

    def _set_awaiting(self, claim: _Claim, awaits_redis: bool) -> None:
        """Keeps the count by which snapshots tell a total's waiters from those that run."""
        if self._total and claim.awaits_redis != awaits_redis:
            self._total.count_awaiting_redis(1 if awaits_redis else -1)
        claim.awaits_redis = awaits_redis
