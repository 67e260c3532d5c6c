"""The response to a request whose handler let `Refused`, or a dependency's time-out, escape."""

from typing import Any

from guardrail._adapter.asgi import App, Message, header, send_response
from guardrail._adapter.exchange import exchanges_of, raw_request
from guardrail._core.refusal import passed_on, refused_in
from guardrail._core.response import Response
from guardrail._deadline.timed_out import refusal_for, timed_out_in


def response_to(error: BaseException, request: object, method: str) -> Response | None:
    """Returns the response to such an error that a framework has caught, or None for another."""
    cause: BaseException
    if timed_out := timed_out_in(error):
        cause, usual = timed_out, refusal_for(timed_out, method)
    elif refused := refused_in(error):
        cause, usual = refused, passed_on(refused, method)
    else:
        return None
    refusal = None
    for exchange in reversed(exchanges_of(request)):  # the innermost's fallback wins
        refusal = exchange.pass_on(cause)
    # No CORS headers: this response goes out through the app's own CORS layer.
    return (refusal or usual).response.for_client(_accept(request))


class RefusedMiddleware:
    """Answers `Refused` with a 503 or a 429, and a dependency's time-out with a 504."""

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
