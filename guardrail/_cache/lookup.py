"""One request's way through the cache: a stored response, another's, or a run of its own.

Of equal requests one leads, and the others wait for it. If it leaves, fails or takes long, one of
them leads next. Use it under the thread lock, but for the methods that take that themselves.
"""

from collections.abc import Hashable
from copy import copy
from http import HTTPStatus
from math import inf
from typing import NamedTuple

from guardrail._cache.keys import Asked
from guardrail._cache.settings import ResponseCache
from guardrail._cache.sharing import Terms, terms_of, withdraws
from guardrail._cache.store import Flight, Known, ResponseStore, Stored
from guardrail._core.context import GuardContext
from guardrail._core.counters import (
    ABANDONED,
    CACHE_RESULTS,
    DEADLINE,
    FAILURE,
    IGNORED,
    ISOLATED,
    REASONS,
    REFUSED_INSIDE,
    Counters,
)
from guardrail._core.gate import Passage
from guardrail._core.queue import Waiter
from guardrail._core.refusal import ERROR, REASON_HEADER, error_response, gateway_timeout
from guardrail._core.request import CLIENT_TIMEOUT
from guardrail._core.response import Headers, Response
from guardrail._core.waits import Pause

HIT, COALESCED, STALE, MISS, BYPASS = range(len(CACHE_RESULTS))

# A thread beyond this share waits only for so many seconds, if a stale response could free it.
_MOST_OF_A_POOL, _IN_THE_RESERVE_FOR = 0.75, 1.0
_TIMER_SLACK = 0.001  # so that a wait ends after its deadline, and not just before
_MOST_FAILURES = 2  # that one request waits for; taking turns to fail, the last would wait for all
_UNSHARED_FOR = 10.0
_SAY_NOTHING_OF_THE_RESOURCE = frozenset({206, 304, 408, 416, 429, *range(500, 600)})


class CacheUse(NamedTuple):
    """How one route uses a rule's cache."""

    context: GuardContext
    config: ResponseCache
    responses: ResponseStore
    counters: Counters
    client_timeout: float | None
    is_shadow: bool  # it counts what it would do, and every request runs


class Lookup:
    """A request that the cache may answer, and the recorder of its response if it runs."""

    is_running = False
    _led: Flight | None = None
    _followed: tuple[Flight, Waiter] | None = None
    _terms: Terms | None = None  # while its response is recorded
    _failures = 0
    _result: int | None = None

    def __init__(self, use: CacheUse, permit: Passage, asked: Asked) -> None:
        self._use, self._permit, self._asked = use, permit, asked
        self._responses, self._largest = use.responses, use.responses.largest_body
        self._leads_for = max(CLIENT_TIMEOUT, use.client_timeout or 0.0) / 2  # as it may hang
        # Under per="all" the app has not been told who is who, so it must say "public".
        self._needs_public = asked.is_signed_in and use.config.per == "all"

    def fresh(self, now: float) -> Response | None:
        """Returns a stored response, if one is fresh."""
        found = self._find(self._responses.known(self._asked))
        return self._serve(HIT, found, now) if found and self._is_fresh(found, now) else None

    def stand_in(self, now: float, reason: str) -> Response | None:
        """Returns a stored response in place of an error or a refusal, if one may serve so."""
        if self._led and self._permit.started is not None and not self._is_own_fault():
            self._end_flight(failure=reason)
        found = self._find(self._responses.known(self._asked))
        if found and self._is_fresh(found, now):
            return self._serve(HIT, found, now)
        return self._serve(STALE, found, now, reason) if found and self._has_stale(now) else None

    def has_a_stand_in(self, now: float) -> bool:
        found = not self._use.is_shadow and self._find(self._responses.known(self._asked))
        return bool(found and (self._is_fresh(found, now) or self._has_stale(now)))

    def step(self, now: float) -> Response | Pause | None:
        """Returns a response, or a pause after which to call again, or None to run the handler."""
        if (response := self._after_waiting(now) or self.fresh(now)) or self._result is not None:
            return response  # in shadow mode there is none
        asked, responses = self._asked, self._responses
        known = responses.known(asked)
        self._key: Hashable = asked.variant(known.vary, known.is_public)
        is_unshared = responses.is_unshared(self._key, now)
        goes_past = is_unshared or (self._needs_public and not known.is_public)
        flight = None if goes_past else responses.flights.get(self._key)
        if flight and now < flight.led_at + self._leads_for:
            if not self._use.is_shadow:
                return self._follow(flight, now)
            self._count(COALESCED)
            return None
        if asked.may_lead and not goes_past:
            self._led = responses.flights[self._key] = flight or Flight(self._key, asked.path)
            self._led.leaders, self._led.led_at = self._led.leaders + 1, now
        if asked.may_be_stored:
            responses.running[self] = asked.path
            self._permit.request.record_response(self)
        self.is_running, self._goes_past = True, goes_past
        self._session = copy(self._permit.request.raw.get("session"))
        return None

    def wait_in_this_thread(self) -> Response | None:
        """Blocks for a response, or returns None to run the handler. It takes the lock."""
        context = self._use.context
        while True:
            with context.store.thread_lock:
                step = self.step(context.clock())
            if not isinstance(step, Pause):
                return step
            step.block()

    def start(self, status: int, headers: Headers) -> None:
        """Hears of its response's start. It takes the lock."""
        if self._is_own_fault():  # it ends as if it had left
            return
        self._status, self._headers = status, [*headers]
        self._terms = self._allowed(terms_of(status, headers))
        lengths = [value for name, value in headers if name.lower() == "content-length"]
        self._length = int(lengths[0]) if lengths and lengths[0].isdecimal() else None
        self._body, self._is_whole = bytearray(), self._permit.request.method == "HEAD"
        if not (self._terms and (self._is_whole or (self._length or 0) <= self._largest)):
            self._finish(None)

    @property
    def is_recording(self) -> bool:
        return self._terms is not None and not self._is_whole

    def add(self, chunk: bytes | None, is_last: bool) -> None:
        """Hears of a part of its body. It takes the lock."""
        if not self.is_recording:
            return
        self._body += chunk or b""
        size, length = len(self._body), self._length
        self._is_whole = size == length or (is_last and length is None)
        is_a_stream = chunk is None or (length is None and not is_last)
        if is_a_stream or size > (length or self._largest) or (is_last and not self._is_whole):
            self._finish(None)

    def end(self, headers: Headers) -> None:
        """Shares its response, if the headers as they were sent allow that. It takes the lock."""
        if (own := self._terms) and self._is_whole:
            sent = self._allowed(
                own if headers == self._headers else terms_of(self._status, headers)
            )
            self._headers = [*headers]
            self._terms = sent and sent._replace(
                headers=own.headers,
                vary=tuple(sorted({*own.vary, *sent.vary})),
                is_public=own.is_public and sent.is_public,
            )
            self._finish(bytes(self._body))

    def leave(self) -> None:
        """Ends its part, however far it has come."""
        self._stop_waiting()
        self._responses.running.pop(self, None)
        if self.is_running and self._permit.started is not None:
            self._count(BYPASS if self._goes_past else MISS)
        if flight := self._led:
            flight.leaders -= 1
            if self._permit.outcome == FAILURE or not flight.leaders:
                self._end_flight(failure=ERROR if self._permit.outcome == FAILURE else None)

    def _allowed(self, terms: Terms | None) -> Terms | None:
        # Starlette's middleware may set the session's cookie further out, where it is not seen.
        has_changed_session = self._permit.request.raw.get("session") != self._session
        if self._permit.outcome == FAILURE or has_changed_session:
            return None
        return terms if terms and (terms.is_public or not self._needs_public) else None

    def _finish(self, body: bytes | None) -> None:
        terms, self._terms, self._body = self._terms, None, bytearray()
        asked, responses, context = self._asked, self._responses, self._use.context
        with context.store.thread_lock:
            now, stored = context.clock(), None
            is_failure = self._permit.outcome == FAILURE or self._status >= 500
            is_current = responses.running.pop(self, None) is not None and not is_failure
            if terms and body is not None and not is_failure:
                key = asked.variant(terms.vary, terms.is_public)
                stored = Stored(Response.of(self._status, terms.headers, body), terms, key, now)
            if is_current and stored:
                self._keep(stored)
            elif is_current and self._speaks_for_its_key():
                if withdraws(self._status, self._headers):
                    responses.forget(self._key)
                responses.mark_unshared(asked, self._key, now + _UNSHARED_FOR)
            self._end_flight(stored, ERROR if is_failure else None)
        context.store.run_deferred()

    def _is_own_fault(self) -> bool:
        """Returns whether its own deadline or limit has ended it, which says nothing to others."""
        return self._permit.is_cut_short or self._permit.outcome == REFUSED_INSIDE

    def _speaks_for_its_key(self) -> bool:
        is_own_key = not self._needs_public or self._responses.known(self._asked).is_public
        return is_own_key and self._status not in _SAY_NOTHING_OF_THE_RESOURCE

    def _keep(self, stored: Stored) -> None:
        config, responses = self._use.config, self._responses
        responses.forget(self._key)
        responses.learn(self._asked, stored.terms)
        if stored.response.status == HTTPStatus.OK and (config.fresh_for or config.stale_for):
            responses.keep(self._asked, stored)
        else:
            responses.forget(stored.key)

    def _end_flight(self, result: Stored | None = None, failure: str | None = None) -> None:
        flight, self._led, responses = self._led, None, self._responses
        if flight is None or flight.is_over:
            return
        flight.is_over, flight.result, flight.failure = True, result, failure
        if responses.flights.get(flight.key) is flight:
            del responses.flights[flight.key]
        for waiter in flight.waiters:
            waiter.granted = True
            self._use.context.store.deferred.append(waiter.notify)

    def _follow(self, flight: Flight, now: float) -> Response | Pause:
        permit, pool = self._permit, self._use.context.pool
        self._patient_until = flight.led_at + self._leads_for
        threads = len(flight.waiters) + flight.leaders + 1
        if (
            pool.unit == "threads"
            and threads > _MOST_OF_A_POOL * pool.size()
            and self._has_stale(now)
        ):
            self._patient_until = flight.led_at + _IN_THE_RESERVE_FOR
            if now >= self._patient_until and (response := self.stand_in(now, REASONS[ISOLATED])):
                permit.marked = IGNORED
                return response
        if (left := permit.request.time_left()) == 0:
            permit.marked = ABANDONED
            return gateway_timeout(REASONS[DEADLINE])
        self._followed = flight, (waiter := Waiter(0, 0, now, 0))
        flight.waiters.add(waiter)
        seconds = min(self._patient_until - now, inf if left is None else left + _TIMER_SLACK)
        return Pause(self._use.context.store, seconds, waiter, is_queued=permit.started is None)

    def _stop_waiting(self) -> Flight | None:
        followed, self._followed = self._followed, None
        if followed:
            followed[0].waiters.discard(followed[1])
        return followed and followed[0]

    def _after_waiting(self, now: float) -> Response | None:
        if (flight := self._stop_waiting()) is None:
            return None
        if (result := flight.result) and result.suits(self._asked):
            is_allowed = result.terms.is_public or not self._needs_public
            return self._serve(COALESCED, result, now) if is_allowed else None
        if not (flight.failure or (not flight.is_over and now >= self._patient_until)):
            return None
        self._failures += 1 if flight.failure else 0
        response = self.stand_in(now, flight.failure or ERROR)
        if not response and self._failures >= _MOST_FAILURES:
            response = error_response()
        if response:
            self._permit.marked = IGNORED  # the leader's failure is counted once
        return response

    def _find(self, known: Known) -> Stored | None:
        if self._needs_public and not known.is_public:
            return None
        return self._responses.find(self._asked.variant(known.vary, known.is_public))

    def _has_stale(self, now: float) -> bool:
        config, found = self._use.config, self._find(self._responses.known(self._asked))
        if not (found and found.terms.may_be_stale and config.stale_for):
            return False
        fresh_for = max(0.0, min(config.fresh_for, found.terms.max_age - found.terms.age))
        return now - found.at <= fresh_for + config.stale_for

    def _is_fresh(self, stored: Stored, now: float) -> bool:
        age = now - stored.at
        return age < self._use.config.fresh_for and age + stored.terms.age < stored.terms.max_age

    def _serve(self, result: int, stored: Stored, now: float, reason: str = "") -> Response | None:
        self._count(result)
        if self._use.is_shadow:
            return None
        age = "Age", str(int(now - stored.at) + stored.terms.age)
        return stored.response.plus([age, (REASON_HEADER, reason)] if reason else [age])

    def _count(self, result: int) -> None:
        if self._result is None:
            self._result = result
            self._use.counters.cache[result] += 1
