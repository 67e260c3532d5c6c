"""The response to a request whose handler let `Refused` escape."""

import sys
from http import HTTPStatus
from typing import Any

from guardrail._adapter.asgi import App, Message, header, send_response
from guardrail._adapter.marks import PERMITS, permits_of, raw_request
from guardrail._core.counters import IGNORED
from guardrail._core.permit import Permit
from guardrail._core.refusal import LimitRefused, Refusal, passed_on, refused_in
from guardrail._core.response import Response


def pass_on(error: BaseException, permit: Permit) -> Refusal | None:
    """If the error is a refusal, it is no failure of this route's, and the client is told of it.

    Returns None for any other error, and once the response has started.
    """
    if (refused := refused_in(error)) is None:
        return None
    if permit.has_responded or permit.response_is_complete:
        permit.mark(IGNORED)
        return None
    if isinstance(refused, LimitRefused) and not permit.is_refused_inside:
        permit.is_refused_inside = True
        permit.report_named_refusal(refused)
    _was_not_served(permit)
    return passed_on(refused, permit.route.method, permit.route.settings.fallback)


def tell_outer_guards(request: Any) -> None:
    """One guard's refusal is no failure to the guards around it, and spends none of their rates."""
    for permit in request.get(PERMITS, ()):
        _was_not_served(permit)


def response_to(error: BaseException, request: object, method: str) -> Response | None:
    """The same for frameworks that catch errors inside the guard. None unless it is a refusal."""
    if (refused := refused_in(error)) is None:
        return None
    refusal = None
    for permit in permits_of(request):  # the innermost comes last, and its fallback wins
        refusal = pass_on(refused, permit)
    # No CORS headers: this response goes out through the app's own CORS layer.
    return (refusal or passed_on(refused, method)).response.for_client(_accept(request))


def refusal_behind() -> BaseException | None:
    """The error, if the framework is handling a refusal at this moment, and so sends a 500."""
    error = sys.exception()
    return error if error and refused_in(error) else None


def note_own_answer(permit: Permit, status: int) -> None:
    """An app that has caught a refusal and answers as the guard would has not served its client."""
    if status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS):
        _was_not_served(permit)


class RefusedMiddleware:
    """Answers `Refused` with a 503 or a 429: `app.add_middleware(RefusedMiddleware)`."""

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        has_begun = scope["type"] != "http"

        async def watched_send(message: Message) -> None:
            nonlocal has_begun
            has_begun |= message["type"] == "http.response.start"
            await send(message)

        try:
            await self.app(scope, receive, watched_send)
        except Exception as error:
            if has_begun or (response := response_to(error, scope, scope["method"])) is None:
                raise
            await send_response(scope, send, response)


def _accept(request: object) -> str | None:
    raw = raw_request(request)
    return header(raw, "accept") if "type" in raw else raw.get("HTTP_ACCEPT")


def _was_not_served(permit: Permit) -> None:
    permit.mark(IGNORED)
    permit.record(IGNORED)
    permit.refund()
    permit.is_passed_on, permit.rate_values = True, None  # the refusal has its own headers
