"""For an app that is guarded from outside, and so would answer 500 before the guard could."""

from typing import Any

from guardrail._adapter.asgi import App, Message, send_response
from guardrail._adapter.escaped import response_to


class RefusedMiddleware:
    """Answers `Refused` with a 503: `app.add_middleware(RefusedMiddleware)`."""

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        has_begun = False

        async def watched_send(message: Message) -> None:
            nonlocal has_begun
            has_begun |= message["type"] == "http.response.start"
            await send(message)

        try:
            await self.app(scope, receive, watched_send)
        except Exception as error:
            if (response := response_to(error, scope, scope["method"])) is None or has_begun:
                raise
            await send_response(scope, send, response)
