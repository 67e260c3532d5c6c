"""A slot of a cap that all servers share. A request takes one on its own server, and then this one.

The server's own cap holds nobody back while Redis counts. While Redis is away it is the server's
share of the whole, and this slot is taken without asking.
"""

from typing import TypeAlias

from guardrail._admission.state import GuardState
from guardrail._cap.keyed import KeyedSlot
from guardrail._cap.leases import Lease
from guardrail._cap.limiter import CapLimiter
from guardrail._cap.settings import Cap
from guardrail._core.counters import (
    CLIENT_CONCURRENCY,
    CONCURRENCY,
    QUEUE_FULL,
    QUEUE_TIMEOUT,
    Counters,
)
from guardrail._core.waits import AskRedis, Pause
from guardrail._redis.script import Operation

# A client can have its response, and ask again, a moment before Redis hears that its slot is free.
# So a request that may not queue still waits this long.
_HANDOVER = 0.05
_TRIES = 3  # of a Redis that is well, but forgets the lease, as in a flush


class ClusterSlot:
    """Use it under the store's lock."""

    def __init__(
        self, state: GuardState, config: Cap, name: str, own: CapLimiter | KeyedSlot, client: bytes
    ) -> None:
        """`own` is the server's slot, which comes before it."""
        assert state.redis
        self.config, self.own, self._state, self._redis = config, own, state, state.redis
        self._total = own if isinstance(own, CapLimiter) else None
        self._cap, self._client = state.redis.leases.cap(name, config.limit), client
        self.lease: Lease | None = None
        self._losses, self._has_waited, self._sharers = 0, False, state.sharers
        self._counted_in: list[Counters] | None = None  # while it shows as queued
        if self._total:
            self._total.is_full_elsewhere = self._cap.is_full

    def acquire(self, now: float, level: int) -> bool:
        redis = self._redis
        tries = _TRIES if redis.is_settled() else int(redis.is_usable())
        if self.lease is None and self._cap.is_removed:
            return True
        if self.lease is None and self._losses >= tries and not self._share_has_changed():
            self.lease = redis.leases.new(self._cap, self._client)
            redis.leases.assume(self.lease)
        if is_held := self.lease is not None and self.lease.state == "held":
            self._stop_waiting()
        return is_held

    def release(self, now: float) -> None:
        """Gives back its slot, or its place in the queue."""
        self._stop_waiting()
        if lease := self.lease:
            self.lease, self._has_waited = None, False
            self._losses += lease.state == "lost"
            self._redis.leases.release(lease)
            self._state.send_unless_serving()

    def count(self) -> Operation[int]:
        """The operation that says how many slots are held, on all servers."""
        return self._redis.leases.count(self._cap, self._client)

    def is_lost(self) -> bool:
        """If so, the request must free its slots and start over, under the server's share."""
        has_changed, self._sharers = self._share_has_changed(), self._state.sharers
        return self.lease.state == "lost" if self.lease else has_changed

    def next_step(
        self,
        level: int,
        seconds: float | None = None,
        room: int = 0,
        counters: Counters | None = None,
    ) -> AskRedis | Pause | int:
        """For a slot that is not held: the next step towards it, or the reason for a refusal.

        It may queue for `seconds`, if they are given, in a queue with that much `room`.
        """
        lease, leases = self.lease, self._redis.leases
        if lease is None:
            self.lease = lease = leases.new(self._cap, self._client)
            self._count_as_waiting(+1, [])
            room = self.config.limit if seconds is None else room * (seconds > 0)
            return AskRedis(self._redis.connection, leases.ask(lease, level, room))
        if lease.state != "refused" and not self._has_waited:
            self._has_waited = True
            if counters and seconds is not None and self._counted_in is not None:
                self._counted_in.append(counters)
                counters.queued += 1
            return Pause(_HANDOVER if seconds is None else seconds, lease.waiter)
        if isinstance(self.own, KeyedSlot):
            self.own.cap.status.refusals += 1
            return CLIENT_CONCURRENCY
        if seconds is None:
            return CONCURRENCY
        return QUEUE_FULL if lease.state == "refused" and seconds > 0 else QUEUE_TIMEOUT

    def _share_has_changed(self) -> bool:
        """Whether the server's own slot was taken under another limit than holds now."""
        self._state.follow_fleet()
        return self._sharers != self._state.sharers

    def _stop_waiting(self) -> None:
        if self._counted_in is not None:
            for counters in self._counted_in:
                counters.queued -= 1
            self._count_as_waiting(-1, None)

    def _count_as_waiting(self, change: int, counted_in: list[Counters] | None) -> None:
        self._counted_in = counted_in
        if self._total:
            self._total.record.awaiting_redis[self._state.store.workers.index] += change


Slot: TypeAlias = CapLimiter | KeyedSlot | ClusterSlot


def slots_of(
    state: GuardState, config: Cap, name: str, own: CapLimiter | KeyedSlot, client: bytes = b""
) -> list[Slot]:
    """What a request takes of one cap, in order. `name` is the same on every server."""
    if config.scope == "server" or not state.redis:
        return [own]
    state.follow_fleet()
    return [own, ClusterSlot(state, config, name, own, client)]
