"""The gates of caps that one server counts: on everybody together, and for each key.

A rule, a named limit and a dependency all use these, and differ only in their `CapUse`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from guardrail._cap.keyed import KeyedLimiter
from guardrail._cap.limiter import CapLimiter
from guardrail._cap.settings import OwnedCap
from guardrail._cap.stalls import StalledClients
from guardrail._clients.functions import call_functions
from guardrail._clients.keys import EVERYBODY, KeyResolver, cause_of
from guardrail._core.context import GuardContext
from guardrail._core.counters import CLIENT_CONCURRENCY, CONCURRENCY, QUEUE_FULL, QUEUE_TIMEOUT
from guardrail._core.gate import Gate, Passage, Unlocked, Verdict
from guardrail._core.queue import LEVELS, Waiter
from guardrail._core.refusal import Cause, Refusal, Refusals
from guardrail._core.request import Request
from guardrail._core.waits import Pause, RunBlocking
from guardrail._redis.script import Operation
from guardrail._shared.table import TableFull


class CapUse(NamedTuple):
    """How one route uses its caps."""

    refusals: Refusals
    named_by: Mapping[str, str] = {}  # the rule that uses each named limit
    level: int = LEVELS["normal"]
    queueing_time: float = 0.0
    frees_on_response: bool = False
    cuts_stalls: bool = True
    read_wait: Callable[[Request], float] = lambda request: 0.0  # in front of the guard
    client_number: Callable[[Request], int] = lambda request: 0  # for turns in a queue


class CapGate(Gate):
    """What the gates of all caps have in common."""

    policy, is_shared = "cap", True
    next_cap: Gate | None = None  # in its route

    def __init__(
        self, context: GuardContext, cap: OwnedCap, use: CapUse, stalls: StalledClients
    ) -> None:
        self.cap, self.use, self.rule = cap, use, cap.owner.name
        self._context, self._stalls, self._allows = context, stalls, cap.config.describe()
        self.holders = stalls.holders if use.cuts_stalls else None
        self.unused_hooks = () if use.frees_on_response else ("responded",)

    def keys(self, permit: Passage) -> Sequence[bytes]:
        """Returns the keys of which the request needs a slot."""
        return (EVERYBODY,)

    def held(self, permit: Passage, now: float) -> int:
        """Returns how many slots the fullest of those keys has on this server."""
        raise NotImplementedError

    def is_full(self, permit: Passage) -> bool:
        raise NotImplementedError

    def refuse(self, reason: int) -> Refusal:
        raise NotImplementedError

    def peek(self, permit: Passage, now: float) -> Refusal | None:
        if self.use.queueing_time or not self.is_full(permit) or self._stalls.is_review_due(now):
            return None
        verdict = self.enter(permit, now)
        self.left(permit, now)
        return verdict if isinstance(verdict, Refusal) else None

    def ask_ahead(self, permit: Passage, now: float) -> list[Operation[Any]]:
        if not self.next_cap or self.use.queueing_time or self.peek(permit, now):
            return []  # a request that waits here must hold no later slot
        return self.next_cap.ask_ahead(permit, now)

    def cause(self, permit: Passage) -> Cause:
        config, key = self.cap.config, self.keys(permit)[-1]
        return cause_of(self.rule, self.use.named_by, self._allows, config.per, key)

    def undo(self, permit: Passage, now: float) -> None:
        self.left(permit, now)

    def responded(self, permit: Passage, now: float) -> None:
        self.left(permit, now)

    def before_waiting(self, permit: Passage, now: float) -> Unlocked | None:
        """Returns what must be done before a request waits for a full cap, or is refused."""
        if self.holders is not None and self._stalls.is_review_due(now):
            self._stalls.put_off_review(now)
            return Unlocked(self._stalls.review)
        if self.use.queueing_time and permit.waited is None:
            permit.waited = 0.0
            return Unlocked(partial(self._read_wait, permit))
        return None

    def level(self, permit: Passage) -> int:
        return self.use.level if permit.level is None else permit.level

    def queueing_time_left(self, permit: Passage, now: float) -> float:
        return self.use.queueing_time - (permit.waited or 0.0) - (now - permit.arrived)

    def _read_wait(self, permit: Passage) -> None:
        permit.waited = self.use.read_wait(permit.request)


class TotalGate(CapGate):
    """A cap on everybody together, with its queue. Its token is True, or else a `Waiter`."""

    def __init__(self, *arguments: Any, limiter: CapLimiter, with_waiters: set[CapLimiter]) -> None:
        """A limiter in `with_waiters` is told of the slots that other workers free."""
        super().__init__(*arguments)
        self.limiter, self._with_waiters = limiter, with_waiters

    def enter(self, permit: Passage, now: float) -> Verdict:
        tokens, limiter = permit.tokens, self.limiter
        if self in tokens:
            if not (granted := tokens[self].granted):
                return self.refuse(QUEUE_TIMEOUT if granted is None else QUEUE_FULL)
        elif (limiter.record.contended or not limiter.take(0)) and not limiter.acquire(
            now, self.level(permit)
        ):
            return self.before_waiting(permit, now) or self._queue(permit, now)
        tokens[self] = True
        if self.holders is not None:
            self.holders[permit] = permit.request.watch_transfer()
        return None

    def left(self, permit: Passage, now: float) -> None:
        token: bool | Waiter = permit.tokens.pop(self, False)
        if token is True:
            if self.holders:
                self.holders.pop(permit, None)
            self.limiter.release(now)
        elif token and token.granted:  # at the very moment at which it gave up
            self.limiter.release(now)
        elif token and token.granted is None:
            self.limiter.leave(now, token)

    def held(self, permit: Passage, now: float) -> int:
        return self.limiter.held(now)

    def is_full(self, permit: Passage) -> bool:
        return self.limiter.looks_full()

    def refuse(self, reason: int) -> Refusal:
        self.limiter.record.refusals += 1
        return self.use.refusals.make(reason)

    def _queue(self, permit: Passage, now: float) -> Refusal | Pause:
        use, request = self.use, permit.request
        if not use.queueing_time:
            return self.refuse(CONCURRENCY)
        if (seconds := self.queueing_time_left(permit, now)) <= 0:
            return self.refuse(QUEUE_TIMEOUT)
        client = use.client_number(request)
        if request.may_wait() and (
            waiter := self.limiter.enqueue(now, self.level(permit), request.blocks_a_thread, client)
        ):
            permit.tokens[self] = waiter
            self._with_waiters.add(self.limiter)
            return Pause(self._context.store, seconds, waiter, is_queued=True)
        return self.refuse(QUEUE_FULL)


class _KeyedClaim(NamedTuple):
    keys: Sequence[bytes]
    taken: list[bytes]  # those of which it has a slot so far


class KeyedGate(CapGate):
    """A cap for each client, key or user, for which nobody waits."""

    def __init__(self, *arguments: Any, limiter: KeyedLimiter, resolver: KeyResolver) -> None:
        super().__init__(*arguments)
        self.limiter, self._resolver = limiter, resolver
        self._refusals = self.use.refusals.with_fallback(self.cap.config.fallback)

    def prepare(self, permit: Passage, now: float) -> Verdict:
        resolver = self._resolver
        if resolver.has_functions and (
            wait := call_functions(permit, resolver.functions(permit.request))
        ):
            return wait
        if keys := resolver.keys(permit):
            permit.tokens[self] = _KeyedClaim(keys, [])
        return None

    def enter(self, permit: Passage, now: float) -> Verdict:
        if (claim := permit.tokens.get(self)) is None:
            return None
        for key in claim.keys[len(claim.taken) :]:
            try:
                if not self.limiter.take(key):
                    return self.before_waiting(permit, now) or self.refuse(CLIENT_CONCURRENCY)
            except TableFull as full:
                return RunBlocking(full.grow)
            claim.taken.append(key)
        if self.holders is not None:
            self.holders[permit] = permit.request.watch_transfer()
        return None

    def left(self, permit: Passage, now: float) -> None:
        if claim := permit.tokens.get(self):
            if self.holders:
                self.holders.pop(permit, None)
            while claim.taken:
                self.limiter.free(claim.taken.pop())

    def keys(self, permit: Passage) -> Sequence[bytes]:
        claim = permit.tokens.get(self)
        return claim.keys if claim else ()

    def held(self, permit: Passage, now: float) -> int:
        claim = permit.tokens.get(self)
        return max(map(self.limiter.held, claim.keys)) if claim else 0

    def is_full(self, permit: Passage) -> bool:
        return self.held(permit, 0.0) >= self.limiter.limit

    def refuse(self, reason: int) -> Refusal:
        self.limiter.status.refusals += 1
        return self._refusals.make(CLIENT_CONCURRENCY)
