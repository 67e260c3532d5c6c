"""The routes of Starlette and FastAPI."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import TypeAdapter

from guardrail._routing.pattern import route_pattern
from guardrail._routing.tables import AppRoute, Found, RouteTable


class _Entry(NamedTuple):
    start: str  # of every path that it matches
    route: Any  # the framework's
    leads_to: AppRoute | RouteTable


class StarletteTable(RouteTable):
    """Asks each route in turn whether it matches, as the router does."""

    def read(self) -> Iterator[AppRoute]:
        self._entries: list[_Entry] = []
        # Since FastAPI 0.137 included routers stay nested, and this flattens them.
        flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
        for route in flatten(self.app.routes):
            path = getattr(route, "path", None) or ""
            start, kind = path.partition("{")[0], type(getattr(route, "original_route", route))
            if hasattr(route, "routes"):  # a Mount or a Host
                self.reads_host |= hasattr(route, "host")
                table, routes = self._mount(route.app, path)
                self._entries.append(_Entry(start, route, table))
                yield from routes
            elif "WebSocket" in kind.__name__ or getattr(route, "endpoint", None) is None:
                self.other_patterns.append(route_pattern(self._prefix + (path or "/*"), ()))
            else:
                methods, name = getattr(route, "methods", None), getattr(route, "name", "")
                own = self._route(path, methods, route.endpoint, name)
                self._entries.append(_Entry(start, route, own))
                yield own

    def find(self, method: str, path: str, host: str) -> Found | None:
        return self.find_under("", method, path, host)

    def find_under(self, root: str, method: str, path: str, host: str) -> Found | None:
        own_path, scope = self.route_path(root, path), self._scope(root, path)
        scope |= {"type": "http", "method": method, "headers": [(b"host", host.encode("latin-1"))]}
        for start, route, leads_to in self._entries:
            if not own_path.startswith(start):
                continue
            match, child = _matches(route, scope)
            if match.name != "FULL":
                continue
            values = child.get("path_params", {})
            if isinstance(leads_to, AppRoute):
                return leads_to, _as_annotated(route, values)
            found = leads_to.find_under((scope | child)["root_path"], method, path, host)
            return found and (found[0], {**values, **found[1]})
        # FastAPI serves HEAD from a GET route.
        return self.find_under(root, "GET", path, host) if method == "HEAD" else None

    def route_path(self, root: str, path: str) -> str:
        return str(sys.modules["starlette.routing"].get_route_path(self._scope(root, path)))

    def _scope(self, root: str, path: str) -> dict[str, Any]:
        return {"path": path, "root_path": getattr(self.app, "root_path", "") or root}


def mount_path(parent: Any, app: object) -> str | None:
    """Where a Starlette app is mounted under `parent`, with its parameters not filled in."""
    for route in getattr(parent, "routes", ()):
        inner = getattr(route, "app", None)
        if (rest := "" if inner is app else mount_path(route, app)) is not None:
            return str(getattr(route, "path", None) or getattr(route, "host", "")) + rest
    return None


def _matches(route: Any, scope: dict[str, Any]) -> Any:
    """An app's own kind of route may look at any part of a request, so it goes by path alone."""
    plain = sys.modules["starlette.routing"].Route
    if isinstance(getattr(route, "original_route", route), plain):
        return plain.matches(route, scope)
    return route.matches(scope)


def _as_annotated(route: Any, values: Mapping[str, object]) -> Mapping[str, object]:
    """FastAPI converts after routing, in a handler or a dependency: "+1" and "1.0" are then 1."""
    if not (values and (dependant := getattr(route, "dependant", None))):
        return values
    texts = {each.alias for each in dependant.path_params if each.field_info.annotation is str}
    return {name: value if name in texts else _converted(value) for name, value in values.items()}


def _converted(value: object) -> object:
    try:
        return _adapter().validate_python(value)
    except ValueError:
        return value


@cache
def _adapter() -> TypeAdapter[int | UUID]:
    return TypeAdapter(int | UUID)
