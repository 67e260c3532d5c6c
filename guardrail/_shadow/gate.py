"""Shadow mode: predicts what enforcing would do, while the request runs as if unguarded.

A second permit takes the request through the gates that are in shadow mode, on a clock of its own.
Where that permit would have to wait, only it waits. All that the real request then does happens to
it that much later, so it holds its slots for as long as the request would have.

A cap that several workers or servers share can seem full for up to 100 ms too long.
"""

from collections.abc import Callable
from functools import partial

from guardrail._core.drivers import decline_pause, drive, drive_async
from guardrail._core.gate import Gate, Passage
from guardrail._core.permit import Permit
from guardrail._core.refusal import Refusal
from guardrail._core.route import Route
from guardrail._core.waits import AskRedis, Pause, Wait
from guardrail._redis.script import Operation

_Event = Callable[[Permit], object]
_HAS_RESPONDED = "shadow has responded"  # a token's key


class ShadowGate(Gate):
    """Wraps a route's shadow gates, and lets every request pass. Its token is a `_Prediction`."""

    def __init__(self, route: Route) -> None:
        self.route = route

    def enter(self, permit: Passage, now: float) -> Wait | None:
        if self in permit.tokens:
            return None
        second = Permit(self.route, permit.request)
        second.is_impatient = permit.is_impatient
        permit.tokens[self] = prediction = _Prediction(second)
        return prediction

    def undo(self, permit: Passage, now: float) -> None:
        self.left(permit, now)

    def paused(self, permit: Passage, now: float) -> None:
        self._repeat(permit, Permit.begin_upload_wait)

    def resumed(self, permit: Passage, now: float) -> None:
        self._repeat(permit, Permit.end_upload_wait)

    def refund(self, permit: Passage, status: int | None) -> Operation[None] | None:
        def refund(second: Permit) -> None:
            if (refunds := second.refund(status)) and (redis := self.route.context.redis):
                redis.later(*refunds)

        self._repeat(permit, refund)
        return None

    def decided(self, permit: Passage, now: float) -> None:
        # If a status has decided it, `responded` follows, and the second permit judges that itself.
        if not permit.status or _HAS_RESPONDED in permit.tokens:
            self.broke_off(permit, now)

    def responded(self, permit: Passage, now: float) -> None:
        permit.tokens[_HAS_RESPONDED] = True
        self._repeat(permit, partial(Permit.respond, status=permit.status))

    def first_chunk(self, permit: Passage, latency: float | None) -> None:
        if latency is not None:
            self._repeat(permit, partial(Permit.first_chunk, is_empty=latency == permit.latency))

    def broke_off(self, permit: Passage, now: float) -> None:
        if permit.outcome is not None:
            self._repeat(permit, partial(Permit.record, outcome=permit.outcome))

    def left(self, permit: Passage, now: float) -> None:
        self._repeat(permit, Permit.release)
        permit.tokens.pop(self, None)

    def _repeat(self, permit: Passage, event: _Event) -> None:
        known = permit.client_left, permit.is_complete, permit.marked

        def happen(second: Permit) -> None:
            second.client_left, second.is_complete, second.marked = known
            event(second)

        if prediction := permit.tokens.get(self):
            prediction.note(happen)


class _Prediction(Wait):
    """Drives the second permit. The real request waits for its arrival, up to its first pause."""

    def __init__(self, permit: Permit) -> None:
        self._permit, self._context = permit, permit.route.context
        self._timeline = self._context.timeline
        permit.clock = lambda: self._now
        self._now = self._arrived = 0.0
        self._wait: Wait | None = None
        self._delay = 0.0  # from its arrival to its start
        self._times_hurried = self._timeline.times_hurried
        self._early: list[tuple[float, _Event]] = []  # what happened before it started

    def block(self) -> None:
        self._follow(drive(self._permit, self._arrive(), lambda pause: False))

    async def wait(self) -> None:
        self._follow(await drive_async(self._permit, self._arrive(), decline_pause))

    def note(self, event: _Event) -> None:
        """Records what the real request does now. It may be called under a lock."""
        self._timeline.add(now := self._context.clock(), partial(self._put_off, now, event))
        self._context.store.deferred.append(self._timeline.advance)

    def _arrive(self) -> Refusal | Wait | None:
        self._timeline.advance()
        self._now = self._arrived = self._context.clock()
        return self._permit.admit()

    def _put_off(self, moment: float, event: _Event) -> None:
        if self._wait:
            self._early.append((moment, event))
        elif not self._permit.is_released:
            delay = self._delay if self._times_hurried == self._timeline.times_hurried else 0.0
            self._timeline.add(moment + delay, partial(self._happen, event))

    def _happen(self, event: _Event) -> None:
        self._now = self._timeline.now()
        event(self._permit)

    def _follow(self, step: Refusal | Wait | None) -> None:
        while isinstance(step, Wait) and not isinstance(step, Pause | AskRedis):
            step.block()  # a table must grow, which is rare
            step = self._permit.admit()
        self._wait = step if isinstance(step, Wait) else None
        timeline, wake, redis = self._timeline, partial(self._wake, step), self._context.redis
        if redis and isinstance(step, AskRedis):
            step.operations[-1].on_done.append(lambda: timeline.add(timeline.now(), wake))
            redis.later(*step.operations)
        elif isinstance(step, Pause):
            timeline.add(self._now + step.seconds, wake)
            if waiter := step.waiter:
                waiter.wake = lambda: timeline.add(timeline.now(), wake)
                if waiter.granted is not None:
                    waiter.notify()
        else:
            self._delay = self._now - self._arrived
            for moment, event in self._early:
                self._put_off(moment, event)

    def _wake(self, wait: object) -> None:
        if self._wait and self._wait is wait:
            self._now = max(self._now, self._timeline.now())
            self._follow(self._permit.admit())
