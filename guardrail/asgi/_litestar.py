"""Litestar calls its middleware only after routing, and so never for `metrics_path`."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from guardrail._adapter.asgi import Scope, Send
from guardrail._introspection import calling_instance

ServeMetrics = Callable[[Scope, Send], Awaitable[bool]]  # it says whether the request was for them


class _RouterWithMetrics:
    """Stands in for the app's router."""

    def __init__(self, router: Any, serve_metrics: ServeMetrics) -> None:
        self._router, self._serve_metrics = router, serve_metrics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._router, name)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or not await self._serve_metrics(scope, send):
            await self._router(scope, receive, send)


def app_being_built() -> Any:
    """The Litestar app that is building its middleware, or None."""
    return calling_instance(sys.modules["litestar.app"].Litestar)


def serve_before_routing(app: Any, serve_metrics: ServeMetrics) -> None:
    if not isinstance(app.asgi_router, _RouterWithMetrics):
        app.asgi_router = _RouterWithMetrics(app.asgi_router, serve_metrics)
