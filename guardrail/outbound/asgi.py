"""A middleware for an ASGI app where no guard is mounted."""

from typing import Any

from guardrail._adapter.asgi import App
from guardrail._adapter.escaped import run_answering_refused


class RefusedMiddleware:
    """Answers `Refused` with a 503: `app.add_middleware(RefusedMiddleware)`."""

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await run_answering_refused(self.app, scope, receive, send)
        else:
            await self.app(scope, receive, send)
