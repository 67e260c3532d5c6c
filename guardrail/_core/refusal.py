"""What a refused request is told. Each response is rendered once, not once for each request."""

import json
from collections.abc import Sequence
from functools import lru_cache
from http import HTTPStatus
from http.client import responses as phrases
from math import ceil
from random import random
from typing import NamedTuple

from guardrail._config.fallback import Fallback
from guardrail._core.counters import CLIENT_CONCURRENCY, DEADLINE, OVERLOAD, RATE_LIMIT, REASONS
from guardrail._core.response import Headers, Page, Response, usual_page

RATE_HEADERS = ("X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset")
_EXPOSED = (
    "Access-Control-Expose-Headers",
    ", ".join(("Retry-After", "Guardrail-Reason", *RATE_HEADERS)),
)
SERVER_ERROR = 500  # what a server sends for an exception
REASON_HEADER = "Guardrail-Reason"
ERROR = "error"  # the reason of a response that stands in for the route's own failure
_MOST_CAUSES = 8
_OWN_FAULT = RATE_LIMIT, CLIENT_CONCURRENCY

RateValues = tuple[int, int, int]  # the values of RATE_HEADERS


class Refused(Exception):
    """A dependency was not called, or a named limit was reached.

    If it escapes a guarded handler, the client gets a 503, the limit's 429 or a deadline's 504.
    """

    limit = ""  # the named limit's name

    def __init__(self, reason: str, retry_after: int, dependency: str = "") -> None:
        super().__init__(reason, retry_after, dependency)
        self.reason, self.retry_after, self.dependency = reason, retry_after, dependency

    def __str__(self) -> str:
        who = self.dependency or "the dependency"
        return f"{who} was not called ({self.reason}); retry in {self.retry_after} s"


class LimitRefused(Refused):
    """A named limit's refusal, with all that its response needs."""

    __slots__ = ("key",)  # for listeners. A slot is not pickled, as a task queue would its errors

    def __init__(
        self,
        code: int,
        retry_after: int,
        limit: str,
        fallback: Fallback | None = None,
        values: tuple[int, ...] = (),
    ) -> None:
        super().__init__(REASONS[code], retry_after)
        self.key: object = None
        self.args = code, retry_after, limit  # for pickle, as in a task queue
        self.code, self.limit, self._fallback, self._values = code, limit, fallback, values

    def __str__(self) -> str:
        return (
            f"the limit {self.limit!r} was reached ({self.reason}); retry in {self.retry_after} s"
        )

    def refusal(self, method: str) -> "Refusal":
        response = responses_for(method, self._fallback)[self.code]
        return refusal_of(self.code, response, self.retry_after, self._values)


class Refusal(NamedTuple):
    """Why a request is refused, and its response."""

    reason: int
    retry_after: int
    response: Response  # whole, but for CORS headers
    rate_values: tuple[int, ...] = ()  # those in its headers


class Cause(NamedTuple):
    """The rule and the limit behind a refusal, for `RequestRefused`."""

    rule: str | None = None
    limit: str | None = None
    key: object = None  # if the app gave one


@lru_cache(maxsize=2048)
def refusal_of(
    reason: int, response: Response, retry_after: int, rate_values: tuple[int, ...] = ()
) -> Refusal:
    """Returns a refusal with the headers that vary. A flood gets the same few, so it is cached."""
    values = zip(RATE_HEADERS, map(str, rate_values), strict=False)
    whole = response.plus([("Retry-After", str(retry_after)), *values])
    return Refusal(reason, retry_after, whole, rate_values)


def _problem(status: int, reason: str) -> tuple[bytes, str]:
    fields = {"title": phrases.get(status, "Refused"), "status": status, "reason": reason}
    return json.dumps(fields, separators=(",", ":")).encode(), "application/problem+json"


def _render(reason: str, status: int, fallback: Fallback | None) -> Response:
    content, headers = _problem(status, reason), [(REASON_HEADER, reason)]
    page: Page | None = usual_page
    if fallback:
        if fallback.content or status < HTTPStatus.BAD_REQUEST:
            content, page = fallback.content or (b"", "text/plain"), None
        if html := fallback.html:
            page = lambda status, retry_after: html  # noqa: E731
        headers += fallback.headers
    return Response(status, *content, headers, page)


@lru_cache(maxsize=1024)
def responses_for(
    method: str, fallback: Fallback | None = None, blames_client: bool = True
) -> tuple[Response, ...]:
    """The response to each reason for a refusal, in the order of `REASONS`."""
    statuses = {DEADLINE: 504} | dict.fromkeys(_OWN_FAULT if blames_client else (), 429)
    return tuple(
        _response(reason, statuses.get(reason, 503), method, fallback)
        for reason in range(len(REASONS))
    )


def _response(reason: int, status: int, method: str, fallback: Fallback | None) -> Response:
    own_status = _status_of(fallback, method, status) if fallback else None
    return _render(REASONS[reason], own_status or status, fallback if own_status else None)


def _status_of(fallback: Fallback, method: str, usual: int) -> int | None:
    """Returns None if the fallback cannot serve, as a dropped write is never acknowledged."""
    if "status" not in fallback.model_fields_set:
        return usual
    is_a_success = fallback.status < HTTPStatus.MULTIPLE_CHOICES
    return None if is_a_success and method not in ("GET", "HEAD") else fallback.status


def fallback_for_error(
    fallback: Fallback, method: str, status: int, reason: str
) -> Response | None:
    """Returns the fallback in place of an error with that status, if it can serve.

    A write that has failed may have taken effect, so it is never asked to try again.
    """
    is_a_read = method in ("GET", "HEAD")
    if not (own_status := _status_of(fallback, method, fallback.status if is_a_read else status)):
        return None
    response = _render(reason, own_status, fallback)
    return response.plus([("Retry-After", str(soon()))]) if is_a_read else response


def error_response() -> Response:
    """Returns the response to a request that is not run, as equal ones have just failed."""
    return _render(ERROR, 503, None).plus([("Retry-After", str(soon()))])


def gateway_timeout(reason: str) -> Response:
    return _render(reason, 504, None)


TIMED_OUT = gateway_timeout("response_timeout")


def refused_in(error: BaseException) -> Refused | None:
    """The error itself, or the longest wait in a group that holds nothing but refusals."""
    if not isinstance(error, BaseExceptionGroup):
        return error if isinstance(error, Refused) else None
    found = [refused for each in error.exceptions if (refused := refused_in(each))]
    whole = len(found) == len(error.exceptions)
    return max(found, key=lambda each: each.retry_after) if whole else None


def was_handled(error: BaseException) -> bool:
    """Returns whether the function that has caught the error knows refusals, unlike a catch-all."""
    caught = error.__traceback__
    return caught is not None and Refused.__name__ in caught.tb_frame.f_code.co_names


def refused_behind(error: BaseException, by_context: bool = True) -> Refused | None:
    """Like `refused_in`, but also for an error that was raised because of one, as an SDK's is.

    `by_context` takes in one that was raised without `from`, unless the refusal was handled.
    """
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):  # a chain can be a circle
        if cause is None:
            break
        if (refused := refused_in(cause)) or isinstance(cause, BaseExceptionGroup):
            return refused
        context = cause.__context__ if by_context else None
        cause = cause.__cause__ or (None if context is None or was_handled(context) else context)
    return None


def passed_on(refused: Refused, method: str, fallback: Fallback | None = None) -> Refusal:
    """What the client is told of a refusal inside its handler. `fallback` is the route's."""
    if isinstance(refused, LimitRefused):
        return refused.refusal(method)
    reason = REASONS.index(refused.reason) if refused.reason in REASONS else OVERLOAD
    response = responses_for(method, fallback, blames_client=False)[reason]
    return refusal_of(reason, response, max(1, ceil(refused.retry_after)))


def soon() -> int:
    """A short Retry-After. It is random, as common clients add no jitter of their own."""
    return 1 + int(3 * random())


class Refusals:
    """Makes the refusals of one route's gates, each with the fallback that applies to it."""

    def __init__(self, method: str, fallback: Fallback | None) -> None:
        self._method, self._responses = method, responses_for(method, fallback)

    def make(self, reason: int, retry_after: int = 0, values: tuple[int, ...] = ()) -> Refusal:
        """Returns a refusal. Without `retry_after`, the client is told to come back soon."""
        return refusal_of(reason, self._responses[reason], retry_after or soon(), values)

    def with_fallback(self, fallback: Fallback | None) -> "Refusals":
        """Returns the refusals of a limit, whose 429 has its own fallback or none."""
        return Refusals(self._method, fallback)


class Cors:
    """The headers that let a page read a refusal, which the app's own CORS layer may never see."""

    def __init__(self, origins: Sequence[str]) -> None:
        allow = "Access-Control-Allow-Origin"
        vary, credentials = ("Vary", "Origin"), ("Access-Control-Allow-Credentials", "true")
        self._listed = {o: [(allow, o), credentials, _EXPOSED, vary] for o in origins if o != "*"}
        self._others = [(allow, "*"), _EXPOSED, vary] if "*" in origins else [vary]

    def headers(self, origin: str | None) -> Headers:
        return self._listed.get(origin or "", self._others)
