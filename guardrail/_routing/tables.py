"""An app's routes, and which of them a request reaches. `frameworks/` has a table for each kind."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import ismethod
from typing import Any, NamedTuple

from guardrail._routing.matcher import Matcher
from guardrail._routing.outlines import UNKNOWN, Outline, outline_of_regex
from guardrail._routing.pattern import WEBSOCKET, Pattern, filled, route_pattern

_MOUNTED = "a mounted app"
_USUAL_METHODS = "GET", "POST", "PUT", "PATCH", "DELETE"


@dataclass(slots=True, eq=False)
class AppRoute:
    """One of the app's own routes."""

    pattern: Pattern
    handler: object
    variant: str = ""  # tells apart routes that share a handler but are different views
    aliases: list[Pattern] = field(default_factory=list)  # other patterns that lead to its handler
    suffix: str = ""  # such as " (2)", if an earlier route has the same pattern
    has_automatic_options: bool = False  # the framework answers OPTIONS in the handler's stead
    uses_threads: bool = False  # its handler, or a dependency of it, runs on anyio's threads
    error: Exception | None = None  # why a mounted app's routes could not be read
    callback: object = None  # what the framework calls, if `handler` is that function's class

    def as_requested(self, method: str) -> Pattern:
        """Returns its pattern for one method, so that reads and writes are named apart."""
        methods = self.pattern.methods
        method = "GET" if method == "HEAD" and "GET" in methods else method
        methods = frozenset([method]) if methods else methods
        return replace(self.pattern, path=self.pattern.path + self.suffix, methods=methods)

    def runs_for(self, method: str) -> bool | None:
        """Whether a view runs for a method, or None for a mounted app that shows no routes."""
        if self.hides_routes:
            return None
        return not (method == "OPTIONS" and self.has_automatic_options)

    @property
    def hides_routes(self) -> bool:
        return self.variant == _MOUNTED

    @property
    def view(self) -> Hashable:
        handler = self.handler
        return handler if ismethod(handler) else id(handler), self.variant


Found = tuple[AppRoute, Mapping[str, object]]  # a route, and the values of its parameters
REDIRECTED: Found = AppRoute(route_pattern("/", ()), None), {}  # the framework itself answers
ReadMounted = Callable[[object, str], "RouteTable"]  # takes an app and its mount path


class Resolution(NamedTuple):
    """The route that a request reaches, and the paths that rules are matched against."""

    route: AppRoute | None
    paths: tuple[str, ...]  # the path that the app routes by, and its canonical spelling
    possible_path: str | None = None  # what an unknown framework may route by instead
    error: Exception | None = None
    has_no_handler: bool = False  # the router knows the path, and answers it without a handler


class RouteTable:
    """An app's routes. This base class has none; each subclass asks one framework.

    A miss does not show that there is no handler: middleware may change the path or the router.
    """

    has_failed = False

    def __init__(self, app: Any = None, prefix: str = "", mounted: ReadMounted | None = None):
        self.app, self._prefix, self._mounted = app, prefix, mounted or MountedApp
        self.other_patterns: list[Pattern] = []  # served too, but by no route: WebSockets, files
        self.apps = [app]  # the app, and those mounted in it
        self.reads_host = False

    @cached_property
    def routes(self) -> Sequence[AppRoute]:
        """All routes, with those of mounted apps. Reading them may raise."""
        routes = list(self.read())
        by_handler: dict[Hashable, list[Pattern]] = {}
        for route in routes:
            by_handler.setdefault(route.view, []).append(route.pattern)
        seen = Counter[tuple[str, str]]()
        for route in routes:
            route.aliases += (p for p in by_handler[route.view] if p is not route.pattern)
            # Flask gives every route OPTIONS, which must not rename the other methods.
            methods = route.pattern.methods - {"OPTIONS"} or {""}
            keys = [(method, route.pattern.path) for method in methods]
            seen.update(keys)
            number = max(seen[key] for key in keys)
            route.suffix = f" ({number})" if number > 1 else ""
        return routes

    @cached_property
    def outlines(self) -> list[Outline]:
        """What the app's router looks at in a path. If that cannot be read, it is anything."""
        try:
            regexes = set(self.regexes())
        except Exception:  # only speed is lost: the framework is then asked for every new path
            regexes = {UNKNOWN}
        return list(set(map(outline_of_regex, regexes)))

    def names(self) -> list[str]:
        """Returns the sorted names of the routes, one for each method."""
        return sorted(
            f"{method} {route.pattern.path}{route.suffix}".lstrip()
            for route in self.routes
            for method in route.pattern.methods or [""]
        )

    def resolve(self, method: str, path: str, root: str = "", host: str = "") -> Resolution:
        """Returns where a request leads, and never raises. `root` is ASGI's `root_path`."""
        own_path = path
        try:
            own_path = self.route_path(root, path)
            found = None if method == WEBSOCKET else self.find_under(root, method, path, host)
            is_redirected = found is not None and found[0] is REDIRECTED[0]
            if is_redirected or (not found and self._is_near(root, method, path, host)):
                return Resolution(None, (own_path,), has_no_handler=True)
        except Exception as error:
            return Resolution(None, (own_path,), path, error)
        if found is None:
            is_unknown = self.app is None and own_path != path
            return Resolution(None, (own_path,), path if is_unknown else None)
        route, values = found
        plainer = filled(route.pattern, values)
        paths = (own_path, plainer) if plainer != own_path else (own_path,)
        return Resolution(route, paths, error=route.error)

    def aliases(self, route: AppRoute) -> Iterable[Pattern]:
        return route.aliases

    def is_served_otherwise(self, path: str) -> bool:
        """Whether a path is known to need no route, as a static file's does."""
        return bool(self._others.find(path).values)

    def host_of(self, environ: Mapping[str, Any]) -> str:
        """Returns the host that the app will route a WSGI request by."""
        return str(environ.get("HTTP_HOST", ""))

    def read(self) -> Iterable[AppRoute]:
        """Reads the routes from the app. Call it once, before `find`."""
        return ()

    def find(self, method: str, path: str, host: str) -> Found | None:
        """Returns the route whose handler would run, without calling app code that may do I/O."""
        return None

    def find_under(self, root: str, method: str, path: str, host: str) -> Found | None:
        """Returns the route for an ASGI path, which may begin with `root`."""
        return self.find(method, self.route_path(root, path), host)

    def route_path(self, root: str, path: str) -> str:
        """Returns the path without `root`, which uvicorn puts in front and other servers do not."""
        rest = path.removeprefix(root)
        return rest if rest[:1] in ("", "/") else path

    def regexes(self) -> Iterable[str]:
        """Returns a regex, without "^", for each test that `find` makes on a path.

        `UNKNOWN` must stand wherever the outcome depends on more than the regex shows.
        """
        return () if self.app is None else [UNKNOWN]

    def regexes_under(self, prefix: str, root: str = "") -> list[str]:
        """Returns `regexes` as mounted under a regex, by a parent that passes `root` down."""
        if self.root_prefix(root) != root:
            return [f"{prefix}/{UNKNOWN}"]
        inner = (each if each.startswith("/") else f"/{UNKNOWN}" for each in self.regexes())
        return [f"{prefix}/", *(prefix + each for each in inner)]

    def root_prefix(self, root: str) -> str:
        """Returns the prefix that `route_path` may remove from a path."""
        return root

    def follows_outlines(self, root: str, path: str) -> bool:
        """Whether `outlines` describe how this path is routed."""
        return True

    @cached_property
    def _others(self) -> Matcher[Pattern]:
        return Matcher((each, each) for each in self.other_patterns)

    def _is_near(self, root: str, method: str, path: str, host: str) -> bool:
        """Whether a request misses a route only by its last slash, or by being a preflight."""
        twin = path.rstrip("/") if path.endswith("/") else f"{path}/"
        near = [(method, twin)] if method != WEBSOCKET else []
        near += [(each, path) for each in _USUAL_METHODS if method == "OPTIONS"]
        found = (self.find_under(root, *each, host) for each in near)
        return any(each and not each[0].hides_routes for each in found)

    def _route(
        self, path: str, methods: Iterable[str] | None, handler: object, variant: str = ""
    ) -> AppRoute:
        return AppRoute(route_pattern(self._prefix + path, methods or ()), handler, variant)

    def _mount(self, app: object, path: str) -> "tuple[RouteTable, list[AppRoute]]":
        """Reads an app that is mounted at a path, and returns its table and routes."""
        prefix = self._prefix + path.rstrip("/")
        try:
            routes = list((table := self._mounted(app, prefix)).read())
        except Exception as error:  # the other routes are still known
            routes = list((table := MountedApp(app, prefix)).read())
            routes[0].error = error
        self.other_patterns += table.other_patterns
        self.apps += table.apps
        self.reads_host |= table.reads_host
        return table, routes


class FailedTable(RouteTable):
    """Stands in for the routes of an app that could not be read."""

    has_failed = True


class MountedApp(RouteTable):
    """A mounted app that shows no routes, and so counts as one route."""

    def read(self) -> Iterable[AppRoute]:
        self._whole = self._route("/*", None, self.app, _MOUNTED)
        return [self._whole]

    def find(self, method: str, path: str, host: str) -> Found:
        return self._whole, {"*": path.lstrip("/")}

    def regexes(self) -> Iterable[str]:
        return ["/"]
