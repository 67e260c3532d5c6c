"""Finds the framework under an app's middleware. None is imported unless the app has done so."""

from collections.abc import Iterable
from typing import Any

from guardrail._introspection import closure_variables
from guardrail._routing.frameworks.django import ChannelsTable, DjangoTable, ProtocolsTable
from guardrail._routing.frameworks.litestar import LitestarTable
from guardrail._routing.frameworks.starlette import StarletteTable
from guardrail._routing.frameworks.werkzeug import DispatcherTable, FlaskTable, QuartTable
from guardrail._routing.tables import MountedApp, RouteTable

# Where wrappers keep the app that they wrap.
_INNER = ("__self__", "app", "application", "wsgi_app", "asgi_app", "inner", "__wrapped__")
_DEEPEST = 32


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


def _framework(app: object) -> tuple[Any, type[RouteTable]] | None:
    for _ in range(_DEEPEST):
        names = [f"{cls.__module__}.{cls.__name__}" for cls in type(app).__mro__]
        for start, attribute, table in _TABLES:
            if any(name.startswith(start) for name in names) and hasattr(app, attribute):
                return app, table
        inner = [*(getattr(app, name, None) for name in _INNER), *closure_variables(app).values()]
        if (
            app := next((each for each in inner if callable(each) and each is not app), None)
        ) is None:
            break
    return None
