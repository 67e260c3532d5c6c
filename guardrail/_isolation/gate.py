"""Isolation as a gate. Its token is a `Waiting`, and then a `_Running`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from guardrail._core.context import GuardContext
from guardrail._core.counters import ISOLATED, OVERLOAD
from guardrail._core.gate import Gate, Passage, Verdict
from guardrail._core.refusal import Refusal, Refusals
from guardrail._core.request import Request
from guardrail._core.waits import Pause
from guardrail._isolation.cap import ON
from guardrail._isolation.isolator import Isolator
from guardrail._isolation.pools import Pool
from guardrail._isolation.reserve import Waiting
from guardrail._isolation.usage import LONG, RouteUsage

# Waiters look again after a quarter of their wait so far, as other workers wake nobody.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2
_FITS_AFTER = 1.0  # seconds of waiting for the reserve, in which its pool has not filled
_UNDISTURBED = 0.8  # of a request's time, with no other arriving: it has blocked the loop


class IsolationUse(NamedTuple):
    """How one route is isolated."""

    route: str
    refusals: Refusals
    usage_at: Callable[[str], RouteUsage]  # by path
    pool: Pool | None
    timeout: float
    is_write: bool


@dataclass(slots=True)
class _Running:
    usage: RouteUsage
    pool: Pool | None  # with its route isolated, that may be the workers


class UsageGate(Gate):
    """Records what a route's requests hold, and how long they wait. It stops none."""

    def __init__(self, context: GuardContext, isolator: Isolator, use: IsolationUse) -> None:
        self.context, self.isolator, self.use = context, isolator, use
        # Without a thread, an open stream holds nothing.
        self.unused_hooks = ("first_chunk",) if use.pool else ("left",)

    def enter(self, permit: Passage, now: float) -> Verdict:
        if self not in permit.tokens:
            usage, pool = self._usage_of(permit, now), self.use.pool
            if pool:
                pool.join(permit, usage.key, now)
            permit.tokens[self], usage.running[permit] = _Running(usage, pool), now
        return None

    def undo(self, permit: Passage, now: float) -> None:
        self._leave(permit)
        if permit.client_left or permit.is_shed:
            self._note_waits(permit, now, self._usage_of(permit, now), permit.held)

    def first_chunk(self, permit: Passage, latency: float | None) -> None:
        with self.context.store.thread_lock:
            self._end(permit, permit.clock(), latency)

    def left(self, permit: Passage, now: float) -> None:
        assert permit.started is not None
        uploading = permit.paused_for if permit.request.blocks_a_thread else 0.0
        self._end(permit, now, now - permit.started + uploading)

    def _usage_of(self, permit: Passage, now: float) -> RouteUsage:
        usage = self.use.usage_at(permit.request.path)
        usage.route, usage.seen_at = self.use.route, now
        self.isolator.active[usage] = self.use.pool
        return usage

    def _leave(self, permit: Passage) -> RouteUsage | None:
        if not isinstance(token := permit.tokens.pop(self, None), _Running):
            return None
        del token.usage.running[permit]
        if token.pool:
            token.pool.leave(permit)
        return token.usage

    def _end(self, permit: Passage, now: float, seconds: float | None) -> None:
        if not (usage := self._leave(permit)) or seconds is None:
            return
        context, isolator = self.context, self.isolator
        isolator.reserve.note_end(usage, seconds)
        # While there is a queue, every request's wait is read, and all work counts towards blame.
        if permit.waited is None and usage.is_routine(seconds) and not isolator.is_isolating():
            return
        is_undisturbed = now - context.last_arrival > _UNDISTURBED * seconds
        blocks = seconds > LONG and is_undisturbed and context.pool.has_a_loop
        usage.blocks = usage.blocks + 1 if blocks else 0
        isolator.note_end(now, usage, self.use.pool, seconds)
        delay = min(seconds, usage.latency) - usage.baseline
        self._note_waits(permit, now, usage, permit.held + delay)

    def _note_waits(self, permit: Passage, now: float, usage: RouteUsage, inside: float) -> None:
        isolator, queued = self.isolator, permit.queued
        if isolator.is_isolating():
            isolator.note_wait(now, usage, permit.arrived - queued, queued, inside)
        if (waited := queued + inside) < LONG or permit.is_impatient:
            return
        usage.is_held = permit.held > 0
        is_inside, is_too_long = inside > queued, waited > self.use.timeout
        if permit.client_left:
            usage.left_at = now
        if permit.client_left or permit.is_shed or is_too_long:
            isolator.note_harm(now, usage, waited, is_inside, is_too_long or self._is_vital())
        else:
            isolator.note_patience(waited, is_inside)

    def _is_vital(self) -> bool:
        return False


class HealthCheckGate(UsageGate):
    """Reads a health check's wait too. Checks are rare, so one that gives up is harm enough."""

    read_wait: Callable[[Request], float]

    def prepare(self, permit: Passage, now: float) -> None:
        permit.queued = self.read_wait(permit.request)
        permit.client_left = permit.queued > LONG and permit.request.has_left()

    def _is_vital(self) -> bool:
        return True


class IsolationGate(UsageGate):
    """Keeps a request from a pool's reserve, and holds an isolated route to its cap."""

    policy = "overload"

    def enter(self, permit: Passage, now: float) -> Verdict:
        if isinstance(wait := permit.tokens.get(self), _Running):
            return None
        usage, isolator = self._usage_of(permit, now), self.isolator
        isolation, pool = isolator.find(usage, self.use.pool)
        if pool:
            pool.join(permit, usage.key, now)
        verdict: Verdict = None
        if isolation and not isolator.admits(now, permit, usage, isolation, pool):
            wait = wait or Waiting(now)
            is_refused = isolation.state == ON or now - wait.since > self.use.timeout / 2
            verdict = self._refuse(ISOLATED) if is_refused else self._pause(permit, now, wait)
        elif (
            pool and not (isolation and isolation.is_of_a_pool) and (wait or pool.is_into_reserve())
        ):
            verdict = self._ask_for_reserve(permit, now, usage, pool, wait or Waiting(now))
        if verdict is None:
            permit.is_isolated = isolation is not None
            permit.tokens[self], usage.running[permit] = _Running(usage, pool), now
        elif pool:
            pool.leave(permit)
        return verdict

    def recheck(self, permit: Passage, now: float) -> Refusal | None:
        """Refuses a request that has waited further on, while its route became isolated."""
        if isinstance(token := permit.tokens.get(self), _Running) and not permit.is_isolated:
            isolation, _ = self.isolator.find(token.usage, token.pool)
            if isolation and len(token.usage.running) > isolation.slots():
                return self._refuse(ISOLATED) if isolation.state == ON else None
            permit.is_isolated = isolation is not None
        return None

    def _ask_for_reserve(
        self, permit: Passage, now: float, usage: RouteUsage, pool: Pool, wait: Waiting
    ) -> Refusal | Pause | None:
        isolator, reserve, timeout = self.isolator, self.isolator.reserve, self.use.timeout
        holders, size = pool.holders(but=permit), pool.size()
        reserve.watch(now, usage, holders, wait)
        if len(holders) < pool.unreserved():
            return None
        if not (stuck_for := reserve.stuck_for(now, usage, holders, size)):
            must_wait = reserve.is_precaution_due(usage, wait, size, permit.queued)
            return self._pause(permit, now, wait) if must_wait else None
        waited = permit.queued + now - wait.since
        takes_the_last = sum(now - each.since > LONG for each in holders) + 1 >= size
        is_harmful = isolator.has_any(pool) or (takes_the_last and stuck_for > timeout)
        if pool.is_too_small(self.context.counters(self.use.route).queued):
            is_harmful |= waited > timeout / 4 and stuck_for > timeout / 2
        elif now - wait.since > _FITS_AFTER and not is_harmful:
            return None
        if permit.client_left and not (wait.has_left or permit.is_impatient):
            wait.has_left = True
            is_harmful |= isolator.waiters_who_left.left(now, waited)
        if not is_harmful:
            return self._pause(permit, now, wait)
        pool.leave(permit)
        isolator.isolate(now, usage, pool)
        return self._refuse(ISOLATED)

    def _pause(self, permit: Passage, now: float, wait: Waiting) -> Refusal | Pause | None:
        if permit.client_left and not self.use.is_write:
            return self._refuse(OVERLOAD)
        if permit.pause and permit.pause.must_end:
            return None
        permit.tokens[self] = wait
        seconds = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, (now - wait.since) / 4))
        return Pause(self.context.store, seconds, is_queued=True, outlasts_client=True)

    def _refuse(self, reason: int) -> Refusal:
        return self.use.refusals.make(reason)


class SparingGate(Gate):
    """Comes first in shadow mode, where the queue that a cap would have ended is still there."""

    def __init__(self, isolator: Isolator) -> None:
        self._isolator = isolator

    def prepare(self, permit: Passage, now: float) -> None:
        permit.is_spared = self._isolator.is_isolating()
