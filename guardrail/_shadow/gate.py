"""Shadow mode: predicts what enforcing would do, while the request runs as if unguarded.

A second permit takes the request through the policies that are being tried, on a clock of its own.
Where that permit would have to wait, only it waits. All that the real request then does happens to
it that much later, so it holds its slots for as long as the request would have.
"""

from collections.abc import Callable
from functools import partial

from guardrail._core.counters import SUCCESS
from guardrail._core.permit import Permit
from guardrail._core.refusal import Refusal
from guardrail._core.route import Route
from guardrail._core.waits import AskRedis, Job, Pause, Request, RunBlocking, Step

_Event = Callable[[Permit], object]


class ShadowedPermit(Permit):
    """The permit of a request on whose route something is being tried."""

    def __init__(self, route: Route, path: str = "") -> None:
        super().__init__(route, path)
        self._path = path
        self._prediction: _Prediction | None = None

    def admit(self, request: Request, done: Step | None = None) -> Refusal | Step | None:
        if self._prediction is None:
            if (result := super().admit(request, done)) or not self.route.shadow:
                return result
            self._prediction, done = _Prediction(self.route.shadow, self._path, request), None
        return self._prediction.arrive(done)

    def record(self, outcome: int = SUCCESS, status: int | None = None) -> None:
        super().record(outcome, status)
        self._repeat(lambda permit: permit.record(outcome, status))

    def first_chunk(self, request: Request, is_empty: bool = False) -> None:
        super().first_chunk(request, is_empty)
        self._repeat(lambda permit: permit.first_chunk(request, is_empty))

    def release(self) -> None:
        super().release()
        self._repeat(Permit.release)
        self._prediction = None

    def mark(self, outcome: int) -> None:
        super().mark(outcome)
        self._repeat(lambda permit: permit.mark(outcome))

    def refund(self, is_awaited: bool = False, status: int | None = None) -> AskRedis | None:
        self._repeat(lambda permit: permit.refund(status=status))
        return super().refund(is_awaited, status)

    def pause(self) -> None:
        super().pause()
        self._repeat(Permit.pause)

    def resume(self) -> None:
        super().resume()
        self._repeat(Permit.resume)

    def _repeat(self, event: _Event) -> None:
        known = self.client_left, self.response_is_complete

        def happen(permit: Permit) -> None:
            permit.client_left, permit.response_is_complete = known
            event(permit)

        if self._prediction:
            self._prediction.note(happen)


class _Prediction:
    """The adapter of the second permit. After its arrival, only the timeline calls it."""

    def __init__(self, route: Route, path: str, request: Request) -> None:
        self._permit, self._request = Permit(route, path), request
        self._timeline, self._clock = route.state.timeline, route.state.clock
        self._redis = route.state.redis
        self._permit.clock = lambda: self._now
        self._now = self._arrived = 0.0
        self._pause: Pause | AskRedis | None = None
        self._delay = 0.0  # from its arrival to its start
        self._early: list[tuple[float, _Event]] = []  # what happened before it started

    def arrive(self, done: Step | None) -> Job | None:
        """Returns the steps that only the real adapter can take. They come before any pause."""
        self._timeline.advance()
        self._now = self._arrived = self._clock()
        step = self._permit.admit(self._request, done)
        if isinstance(step, Job):
            return step
        self._follow(step)
        return None

    def note(self, event: _Event) -> None:
        """Takes in what the real request does now."""
        self._timeline.add(now := self._clock(), partial(self._put_off, now, event))
        self._timeline.advance()

    def _put_off(self, moment: float, event: _Event) -> None:
        if self._pause:
            self._early.append((moment, event))
        elif not self._permit.is_released:
            self._timeline.add(moment + self._delay, partial(self._happen, event))

    def _happen(self, event: _Event) -> None:
        self._now = self._timeline.now()
        event(self._permit)

    def _follow(self, step: Refusal | Step | None) -> None:
        while isinstance(step, RunBlocking):  # a table must grow, which is rare
            step.function()
            step = self._permit.admit(self._request, step)
        self._pause = step if isinstance(step, Pause | AskRedis) else None
        timeline, wake, redis = self._timeline, partial(self._wake, step), self._redis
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

    def _wake(self, pause: object) -> None:
        if self._pause and self._pause is pause:
            self._now = max(self._now, self._timeline.now())
            self._follow(self._permit.admit(self._request, self._pause))
