"""The routes of Starlette and FastAPI."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from inspect import isasyncgenfunction, isroutine, unwrap
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import TypeAdapter

from guardrail._introspection import is_async
from guardrail._routing.outlines import UNKNOWN
from guardrail._routing.pattern import route_pattern
from guardrail._routing.tables import AppRoute, Found, RouteTable

_MOUNT_END = re.compile(r"/\(\?P<path>\.\*\)(?:\$|\\Z)$")  # how the regex of a `Mount` ends


class _Entry(NamedTuple):
    start: str  # the text that every matching path begins with
    route: Any  # the framework's
    leads_to: AppRoute | RouteTable


class StarletteTable(RouteTable):
    """Asks each route in turn whether it matches, as the router does."""

    def read(self) -> Iterator[AppRoute]:
        self._entries: list[_Entry] = []
        for route in _flattened(self.app.routes):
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
                own.uses_threads = _uses_threads(route.endpoint, getattr(route, "dependant", None))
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
            inner = scope | child  # an old Starlette cuts the mount off the path
            found = leads_to.find_under(inner["root_path"], method, inner["path"], host)
            return found and (found[0], {**values, **found[1]})
        # FastAPI serves HEAD from a GET route.
        return self.find_under(root, "GET", path, host) if method == "HEAD" else None

    def route_path(self, root: str, path: str) -> str:
        ask = getattr(sys.modules["starlette.routing"], "get_route_path", None)  # since 0.35
        return str(ask(self._scope(root, path))) if ask else path

    def regexes(self) -> Iterator[str]:
        routing = sys.modules["starlette.routing"]
        for start, route, leads_to in self._entries:
            original = getattr(route, "original_route", route)
            matches = type(original).matches
            if isinstance(leads_to, AppRoute) and isinstance(original, routing.Route):
                yield _regex_of(route)
            elif isinstance(leads_to, RouteTable) and matches is routing.Mount.matches:
                prefix = _MOUNT_END.sub("", _regex_of(route))
                yield from leads_to.regexes_under(prefix, root="/mount")
            elif isinstance(leads_to, RouteTable) and matches is routing.Host.matches:
                yield from leads_to.regexes_under("", root="/mount")
            else:
                yield re.escape(start) + UNKNOWN

    def root_prefix(self, root: str) -> str:
        return getattr(self.app, "root_path", "") or root

    def follows_outlines(self, root: str, path: str) -> bool:
        """False under a mount if the path lacks its root, as the mount then cuts nothing off."""
        own_path = self.route_path(root, path)
        lacks_root = bool(self.root_prefix(root)) and own_path == path
        return all(
            not lacks_root and table.follows_outlines("", own_path)
            for start, _, table in self._entries
            if isinstance(table, RouteTable) and own_path.startswith(start)
        )

    def _scope(self, root: str, path: str) -> dict[str, Any]:
        return {"path": path, "root_path": self.root_prefix(root)}


def mount_path(parent: Any, app: object) -> str | None:
    """Returns the path template at which an app is mounted under `parent`, or None."""
    for route in getattr(parent, "routes", ()):
        inner = getattr(route, "app", None)
        if (rest := "" if inner is app else mount_path(route, app)) is not None:
            return str(getattr(route, "path", None) or getattr(route, "host", "")) + rest
    return None


def _flattened(routes: Iterable[Any]) -> Iterator[Any]:
    """Yields routes with those of included routers, which FastAPI keeps nested since 0.137."""
    if flatten := getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", None):
        yield from flatten(routes)
        return
    for route in routes:
        if included := getattr(route, "effective_route_contexts", None):  # before 0.137.2
            yield from (each.starlette_route or each for each in included())
        else:
            yield route


def _uses_threads(function: Any, dependant: Any) -> bool:
    """Returns whether a handler, or any of FastAPI's dependencies of it, is a plain `def`."""
    if dependant is None:  # Starlette takes any other callable for an app
        return isroutine(function) and not is_async(function)
    runs_on_loop = any(
        is_async(each) or isasyncgenfunction(each) or isasyncgenfunction(type(each).__call__)
        for each in (function, unwrap(function))
    )
    return not runs_on_loop or any(_uses_threads(x.call, x) for x in dependant.dependencies)


def _regex_of(route: Any) -> str:
    """Returns a route's regex, which is unknown from the first of the app's own converters on."""
    if route.path_regex.flags != re.UNICODE:
        return UNKNOWN
    regex: str = route.path_regex.pattern.removeprefix("^")
    for name, converter in route.param_convertors.items():
        if not type(converter).__module__.startswith("starlette."):
            return regex.partition(f"(?P<{name}>")[0] + UNKNOWN
    return regex


def _matches(route: Any, scope: dict[str, Any]) -> Any:
    """Matches a route by path and method only, as a subclass may read any part of a request."""
    plain = sys.modules["starlette.routing"].Route
    if isinstance(getattr(route, "original_route", route), plain):
        return plain.matches(route, scope)
    return route.matches(scope)


def _as_annotated(route: Any, values: Mapping[str, object]) -> Mapping[str, object]:
    """Returns the values as FastAPI may convert them after routing: "+1" and "1.0" become 1."""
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
