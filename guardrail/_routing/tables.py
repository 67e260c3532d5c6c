"""Reads route names from Starlette, FastAPI, Flask, Quart, Django and Litestar.

A table only adds names. Rules never depend on it, so a route that cannot be read is skipped.
No framework is imported here unless the app has imported it already.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from guardrail._introspection import closure_variables
from guardrail._routing.pattern import Pattern, parse_pattern

# Where wrappers keep the app that they wrap.
_INNER = ("__self__", "app", "application", "wsgi_app", "asgi_app", "__wrapped__")
_DEEPEST = 32
_NAMED_GROUP = re.compile(r"\(\?P<(\w+)>(?:[^()]|\([^()]*\))*\)")

_Found = Iterator[tuple[Iterable[str] | None, str]]


@dataclass(frozen=True, slots=True)
class RouteTable:
    """An app's own routes, in the order that it tries them, and how it treats a root path."""

    routes: tuple[Pattern, ...] = ()
    root_path: str = ""  # a prefix that the app strips itself, whatever the server says
    cuts_anywhere: bool = False  # it serves "/apiusers" as "/users" under the root "/api"

    def under(self, root: str, path: str) -> str:
        """The path without `root_path`, which uvicorn puts in front and other servers do not."""
        if self.cuts_anywhere:
            return path.split(root, 1)[-1]
        rest = path.removeprefix(root.rstrip("/"))
        return rest if rest[:1] in ("", "/") else path


def find_framework(app: object) -> Any:
    """The framework's application object under any middleware, or None."""
    for _ in range(_DEEPEST):
        if app is None or _is_starlette(app) or hasattr(app, "url_map"):
            return app
        if _is_django(app) or _is_litestar(app):
            return app
        inner = [getattr(app, name, None) for name in _INNER]
        inner += closure_variables(app).values()
        app = next((each for each in inner if callable(each) and each is not app), None)
    return None


def read_table(app: object) -> RouteTable:
    """The routes of the framework under `app`; none if it is not one that guardrail knows."""
    framework = find_framework(app)
    if framework is None:
        return RouteTable()
    if _is_starlette(framework):
        routes = _patterns(_starlette(framework.routes, ""))
        return RouteTable(tuple(routes), getattr(framework, "root_path", ""))
    if _is_django(framework):
        routes = _patterns(_django(sys.modules["django.urls"].get_resolver().url_patterns, "/"))
        script_name = sys.modules["django.conf"].settings.FORCE_SCRIPT_NAME
        return RouteTable(tuple(routes), (script_name or "").rstrip("/"))
    if _is_litestar(framework):
        routes = _patterns((r.methods, r.path) for r in framework.routes if r.scope_type == "http")
    else:
        routes = _patterns((rule.methods, rule.rule) for rule in framework.url_map.iter_rules())
    routes.sort(key=lambda route: route.specificity)
    return RouteTable(tuple(routes), cuts_anywhere=True)


def mount_path(parent: Any, app: object) -> str | None:
    """Where a Starlette app is mounted under `parent`, with its parameters not filled in."""
    for route in getattr(parent, "routes", ()):
        inner = getattr(route, "app", None)
        if (rest := "" if inner is app else mount_path(route, app)) is not None:
            return str(getattr(route, "path", None) or getattr(route, "host", "")) + rest
    return None


def _is_starlette(app: object) -> bool:
    return isinstance(getattr(app, "routes", None), list) and _comes_from(app, "starlette.")


def _is_django(app: object) -> bool:
    return _comes_from(app, "django.core.handlers.")


def _is_litestar(app: object) -> bool:
    return _comes_from(app, "litestar.app")


def _comes_from(app: object, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in type(app).__mro__)


def _patterns(found: _Found) -> list[Pattern]:
    """One pattern for each method: reading and writing one path are different routes."""
    patterns = []
    for methods, path in found:
        with suppress(ValueError):
            pattern = parse_pattern(path or "/", from_framework=True)
            own = set(methods or ())
            own -= {"HEAD"} if "GET" in own else set()
            patterns += [replace(pattern, methods=frozenset({m})) for m in sorted(own)] or [pattern]
    return patterns


def _starlette(routes: Any, prefix: str) -> _Found:
    # Since FastAPI 0.137 included routers stay nested, and this flattens them.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        path = prefix + (getattr(route, "path", None) or "")
        if (inner := getattr(route, "routes", None)) is None:
            if getattr(route, "path", None) is not None and hasattr(route, "methods"):
                is_socket = "WebSocket" in type(getattr(route, "original_route", route)).__name__
                if not is_socket:
                    yield route.methods, path
        elif inner or (inner := getattr(find_framework(route.app), "routes", None)):
            yield from _starlette(inner, path)
        else:
            yield None, f"{path}/*"


def _django(entries: Any, prefix: str) -> _Found:
    for entry in entries:
        text = str(entry.pattern)
        if type(entry.pattern).__name__ == "RegexPattern":
            text = _NAMED_GROUP.sub(r"<\1>", text).removeprefix("^")
            text = text.removesuffix("$").removesuffix(r"\Z").replace("/?", "/")
            if re.search(r"(?<!\\)[][()|*+?{}]|\\\w", text):
                continue
            text = text.replace("\\", "")
        if hasattr(entry, "url_patterns"):
            yield from _django(entry.url_patterns, prefix + text)
        else:
            yield None, prefix + text
