"""The routes of Litestar."""

import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from uuid import UUID

from guardrail._routing.outlines import ANY_REST, ANY_SEGMENT, UNKNOWN
from guardrail._routing.pattern import route_pattern
from guardrail._routing.tables import AppRoute, Found, RouteTable

# Litestar converts a parameter after it has matched. These types go by a segment's form alone.
_REGEXES = {str: ANY_SEGMENT, int: ANY_SEGMENT, UUID: ANY_SEGMENT, Path: ANY_REST}


class LitestarTable(RouteTable):
    """Finds a Litestar app's routes by asking its router."""

    def read(self) -> Iterator[AppRoute]:
        self._by_handler: dict[tuple[int, str], AppRoute] = {}  # a handler can have several paths
        self._mounts: dict[int, tuple[str, RouteTable]] = {}
        self._route_count = len(self.app.routes)
        for route in self.app.routes:
            if route.scope_type == "websocket":
                self.other_patterns.append(route_pattern(self._prefix + route.path, ()))
                continue
            for handler in getattr(route, "route_handlers", None) or [route.route_handler]:
                if getattr(handler, "is_mount", False):
                    table, routes = self._mount(handler.fn, route.path)
                    self._mounts[id(handler)] = route.path.rstrip("/"), table
                    yield from routes
                else:
                    own = self._route(route.path, getattr(handler, "http_methods", ()), handler.fn)
                    own.has_automatic_options = handler.fn.__module__.startswith("litestar.")
                    self._by_handler[id(handler), route.path_format] = own
                    self._by_handler.setdefault((id(handler), ""), own)
                    yield own

    def find(self, method: str, path: str, host: str) -> Found | None:
        try:
            _, handler, rest, values, template = self.app.asgi_router.handle_routing(
                path=sys.modules["litestar.utils"].normalize_path(path), method=method
            )
        except sys.modules["litestar.exceptions"].HTTPException:
            return None
        if mount := self._mounts.get(id(handler)):
            return mount[1].find(method, rest, host)
        by_handler = self._by_handler
        route = by_handler.get((id(handler), template)) or by_handler.get((id(handler), ""))
        return (route, values) if route else None

    def route_path(self, root: str, path: str) -> str:
        return path.split(root, 1)[-1] if root else path

    def regexes(self) -> Iterator[str]:
        for route in self.app.routes:
            if getattr(getattr(route, "route_handler", None), "is_mount", False):
                # Litestar uses a mount's path as a regex, and "/a" also takes "/ab".
                yield re.split(r".[?*{]|[^\w/-]", route.path)[0] + UNKNOWN
            else:
                yield "/" + "/".join(map(_regex_of, route.path_components)) + "$"

    def follows_outlines(self, root: str, path: str) -> bool:
        """False once the app has registered a route that the table has not read."""
        return len(self.app.routes) == self._route_count

    def path_before_routing(self, scope: Mapping[str, Any]) -> str:
        """Returns a request's whole path. Litestar cuts off a mount's before middleware runs."""
        mount = self._mounts.get(id(scope.get("route_handler")))
        return f"{mount[0]}/{scope['path'].lstrip('/')}" if mount else str(scope["path"])


def _regex_of(component: Any) -> str:
    """Returns the regex for one segment of a route, which is a word or a parameter."""
    if isinstance(component, str):
        return re.escape(component)
    regex = _REGEXES.get(component.type)
    return f"(?P<{component.name}>{regex})" if regex else UNKNOWN
