"""Litestar calls its middleware only after routing, and so never for `metrics_path`."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from guardrail._adapter.asgi import Scope, Send
from guardrail._introspection import calling_instance

IsForMetrics = Callable[[Scope], bool]
ServeMetrics = Callable[[Scope, Send], Awaitable[None]]


class _RouterWithMetrics:
    """Stands in for the app's router."""

    def __init__(self, router: Any, is_for_metrics: IsForMetrics, serve: ServeMetrics) -> None:
        self._router, self._is_for_metrics, self._serve = router, is_for_metrics, serve

    def __getattr__(self, name: str) -> Any:
        return getattr(self._router, name)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if self._is_for_metrics(scope):
            await self._serve(scope, send)
        else:
            await self._router(scope, receive, send)


def app_being_built() -> Any:
    """Returns the Litestar app that is building its middleware, or None."""
    return calling_instance(sys.modules["litestar.app"].Litestar)


def serve_before_routing(app: Any, is_for_metrics: IsForMetrics, serve: ServeMetrics) -> None:
    if not isinstance(app.asgi_router, _RouterWithMetrics):
        app.asgi_router = _RouterWithMetrics(app.asgi_router, is_for_metrics, serve)
