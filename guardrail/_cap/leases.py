"""One worker's leases on the caps that all servers share: the operations of leases.lua.

Renewals and releases all go out through `due`, in order. So a renewal can never
bring back a lease that has been released.
"""

import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf
from time import monotonic
from typing import Any, Literal

from guardrail._core.queue import Waiter
from guardrail._redis.script import Key, Operation

LIFETIME = 10  # seconds; a killed worker's slots are back after this and at most one more
_RENEW_EVERY = 3.0  # so that two renewals in a row may fail
_RENEW_WAITERS_EVERY = 0.4  # this is also what finds the expired leases in front of them
_AWAKE_FOR, _CLAIM_WITHIN = 2.5, 3.75  # times that; leases.lua explains both
_ASK_AFTER = 0.01  # at the soonest, for a waiter whose worker has no channel
_MOST_AT_ONCE = 500  # leases in one operation

# A lease is "lost" if Redis could not be asked, and "expired" if Redis has forgotten it while it
# waited. It is "skipped" if it was asked for ahead of its gate, which the request did not reach.
State = Literal[
    "new", "asking", "waiting", "held", "refused", "lost", "expired", "skipped", "released"
]


@dataclass(slots=True, eq=False)
class ClusterCap:
    """One cap. It outlives reloads, so that old leases are released under the present limit."""

    name: str
    limit: int
    is_removed: bool = False  # from the rules, so it holds nobody back


@dataclass(slots=True, eq=False)
class Lease:
    """One request's claim on a slot. Its `waiter` is woken whenever it leaves Redis's queue."""

    cap: ClusterCap
    client: bytes  # empty for a cap on everybody together
    id: str
    state: State = "new"
    renewed_at: float = 0.0  # at the earliest, as far as Redis has confirmed
    cap_is_full: bool = False  # for its key, when it was last renewed
    waiter: Waiter = field(default_factory=lambda: Waiter(0, 0, 0.0, 0))


class Leases:
    """One worker's leases, for any thread. `wake` asks for `due` to be called soon."""

    def __init__(self, prefix: str, wake: Callable[[], None]) -> None:
        self._worker, self._numbers, self._wake = secrets.token_hex(8), count(), wake
        self._channels = f"{prefix}worker:"
        self.channel = self._channels + self._worker
        self.is_listening = False  # to that channel
        self._caps: dict[str, ClusterCap] = {}
        self._live: dict[str, Lease] = {}
        self._released: dict[Lease, float] = {}  # with when they expire anyway
        self._granted = deque[Lease]()  # to waiters, which must claim them
        self._lock = threading.RLock()  # the collector may release a lease at any point
        self._renew_at = self._renew_waiters_at = self._last_waiter_at = 0.0

    def cap(self, name: str, limit: int) -> ClusterCap:
        cap = self._caps.setdefault(name, ClusterCap(name, limit))
        cap.limit, cap.is_removed = limit, False
        return cap

    def resize(self, limits: Mapping[str, int], keep: str) -> None:
        """Adopts the caps of new rules. Those whose names start with `keep` are not in rules."""
        for name, cap in list(self._caps.items()):
            if not name.startswith(keep):
                cap.limit, cap.is_removed = limits.get(name, cap.limit), name not in limits
        for lease in list(self._live.values()):
            if lease.state == "waiting" and lease.cap.is_removed:
                self._move(lease, "lost")
        self._renew_waiters_at = 0.0
        self._wake()

    def new(self, cap: ClusterCap, client: bytes) -> Lease:
        return Lease(cap, client, f"{self._worker}:{next(self._numbers)}+")

    def ask(self, lease: Lease, level: int, room: int, follows: bool) -> Operation[Any]:
        """Returns the operation that takes a slot, or a place in a queue with that much room.

        If it `follows`, it does so only if the request passes the operation before it.
        """
        lease.state, lease.renewed_at, self._live[lease.id] = "asking", monotonic(), lease
        operation = self._operation("acquire", lease, lease.id, level, room, follows)
        operation.follows, operation.is_followed_up = follows, True
        operation.when_settled(partial(self._release_again, lease))
        operation.on_done.append(partial(self._answered, lease, operation))
        return operation

    def assume(self, lease: Lease) -> None:
        """Takes a slot without asking. Redis counts it as soon as it can."""
        lease.state, self._live[lease.id] = "held", lease
        self.renew_soon()

    def release(self, lease: Lease) -> None:
        with self._lock:
            is_in_redis = lease.state not in ("new", "refused", "skipped")
            lease.state = "released"
            self._live.pop(lease.id, None)
        if is_in_redis:
            self._released[lease] = monotonic() + LIFETIME
            self._wake()

    def count(self, cap: ClusterCap, client: bytes) -> Operation[int]:
        return self._operation("count", self.new(cap, client))

    def renew_soon(self) -> None:
        self._renew_at = 0.0

    def hear(self, message: str) -> None:
        """Acts on a message from this worker's channel."""
        lease_id, _, state = message.partition(" ")
        if (lease := self._live.get(lease_id)) and state in ("held", "refused"):
            self._follow_waiter(lease, "held" if state == "held" else "refused")

    def give_up_waiting(self) -> None:
        for lease in list(self._live.values()):
            if lease.state == "waiting":
                self._move(lease, "lost")

    def due_at(self) -> float:
        """Returns when to call `due` next, unless woken."""
        return min(self._renew_at, self._renew_waiters_at)

    def due(self) -> list[Operation[Any]]:
        """Returns the renewals and then the releases, as freeing a slot must know of the rest."""
        now, operations = monotonic(), []
        renewed = [self._granted.popleft() for _ in range(len(self._granted))]
        if now >= self.due_at():
            # With no channel it asks often at first, as the wait for a handover is short.
            pause = inf if self.is_listening else max(_ASK_AFTER, (now - self._last_waiter_at) / 2)
            self._renew_waiters_at = now + min(pause, _RENEW_WAITERS_EVERY)
            if now >= self._renew_at:
                self._renew_at, renewed = now + _RENEW_EVERY, list(self._live.values())
            else:
                renewed += [each for each in list(self._live.values()) if each.state == "waiting"]
        by_key = defaultdict[object, list[Lease]](list)
        for lease in renewed:
            if lease.state in ("waiting", "held"):
                by_key[lease.state == "waiting", lease.cap, lease.client].append(lease)
        for leases in sorted(by_key.values(), key=lambda each: each[0].state == "waiting"):
            for start in range(0, len(leases), _MOST_AT_ONCE):
                operations.append(self._renewal(leases[start : start + _MOST_AT_ONCE]))
        for lease in list(self._released):
            if now < (expires_at := self._released.pop(lease)):
                operations.append(operation := self._operation("release", lease, lease.id))
                operation.on_done.append(partial(self._retry_release, lease, expires_at, operation))
        return operations

    def _renewal(self, leases: Sequence[Lease]) -> Operation[Any]:
        waiting = [each for each in leases if each.state == "waiting"]
        holding = [each.id for each in leases if each.state == "held"]
        sent_at = monotonic()

        def renewed() -> None:
            is_full, *states = operation.result or [False, *["waiting"] * len(waiting)]
            for lease in leases:
                lease.cap_is_full = is_full
                lease.renewed_at = lease.renewed_at if operation.error else sent_at
            for lease, state in zip(waiting, states, strict=True):
                self._follow_waiter(lease, "expired" if state == "lost" else state)

        operation = self._operation("renew", leases[0], holding, [each.id for each in waiting])
        operation.on_done.append(renewed)
        return operation

    def _operation(self, function: str, lease: Lease, *arguments: object) -> Operation[Any]:
        name = f"{lease.cap.name}\0".encode() + lease.client
        keys: list[Key] = [("leases", name), ("queue", name)]
        cap = {
            "limit": lease.cap.limit,
            "lifetime": LIFETIME,
            "awake_for": _AWAKE_FOR * _RENEW_WAITERS_EVERY,
            "claim_within": _CLAIM_WITHIN * _RENEW_WAITERS_EVERY,
            "channel": self._channels,
        }
        return Operation([f"leases.{function}", cap, *arguments], keys)

    def _answered(self, lease: Lease, operation: Operation[Any]) -> None:
        self._move(lease, operation.result or "lost")
        if lease.state == "waiting" and not self.is_listening:
            self._last_waiter_at, self._renew_waiters_at = monotonic(), 0.0
            self._wake()

    def _release_again(self, lease: Lease, reply: str) -> None:
        if lease.state == "released" and reply in ("held", "waiting"):  # it was overtaken
            self.release(lease)

    def _follow_waiter(self, lease: Lease, state: State) -> None:
        """Acts on news of a waiter. Old news of a slot is checked, as it may have gone since."""
        if state != "held" or monotonic() < lease.renewed_at + _AWAKE_FOR * _RENEW_WAITERS_EVERY:
            self._move(lease, state)
        if state == "held":
            self._granted.append(lease)
            self._wake()

    def _retry_release(self, lease: Lease, expires_at: float, operation: Operation[Any]) -> None:
        if operation.error:
            self._released[lease] = expires_at

    def _move(self, lease: Lease, state: State) -> None:
        """Changes a state, unless it is decided: a message can overtake the reply "waiting"."""
        with self._lock:
            if lease.state not in ("asking", "waiting"):
                return
            lease.state = state
        if state != "waiting":
            lease.waiter.granted = state == "held"
            lease.waiter.notify()
