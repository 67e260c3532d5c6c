"""Rules that stand on handlers, and how to find them behind a route's wrappers and classes.

A rule is an attribute of its handler, so `functools.wraps` carries it outwards, and nothing runs
for a request. Each is found once, when the app's routes are read.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import CO_VARARGS
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from guardrail._config.errors import ConfigError, shown
from guardrail._config.owner import HANDLER
from guardrail._introspection import closure_variables
from guardrail._routing.pattern import METHODS, WEBSOCKET
from guardrail._routing.tables import AppRoute
from guardrail._rules.rule import Rule

ANY_METHOD = ""
_ATTRIBUTE = "_guardrail_rules"
_FOR_EVERY_METHOD = "dispatch", "dispatch_request", "__call__"
_MOST_LAYERS = 64
_STATIC_FILES = (
    "starlette.staticfiles",
    "litestar.static_files",
    "django.views.static",
    "django.contrib.staticfiles",
)


@dataclass(frozen=True, slots=True, eq=False)
class HandlerRule:
    """One use of `@guard.rule`. Handlers that a factory has made may have the same name."""

    name: str
    rule: Rule
    handler: Any

    @classmethod
    def of(cls, handler: Any, rule: Rule) -> "HandlerRule":
        """Returns the rule for what a decorator was given. Raises ConfigError for no handler."""
        if _is_from(handler, "litestar.handlers."):  # it is copied when it is registered
            handler = handler.fn
        handler = getattr(handler, "__func__", handler)
        if not (callable(handler) and hasattr(handler, "__dict__")):
            raise ConfigError(f"{shown(handler)} is not a handler; decorate a function or a class")
        named = _view_class(handler) or getattr(handler, "func", handler)
        named = named if hasattr(named, "__qualname__") else type(named)
        # REST framework renames the class that it makes of a function only in part.
        name = ".".join([*named.__qualname__.split(".")[:-1], named.__name__])
        module = str(named.__module__).replace("__mp_main__", "__main__")
        number = f" ({len(earlier) + 1})" if (earlier := _rules_on(handler)) else ""
        return cls(f"{HANDLER}{module}.{name.rpartition('<locals>.')[2]}{number}", rule, handler)

    def attach(self) -> None:
        setattr(self.handler, _ATTRIBUTE, (self, *_rules_on(self.handler)))


class Place(NamedTuple):
    """A route that leads to a handler, for one method or for `ANY_METHOD`."""

    route: AppRoute
    method: str


def find_places(
    rules: Sequence[HandlerRule], routes: Sequence[AppRoute]
) -> dict[Place, list[HandlerRule]]:
    """Returns the rules at each place that has any. A method's come before its class's."""
    if not rules:
        return {}
    layers = {place: found for route in routes for place, found in _layers_by_place(route)}
    seen = {rule for found in layers.values() for each in found for rule in _rules_on(each)}
    # Above a wrapper that is above the route's decorator, a rule is on what no route has.
    inside: dict[int, list[HandlerRule]] = {}
    for rule in rules:
        for each in _layers(rule.handler) if rule not in seen else ():
            inside.setdefault(id(each), []).append(rule)
    ours, places = set(rules), {}
    for place, found in layers.items():
        here = (x for each in found for x in (*_rules_on(each), *inside.get(id(each), ())))
        if own := [each for each in dict.fromkeys(here) if each in ours]:
            places[place] = own
    return places


def serves_files(route: AppRoute) -> bool:
    """Returns whether a route is one of a framework's own for static files."""
    modules = ("flask.", "quart.") if route.variant == "static" else _STATIC_FILES
    return any(
        str(getattr(each, "__module__", "")).startswith(modules) or _is_from(each, modules)
        for each in _layers(route.handler)
    )


def _layers_by_place(route: AppRoute) -> Iterator[tuple[Place, list[object]]]:
    """Yields the functions and classes that a request passes through, the most specific first."""
    outer = _layers(route.callback or route.handler)
    view = next((each for each in outer if _view_class(each)), None)
    owners = [each.__self__ if type(each) is MethodType else each for each in outer]
    classes: list[Any] = [x if issubclass(type(x), type) else type(x) for x in owners]
    if kind := _view_class(view):
        classes = [kind]
        outer += [x for name in _FOR_EVERY_METHOD for x in _layers(_method(kind, name))]
        # A viewset's route says which of its methods serves which of HTTP's.
        actions = None if view is kind else _attributes(view).get("actions")
        for method, name in (actions or {x: x.lower() for x in METHODS - {WEBSOCKET}}).items():
            if function := _method(kind, name):
                yield Place(route, method.upper()), _layers(function)
    else:
        outer += [x for each in classes for x in _layers(_method(each, "__call__"))]
    yield Place(route, ANY_METHOD), outer + [base for each in classes for base in each.__mro__]


def has_own_head(route: AppRoute) -> bool:
    """Returns whether a class-based view has a method for HEAD, which else goes to GET's."""
    found = {place.method: layers[:1] for place, layers in _layers_by_place(route)}
    return "HEAD" in found and found["HEAD"] != found.get("GET")


def _layers(handler: object) -> list[object]:
    """Returns a handler and all that it wraps, the outermost first."""
    found = [] if handler is None else [handler]
    for each in found:  # the list grows meanwhile
        if len(found) < _MOST_LAYERS:
            found += [x for x in _wrapped_by(each) if not any(x is known for known in found)]
    return found


def _wrapped_by(wrapper: Any) -> list[object]:
    if type(wrapper) is MethodType:
        return [wrapper.__func__]
    if issubclass(type(wrapper), type):
        return []
    if (inner := _attributes(wrapper).get("__wrapped__")) is not None:
        return [inner]
    if issubclass(type(wrapper), partial) or _is_from(wrapper, "litestar.utils.sync"):
        return [wrapper.func]
    # Without `wraps`, only its `*args` tell a wrapper from a handler that calls another.
    if type(wrapper) is FunctionType and wrapper.__code__.co_flags & CO_VARARGS:
        held = closure_variables(wrapper).values()
        return [each for each in held if type(each) in (FunctionType, MethodType)]
    return []


def _view_class(view: object) -> type | None:
    """Returns the class of a class-based view, given that class or the result of `as_view`."""
    attributes = _attributes(view)
    found = view if issubclass(type(view), type) else None
    found = found or attributes.get("view_class") or attributes.get("cls")
    return found if isinstance(found, type) else None


def _method(kind: type, name: str) -> object:
    found = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)
    return getattr(found, "__func__", found)


def _rules_on(handler: object) -> tuple[HandlerRule, ...]:
    return tuple(_attributes(handler).get(_ATTRIBUTE, ()))


def _attributes(value: object) -> Mapping[str, Any]:
    """Returns an object's own attributes, and none of its classes'."""
    return getattr(value, "__dict__", {})


def _is_from(value: object, modules: str | tuple[str, ...]) -> bool:
    return any(str(each.__module__).startswith(modules) for each in type(value).__mro__)
