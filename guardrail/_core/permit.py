"""One request's way through its route's gates, from start to end. An adapter calls, in turn:

    admit        may the request run? `drivers.py` takes any wait, and asks again
    respond      its response has started; or `record`, if it has an outcome and no status
    first_chunk  its client's wait is over
    release      the app is done, or will never run: all that it holds goes back, exactly once

None of them raises, blocks or does I/O.
"""

from bisect import bisect_left
from functools import partial
from typing import Any

from guardrail._core.counters import ABANDONED, BUCKETS, FAILURE, OUTCOMES, REFUSED_INSIDE, SUCCESS
from guardrail._core.gate import Passage, Unlocked, Verdict
from guardrail._core.refusal import Cause, Refusal
from guardrail._core.request import Request
from guardrail._core.response import Response
from guardrail._core.route import Hooks, Route, gate_of
from guardrail._core.waits import AskRedis, Pause, SkipGates, Wait
from guardrail._redis.script import Operation

_NO_REQUEST, _NO_CAUSE = Request(), Cause()
_FIRST = BUCKETS[0]
_MAY_HAVE_LEFT = 0.1  # seconds; a client that has waited for less is not worth a look


class Permit(Passage):
    """The right of one request to run. It knows no feature, and only calls its route's hooks."""

    awaits_chunk = False
    _refusal: Refusal | None = None  # once it is refused, and only waits for Redis's refund

    def __init__(self, route: Route, request: Request) -> None:
        # Reading a default from the class is slow, so what every request reads is set here.
        self.route, self.request, self.clock = route, request, route.clock
        self.tokens, self.outcome, self.marked = {}, None, None
        self.is_released = self.client_left = False
        self._rest: tuple[Hooks, Hooks] | None = None  # after a wait: what to prepare and enter
        self._paused_at: float | None = None

    def admit(self) -> Refusal | Wait | None:
        """Returns None if the request may run, a refusal, or a wait after which to call again."""
        route, verdict = self.route, None
        try:
            if route.deferred:  # the collector may have queued another request's release
                self._run_deferred()
            now = self.clock()
            if self._rest is None:
                self.arrived = now
                if now < route.shortcut_until:
                    self.route = route = route.shortcut
                elif route.options.is_inbound:
                    route.context.last_arrival = now
                prepare, enter = route.prepare, route.enter
            elif self._refusal:
                return self._refusal
            else:
                prepare, enter = self._rest
                if self.pause and self.pause.outlasts_client:
                    self.client_left |= self.request.has_left()
            if prepare:
                for hook in prepare:
                    try:
                        verdict = hook(self, now)
                    except Exception as error:
                        self._skip(hook, error)
                    if verdict is not None:
                        self._rest = prepare[prepare.index(hook) :], enter
                        with route.lock:
                            cause = self._halt(hook, verdict, self.clock())
                        return self._act_on(hook, verdict, cause)
            with route.lock:
                if enter:
                    now = self.clock()
                    for hook in enter:
                        try:
                            verdict = hook(self, now)
                        except Exception as error:
                            self._skip(hook, error)
                        if verdict is not None:
                            break
                if verdict is None:
                    self.started, self.awaits_chunk = now, route.awaits_chunk
                    route.starts[0] += 1
                    if self._rest or prepare:  # or else nothing has measured a wait
                        self._end_queueing(now)
                else:
                    if isinstance(verdict, SkipGates):
                        self._rest = (), ()
                    elif hook in route.after_a_wait:  # or else it has only looked again
                        self._rest = (), route.after_a_wait[hook]
                    cause = self._halt(hook, verdict, now)
            if verdict is not None:
                return self._act_on(hook, verdict, cause)
            if route.observer:
                route.observer.admitted(route.name, self.waited or 0.0)
            if route.deferred:
                self._run_deferred()
        except Exception as error:
            self._log("admission failed, so a request may have run unguarded", error)
            return verdict if isinstance(verdict, Refusal) else None
        return None

    def respond(self, status: int) -> None:
        """Records that the response has started, and counts the outcome that its status means.

        For one of the route's `plain_statuses`, setting `status` and calling `record` is the same.
        """
        route, self.status = self.route, status
        if status in route.options.failure_statuses:
            self.record(FAILURE)
        elif self.marked or not (self.awaits_chunk and route.options.times_first_chunk):
            self.record()
        try:
            if route.responded:
                with route.response_lock:
                    self._call(route.responded, self.clock())
            if route.observer:
                route.observer.annotate(route.name, self.waited or 0.0)
        except Exception as error:
            self._log("a response could not be recorded", error)
        if route.deferred:
            self._run_deferred()

    def record(self, outcome: int = SUCCESS) -> None:
        """Counts the outcome and the latency.

        Only the first call counts, except that a success stands only if the response is completed.
        """
        route = self.route
        if self.marked is not None:
            outcome = self.marked
        elif self.client_left and outcome == FAILURE:
            outcome = ABANDONED
        try:
            with route.response_lock:
                now = self.clock()
                if self.outcome is not None or self.started is None:
                    self._break_off(now, outcome)
                    may_have_left = False
                else:
                    if self._paused_at is not None:
                        self._end_pause(now)
                    self.outcome = outcome
                    self.latency = latency = now - self.started
                    route.latencies[bisect_left(BUCKETS, latency) if latency > _FIRST else 0] += 1
                    route.latency_sum[0] += latency
                    may_have_left = latency > _MAY_HAVE_LEFT or self.client_left
                    if route.decided:
                        for hook in route.decided:
                            try:
                                hook(self, now)
                            except Exception as error:
                                self._skip(hook, error)
            if may_have_left:
                self._count_any_departure()
            if route.deferred:
                self._run_deferred()
        except Exception as error:
            self._log("an outcome could not be recorded", error)

    def first_chunk(self, is_empty: bool = False) -> None:
        """Records that the client's wait is over, which the start of a stream does not show.

        An empty body counts as if it had come with the start, however long the stream stayed open.
        The call is needed only while it `awaits_chunk`.
        """
        if self.outcome is None and self.status:
            self.record()
        if self.awaits_chunk and self.outcome is not None and self.started is not None:
            self.awaits_chunk, route = False, self.route
            latency = self.latency if is_empty else self.clock() - self.started
            if not self.client_left and (latency or 0.0) + (self.waited or 0.0) > _MAY_HAVE_LEFT:
                self._count_any_departure()
            self._call(route.first_chunk, None if self.is_cut_short else latency)
            if route.deferred:
                self._run_deferred()

    def release(self) -> None:
        """Gives back all that it holds, and counts the request. Calling again does nothing."""
        if self.is_released:
            return
        self.is_released, route = True, self.route
        try:
            if (outcome := self.outcome) is None:
                outcome = self._abandon()
            if self.awaits_chunk:
                self._call(route.first_chunk, None)
            with route.leave_lock:
                if route.left and self.started is not None:
                    now = self.clock()
                    for hook in route.left:
                        try:
                            hook(self, now)
                        except Exception as error:
                            self._skip(hook, error)
                route.outcomes[outcome] += 1
            if route.observer:
                ending = None if outcome == REFUSED_INSIDE else OUTCOMES[outcome]
                route.observer.ended(route.name, ending, self.latency)
            if route.deferred:
                self._run_deferred()
        except Exception as error:
            self._log("a request's slots could not be given back", error)
        self.request = _NO_REQUEST  # it refers back to this, and both would wait for the collector

    def mark(self, outcome: int) -> None:
        """Fixes the outcome, whatever the status turns out to be."""
        self.marked = outcome
        if self.outcome is not None:
            self.record()

    def refund(self, status: int | None = None) -> list[Operation[None]]:
        """Gives back what `status` does not count, or for None all. Returns Redis's parts."""
        refunds = []
        with self.route.lock:
            for hook in self.route.refund:
                try:
                    refunds.append(hook(self, status))
                except Exception as error:
                    self._skip(hook, error)
        self._run_deferred()
        return [each for each in refunds if each]

    def stand_in(self, status: int, reason: str) -> Response | None:
        """Returns the first response that a gate has in place of this error or refusal."""
        response = None
        with self.route.context.store.thread_lock:
            for hook in self.route.stand_in:
                try:
                    response = response or hook(self, status, reason)
                except Exception as error:
                    self._skip(hook, error)
        self._run_deferred()
        return response

    def note_answer(self) -> None:
        with self.route.lock:
            self._call(self.route.answered, self.clock())

    def begin_upload_wait(self) -> None:
        """Stops the latency's clock while the app waits for the client's upload."""
        with self.route.response_lock:
            if self.started is not None and self.outcome is None and self._paused_at is None:
                self._paused_at = now = self.clock()
                self._call(self.route.paused, now)

    def end_upload_wait(self) -> None:
        with self.route.response_lock:
            self._end_pause(self.clock())
        self._run_deferred()

    def _count_any_departure(self) -> None:
        """Looks for the client, once the gates have learnt that the call worked, and how slowly."""
        route, self.client_left = self.route, self.client_left or self.request.has_left()
        if self.client_left:
            with route.response_lock:
                self.outcome = ABANDONED if self.outcome == SUCCESS else self.outcome
                if not route.is_shadow:
                    route.context.recent_departures[route.name] += 1

    def _end_queueing(self, now: float) -> None:
        if self.pause:
            self._set_pause(None)
        if self.waited is not None:
            self.waited += now - self.arrived
            self.route.counters.add_queueing_time(self.waited)

    def _halt(self, hook: Any, verdict: Verdict, now: float) -> Cause:
        """Records a gate's verdict, under the lock. Returns a refusal's cause."""
        route, cause = self.route, _NO_CAUSE
        if not isinstance(verdict, Refusal):
            if isinstance(verdict, Pause):
                self._set_pause(verdict)
            self._call(route.waits, now)
            return cause
        try:
            cause = gate_of(hook).cause(self)
        except Exception as error:
            self._skip(hook, error)
        if self.pause:
            self._set_pause(None)
        self._call(route.undo, now)
        route.context.count_refusal(route.name, verdict.reason, route.is_shadow, cause)
        self.waited = (self.waited or 0.0) + now - self.arrived
        return cause

    def _act_on(self, hook: Any, verdict: Verdict, cause: Cause) -> Refusal | Wait | None:
        """Does what follows from a verdict, with no lock held."""
        route = self.route
        if isinstance(verdict, Unlocked):
            try:
                verdict.function()
            except Exception as error:
                self._skip(hook, error)
            return self.admit()
        if isinstance(verdict, Refusal):
            request, self.request, self.is_released = self.request, _NO_REQUEST, True
            if route.name:  # a named limit's refusal is reported by the request that it ends
                facts = verdict.reason, verdict.retry_after, route.is_shadow, cause, self.waited
                route.report_refusal(request, *facts)
            if AskRedis in self.tokens:  # an `undo` must arrive before the client can ask again
                self._refusal, verdict = verdict, self.tokens.pop(AskRedis)
        if route.deferred:
            self._run_deferred()
        return verdict

    def _abandon(self) -> int:
        """Ends a request that has no outcome, because its client left or its task was cancelled."""
        route = self.route
        if self.started is not None:
            self.record(ABANDONED)
            return ABANDONED if self.outcome is None else self.outcome
        with route.lock:
            now = self.clock()
            if self.pause:
                self._end_queueing(now)
            self._call(route.undo, now)
            route.counters.started += 1
            route.counters.unanswered += 1
        return ABANDONED

    def _set_pause(self, pause: Pause | None) -> None:
        """Keeps the route's count of queued requests. Call it under the thread lock."""
        counters = self.route.counters
        if pause and pause.is_queued:
            counters.queued += 1
        if self.pause and self.pause.is_queued:
            counters.queued -= 1
        self.pause = pause

    def _break_off(self, now: float, outcome: int) -> None:
        if self.outcome == SUCCESS and outcome not in (SUCCESS, ABANDONED) and not self.is_complete:
            self.outcome = outcome
            self._call(self.route.broke_off, now)

    def _end_pause(self, now: float) -> None:
        if self.started is not None and (paused_at := self._paused_at) is not None:
            self.started += now - paused_at
            self.paused_for += now - paused_at
            self._paused_at = None
            self._call(self.route.resumed, now)

    def _call(self, hooks: Hooks, argument: float | None) -> None:
        for hook in hooks:
            try:
                hook(self, argument)
            except Exception as error:
                self._skip(hook, error)

    def _skip(self, hook: Any, error: Exception) -> None:
        message = f"{hook.__qualname__} failed and was left out; other limits still hold"
        self.route.deferred.append(partial(self._log, message, error))  # a lock may be held

    def _run_deferred(self) -> None:
        try:
            self.route.context.store.run_deferred()
        except Exception as error:
            self._log("a deferred task failed; serving goes on", error)

    def _log(self, message: str, error: Exception) -> None:
        self.route.context.reporter.once(message, error)
