"""Finds the framework under an app's middleware. None is imported unless the app has done so."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from guardrail._introspection import closure_variables
from guardrail._routing.frameworks.django import ChannelsTable, DjangoTable, ProtocolsTable
from guardrail._routing.frameworks.litestar import LitestarTable
from guardrail._routing.frameworks.starlette import StarletteTable
from guardrail._routing.frameworks.werkzeug import DispatcherTable, FlaskTable, QuartTable
from guardrail._routing.tables import MountedApp, RouteTable

# Where most wrappers keep the app that they wrap.
_INNER = ("__self__", "app", "application", "wsgi_app", "asgi_app", "inner", "__wrapped__")
_MOST_SEARCHED = 200

_Framework = tuple[Any, type[RouteTable]]


class _FalconTable(RouteTable):
    def route_path(self, root: str, path: str) -> str:
        return path

    def regexes(self) -> Iterable[str]:
        return ()


# An app is recognised by a prefix of its class's full name, and an attribute that routers have.
_TABLES: list[tuple[str, str, type[RouteTable]]] = [
    ("starlette.", "routes", StarletteTable),
    ("quart.", "url_map", QuartTable),
    ("flask.", "url_map", FlaskTable),
    ("werkzeug.middleware.dispatcher.", "mounts", DispatcherTable),
    ("django.core.handlers.", "get_response", DjangoTable),
    ("channels.routing.", "application_mapping", ProtocolsTable),
    ("channels.routing.", "routes", ChannelsTable),
    ("litestar.app.", "asgi_router", LitestarTable),
    ("falcon.", "add_route", _FalconTable),
]


def table_of(*apps: object) -> RouteTable:
    """Returns the route table of the first app that wraps a known framework, or an empty one."""
    found = next(filter(None, map(_framework, apps)), None)
    return found[1](found[0], "", _mounted) if found else RouteTable()


def _mounted(app: object, prefix: str) -> RouteTable:
    found = _framework(app)
    if found is None or found[1] is _FalconTable:
        return MountedApp(app, prefix)
    return found[1](found[0], prefix, _mounted)


def _framework(app: object) -> _Framework | None:
    """Returns the framework that an app is or wraps. Of several, none is sure to be the one."""
    found: dict[int, _Framework] = {}
    waiting, seen = [app], {id(app)}
    for each in islice(waiting, _MOST_SEARCHED):  # the list grows meanwhile
        if table := _table_for(each):
            found[id(each)] = each, table
            continue
        with suppress(Exception):  # a proxy, such as Flask's `request`, may raise on any look
            new = {id(inner): inner for inner in _wrapped_by(each) if id(inner) not in seen}
            seen.update(new)
            waiting += new.values()
    return found.popitem()[1] if len(found) == 1 else None


def _table_for(app: object) -> type[RouteTable] | None:
    names = [f"{cls.__module__}.{cls.__name__}" for cls in type(app).__mro__]
    for start, attribute, table in _TABLES:
        if any(name.startswith(start) for name in names) and hasattr(app, attribute):
            return table
    return None


def _wrapped_by(app: object) -> list[object]:
    """Returns what a wrapper keeps under a usual name, or else all callables that it holds."""
    variables = closure_variables(app)
    for name in _INNER:
        if _may_be_an_app(inner := getattr(app, name, variables.get(name))) and inner is not app:
            return [inner]
    held = [*variables.values(), *getattr(app, "__dict__", {}).values()]
    if isinstance(app, partial):
        held += [app.func, *app.args, *app.keywords.values()]
    return list(filter(_may_be_an_app, held))


def _may_be_an_app(value: object) -> bool:
    # `isinstance` would make a lazy object load what it stands for.
    return callable(value) and not issubclass(type(value), type)
