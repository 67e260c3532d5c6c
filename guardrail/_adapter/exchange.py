"""One HTTP request or WebSocket under one guard: what the ASGI and WSGI adapters have in common."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from guardrail._adapter.deadlines import deadline_of
from guardrail._adapter.refunds import WORK_TAKES, give_back, without_work
from guardrail._adapter.waits import WaitReader
from guardrail._core.counters import ABANDONED, FAILURE, IGNORED, REFUSED_INSIDE
from guardrail._core.gate import NO_STATUS
from guardrail._core.permit import Permit
from guardrail._core.refusal import (
    ERROR,
    RATE_HEADERS,
    REASON_HEADER,
    SERVER_ERROR,
    Cause,
    LimitRefused,
    Refusal,
    Refused,
    passed_on,
    refused_behind,
    was_handled,
)
from guardrail._core.request import QueueWait, Request, Transfer
from guardrail._core.response import Headers, Recorder, Response
from guardrail._core.route import Route
from guardrail._core.waits import AskRedis
from guardrail._deadline.deadline import Deadline
from guardrail._deadline.timed_out import is_callers, refusal_for, timed_out_in
from guardrail._rate_limit.free_responses import Url, is_free
from guardrail._rate_limit.headers import SHOWN, rate_values
from guardrail._reporter import log

EXCHANGE = (
    "guardrail.exchange"  # its key in a scope or an environ, where the innermost guard's lies
)
_MOST_INNER = 100  # that can be given back; a handler may spend in a loop


class BaseExchange(Request, Transfer):
    """The `Request` that gates see. It holds its own permit, and those of its named limits."""

    has_client = True
    permit: Permit
    outer: "BaseExchange | None"  # under the guard around this one
    waits: WaitReader[Any]
    inner: tuple[Permit, ...]  # what its handler has spent from named rate limits
    is_special: bool  # its response needs a closer look, as when one of the next four is set
    holds: dict[object, Permit] | None = None  # named slots that must not outlast it
    escaped: BaseException | None = None  # a refusal; the 500 that the app makes of it is dropped
    refused: Refused | None = None  # the latest that its handler has met, and may answer itself
    own_status = SERVER_ERROR  # of a response that is not the app's
    recorder: Recorder | None = None
    is_replaced = False  # a stand-in has been sent, and the rest of the app's response is dropped
    is_passed_on = False  # its response is a refusal from further in
    _queue_wait: QueueWait | None = None
    _worked: Permit | None = None  # see `without_work`
    _without_work: Sequence[Permit] = ()  # before that refusal
    _refused_at = 0.0

    def choose_route(self, route: Route) -> Route:
        """Returns the route for a CORS preflight, if the request is one."""
        is_preflight = self.header("origin") and self.header("access-control-request-method")
        return route.preflight if route.preflight and is_preflight else route

    def connection(self) -> Any:
        """Returns what the adapter's `WaitReader` reads from."""
        raise NotImplementedError

    def url(self) -> Url:
        raise NotImplementedError

    def has_reached_handler(self) -> bool:
        """Returns whether the framework has shown that it has called a view."""
        return False

    def is_under(self, runtime: object) -> bool:
        """Returns whether the request has already met that guard."""
        return any(each.waits.runtime is runtime for each in self._and_outer())

    def queue_wait(self) -> QueueWait | None:
        self._queue_wait = self._queue_wait or self.waits.read(self.connection())[1]
        return self._queue_wait

    def has_left(self) -> bool:
        return self.waits.has_left(self.connection())

    def client_address(self) -> str | None:
        return self.waits.runtime.clients.address_as_text(self)

    def deadline(self) -> Deadline | None:
        """Returns its deadline: the earliest, under several guards."""
        found = (deadline_of(x.permit, x._queue_wait, x.waits.runtime) for x in self._and_outer())
        return min(filter(None, found), key=Deadline.time_left, default=None)

    def time_left(self) -> float | None:
        return deadline.time_left() if (deadline := self.deadline()) else None

    def deadline_header(self) -> str | None:
        names = (each.permit.route.options.deadline_header for each in self._and_outer())
        return next(filter(None, names), None)

    def watch_transfer(self) -> Transfer:
        self.is_watched = True
        return self

    def stall_timeout(self) -> float | None:
        return self.permit.route.options.stall_timeout

    def cut(self) -> None:
        self.is_cut = self.permit.client_left = True

    def begin_read(self, size: int = 0) -> None:
        """Records that the app waits for the client's upload, which is no part of its latency."""
        self.permit.begin_upload_wait()
        self.pending, self.receiving_since = size, self.permit.clock()

    def end_read(self, size: int) -> None:
        since, self.receiving_since = self.receiving_since, None
        self.waited += 0.0 if since is None else self.permit.clock() - since
        self.moved += size
        self.permit.end_upload_wait()

    def add_inner(self, permit: Permit) -> None:
        """Keeps a named limit's permit for the response's headers, and for refunds."""
        if not self.permit.status:
            self.inner = (*self.inner[-_MOST_INNER:], permit) if self.inner else (permit,)
            if permit.route.options.counts_by_status:
                self.is_special = True

    def keep_hold(self, name: object, permit: Permit) -> bool:
        """Keeps a named cap's slot, to free when the request ends. Returns False if it cannot.

        For a view's slot, `name` is the limit's name. For a generator's it is the permit itself:
        such a slot is freed only if the response is broken off, as the generator may run on.
        """
        if self.permit.is_released or (name is not permit and self.permit.status):
            return False
        if self.holds is None:
            self.holds, self.is_special = {}, True
        return self.holds.setdefault(name, permit) is permit

    def forget_hold(self, name: object) -> Permit | None:
        return self.holds.pop(name, None) if self.holds else None

    def keep_start_back(self) -> None:
        """Keeps the response's start until a body comes, where the protocol allows that."""

    async def let_start_go(self) -> None:
        """Ends one `keep_start_back`."""

    def settle(self, status: int, headers: Headers) -> AskRedis | None:
        """Gives back what a response does not count. Take any wait before the client has it."""
        options = self.permit.route.options
        if self.refused and status in _REFUSING:  # the app answers as the guard would
            has_worked = self.permit.clock() - self._refused_at > WORK_TAKES
            self._was_not_served(status, () if has_worked else self._without_work)
        elif (
            status in options.free_statuses
            and not self.has_reached_handler()
            and is_free(status, headers, self.url(), options.has_handler)
        ):
            return self._refund(status, (self.permit, *self.inner), may_wait=True)
        elif options.counts_by_status or (
            self.inner and any(each.route.options.counts_by_status for each in self.inner)
        ):
            return self._refund(status, may_wait=True)
        return None

    def own_headers(self) -> Headers:
        """Returns the headers to add to a response of the guard's own."""
        cors = self.permit.route.options.cors
        return [*(cors.headers(self.header("origin")) if cors else ()), *self._rate_headers()]

    def record_response(self, recorder: Recorder) -> None:
        self.recorder, self.is_special = recorder, True

    def stand_in_for(self, status: int, headers: Headers = ()) -> Response | None:
        """Returns what to send in place of a response, if that is an error or a refusal."""
        if not (permit := self.permit).route.stand_in:
            return None
        named = {name.lower(): value for name, value in headers}
        reason = named.get(REASON_HEADER.lower()) or (ERROR if status >= SERVER_ERROR else None)
        is_over_its_limit = permit.started is None or permit.outcome == REFUSED_INSIDE
        if not reason or (reason in _OWN_FAULT and is_over_its_limit):
            return None
        if (response := permit.stand_in(status, reason)) is None:
            return None
        self.recorder, self.is_replaced, self.is_special = None, True, True
        if any(name.lower() == _ALLOWS_ORIGIN for name, _ in response.headers):
            return response.plus(self._rate_headers())
        of_the_app = [each for each in headers if each[0].lower().startswith("access-control-")]
        return response.plus(
            [*of_the_app, *self._rate_headers()] if of_the_app else self.own_headers()
        )

    def stand_in_for_error(self, error: BaseException | None) -> Response | None:
        """Returns what to send as the app has raised or sent nothing. It logs such an error."""
        response = (
            None
            if self.permit.status or self.permit.is_complete
            else self.stand_in_for(SERVER_ERROR)
        )
        if error and (response or self.is_replaced):
            log(logging.ERROR, f"{self.permit.route.name} raised; its client got a stand-in", error)
        return response

    def note_work(self, dependency: str | None = None) -> None:
        self._worked, self._without_work = self.inner[-1] if self.inner else self.permit, ()
        if self.refused and self.refused.dependency == dependency:
            self.refused = None

    def note_refusal(self, refused: Refused | None, named: Permit | None = None) -> None:
        """Records a refusal that the handler meets: for a named limit's, with that one's permit."""
        guards = [*self._and_outer()]
        spent = [each for guard in guards[::-1] for each in (guard.permit, *guard.inner)]
        worked = next((each._worked for each in guards if each._worked), None)
        whole = [*without_work(spent, named, worked)] if named else ()
        for each in guards:
            each.refused, each._without_work, each.is_special = refused, whole, True
            each._refused_at = each.permit.clock()

    def note_error(self, error: BaseException | None = None) -> None:
        """Records that the app is making a 500. If a refusal is behind it, that takes its place.

        The error is the one being handled. If none is, the app has swallowed it.
        """
        error = error or sys.exception()
        swallowed = None if not self.refused or was_handled(self.refused) else self.refused
        if refused := (timed_out_in(error) or refused_behind(error)) if error else swallowed:
            if not (self.is_passed_on or self.permit.marked == FAILURE):
                self.escaped, self.is_special = refused, True
        elif self.refused:  # the handler has dealt with that, and then failed
            self.note_refusal(None)

    def pass_on(self, error: BaseException) -> Refusal | None:
        """Returns the response to a refusal that has escaped the handler, which is no failure.

        A dependency's time-out gets one too. Any other error gets None, as do all once the
        response has started.
        """
        permit = self.permit
        if timed_out := timed_out_in(error):
            return None if permit.status or permit.is_complete else self._time_out(timed_out)
        if (refused := refused_behind(error)) is None:
            return None
        if permit.status or permit.is_complete:
            permit.mark(IGNORED)
            return None
        if not isinstance(error, Refused | BaseExceptionGroup):
            permit.route.context.reporter.once(_WRAPPED.format(type(error).__name__), error)
        refusal = passed_on(refused, self.method.upper(), permit.route.options.fallback)
        outcome, whole = IGNORED, self._without_work if refused is self.refused else ()
        if isinstance(refused, LimitRefused) and permit.outcome is None:
            self.report_named_refusal(refused)
            outcome = REFUSED_INSIDE
        self._was_not_served(refusal.response.status, whole, outcome)
        return refusal

    def tell_outer_guards(self, refusal: Refusal) -> None:
        """Records that this guard refuses, which is no failure to those around it."""
        has_run = self.permit.started is not None
        for outer in self.outer._and_outer() if self.outer else ():
            whole = self._without_work if has_run else (outer.permit, *outer.inner)
            outcome = FAILURE if self.permit.marked == FAILURE else IGNORED
            outer._was_not_served(refusal.response.status, whole, outcome)

    def report_named_refusal(self, refused: LimitRefused, is_shadow: bool = False) -> None:
        route, cause = self.permit.route, Cause(limit=refused.limit, key=refused.key)
        with route.context.store.thread_lock:
            route.context.count_refusal(route.name, refused.code, is_shadow, cause)
        route.report_refusal(self, refused.code, refused.retry_after, is_shadow, cause)

    def close(self) -> None:
        """Ends the request. Calling again does nothing."""
        permit = self.permit
        if not (permit.status or permit.is_released):
            self._refund(self.own_status if permit.outcome == FAILURE else NO_STATUS)
        permit.release()
        if self.is_special:
            self._release_holds()
            self.refused = self.escaped = None  # their tracebacks refer back to this
        if self.outer is None:
            self.raw.pop(EXCHANGE, None)
        elif self.raw.get(EXCHANGE) is self:
            self.raw[EXCHANGE] = self.outer

    def _release_holds(self) -> None:
        was_broken_off = self.permit.client_left or not self.permit.is_complete
        while self.holds:
            name, held = self.holds.popitem()
            if was_broken_off or name is not held:
                held.release()

    def _rate_headers(self) -> Headers:
        values = rate_values(self.permit, self.inner)
        return [*zip(RATE_HEADERS, map(str, values), strict=True)] if values else ()

    def _and_outer(self) -> Iterator["BaseExchange"]:
        yield self
        if self.outer:
            yield from self.outer._and_outer()

    def _time_out(self, error: BaseException) -> Refusal:
        """Records that a dependency's time-out has escaped, and returns the response."""
        permit = self.permit
        refusal = refusal_for(error, self.method.upper(), permit.route.options.fallback)
        outcome = ABANDONED if is_callers(error) or permit.client_left else FAILURE
        self._was_not_served(refusal.response.status, (), permit.marked or outcome)
        return refusal

    def _was_not_served(self, status: int, whole: Sequence[Permit], outcome: int = IGNORED) -> None:
        """Records that its response is a refusal from further in."""
        self.permit.marked, self.is_passed_on, self.is_special = outcome, True, True
        self.permit.record()
        self._refund(status, whole)
        if isinstance(self.refused, LimitRefused):  # the refusal has its own headers
            self.inner = ()
            self.permit.tokens.pop(SHOWN, None)

    def _refund(
        self, status: int, whole: Sequence[Permit] = (), may_wait: bool = False
    ) -> AskRedis | None:
        deadline = self.permit.tokens.get(Deadline)
        if (
            deadline
            and deadline.is_to_blame(status)
            and (status >= SERVER_ERROR or self.is_passed_on)
        ):
            status, whole = NO_STATUS, ()  # or a client could choose one that is not counted
        refunds = give_back((self.permit, *self.inner), status, whole)
        if refunds and (redis := self.permit.route.context.redis):
            if may_wait and redis.is_usable():
                return AskRedis(redis.connection, *refunds)
            redis.later(*refunds)
        return None


_WRAPPED = "a refusal came out of the app as a {}, so the client got the refusal"
_OWN_FAULT, _ALLOWS_ORIGIN = ("rate_limit", "client_concurrency"), "access-control-allow-origin"
_REFUSING = HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS

current = ContextVar[BaseExchange | None]("guardrail request", default=None)
set_current, reset_current = current.set, current.reset


def noted(refused: Refused, named: Permit | None = None) -> Refused:
    """Tells the current request of a refusal that is about to be raised, and returns that."""
    if exchange := current.get():
        exchange.note_refusal(refused, named)
    return refused


def exchanges_of(request: object) -> list[BaseExchange]:
    """Returns one for each guard that a framework's request has met, the innermost first."""
    exchange = raw_request(request).get(EXCHANGE)
    return [*exchange._and_outer()] if exchange else []


def raw_request(request: object) -> Mapping[str, Any]:
    """Returns the scope or the environ of a framework's request, which may be one itself."""
    for holder in (getattr(request, "scope", None), getattr(request, "environ", None), request):
        if isinstance(holder, Mapping):
            return holder
    raise TypeError(f"pass the request, its scope or its environ, not a {type(request).__name__}")
