"""Finds the route of a request. Each route is bound once, on its first request.

A request is looked up by its exact path, then by the class of its path. The framework is asked
only if neither is known.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

from guardrail._reporter import Reporter
from guardrail._routing.path_classes import PathClass, PathClasses
from guardrail._routing.pattern import METHODS
from guardrail._routing.rulebook import Match, ResolvedRules, Rulebook
from guardrail._routing.unknown import UnknownRoutes

R = TypeVar("R")

_OTHER_METHOD = "OTHER"
_MAX_TARGETS, _MAX_TARGET_LENGTH = 4096, 256  # of each cache by exact path
_MAX_MISSES = 65_536  # a full cache is emptied only after so many, so a flood seldom evicts

Target = tuple[str, str, str | None, str, str]  # the arguments of `find`


class Router(Generic[R]):
    """The routes of one app under one set of rules. A reload makes a new router."""

    def __init__(
        self,
        rulebook: Rulebook,
        bind: Callable[[ResolvedRules, str], R],
        reporter: Reporter,
        unknown: UnknownRoutes | None = None,
    ) -> None:
        """`bind` makes a route from its rules and its method."""
        self.rulebook, self._bind, self._reporter = rulebook, bind, reporter
        self._unknown = unknown
        self.examples: list[Target] = []  # one request for each route
        self.forget_routes()
        if unknown:
            unknown.routers.add(self)

    def forget_routes(self) -> None:
        """Binds every route anew."""
        self._routes: dict[Match, R] = {}
        self._classes: PathClasses[R] = PathClasses(self.rulebook.table, self.rulebook.patterns)
        self.latest: dict[Target, R] = {}  # what `find` has returned
        self._misses = 0  # since `latest` became full
        self._classless: dict[Target, R] = {}  # kept apart, so that new ids never evict them
        self._mixed: set[int] = set()  # by id, the routes whose paths must not share a breaker
        examples, self.examples = self.examples, []
        for example in examples:
            self.find(*example)

    def find(
        self, method: str, path: str, name: str | None = None, root: str = "", host: str = ""
    ) -> R | None:
        """Returns a request's route, or None if binding it failed. `root` is ASGI's `root_path`."""
        target = method, path, name, root, host
        if (route := self.latest.get(target)) is not None:
            return route
        # What is cached holds its key, so a client's long text must stay out of it.
        length = len(method) + len(root) + len(host)
        path_class = self._classes.find(path, root) if length <= _MAX_TARGET_LENGTH else None
        route = path_class.answers.get((method, name, host)) if path_class else None
        if route is None and (route := self._look_up(target, path_class)) is None:
            return None
        if self._mixed and id(route) in self._mixed and (own := self._own_name(path)):
            route = self.find(method, path, own, root, host) or route
        if len(self.latest) >= _MAX_TARGETS:
            self._misses += 1
            if self._misses >= _MAX_MISSES:
                self.latest, self._misses = {}, 0
        elif length + len(path) <= _MAX_TARGET_LENGTH:
            self.latest[target] = route
        return route

    def adopt_paths(self) -> None:
        """Gives the latest requests their new routes, as a path has become one of its own."""
        for target, route in self.latest.copy().items():
            is_moved = id(route) in self._mixed and self._own_name(target[1])
            if is_moved and self.latest.pop(target, None):
                self.find(*target)

    def take_over(self, old: "Router[R]") -> None:
        """Binds the routes that an old router had, so that snapshots show a change at once."""
        for example in list(old.examples):
            self.find(*example)

    def _own_name(self, path: str) -> str | None:
        return self._unknown.name_of(path) if self._unknown else None

    def _look_up(self, target: Target, path_class: PathClass[R] | None) -> R | None:
        """Asks the framework and the rules, and caches the answer as widely as it holds."""
        if (route := self._classless.get(target)) is not None:
            return route
        given_method, path, name, root, host = target
        method = given_method.upper()  # Werkzeug serves "get" as GET
        resolution = self.rulebook.table.resolve(method, path, root, host)
        if resolution.error:
            message = "the app's router raised for a path; rules still hold by that path"
            self._reporter.once(message, resolution.error)
        method = method if method in METHODS else _OTHER_METHOD  # made-up ones share an entry
        match = self.rulebook.match(method, name, resolution)
        if (route := self._routes.get(match)) is None:
            try:
                policy = self.rulebook.policy_at(match)
                route = self._routes.setdefault(match, self._bind(policy, method))
                if policy.is_mixed and policy.has_breaker:
                    self._mixed.add(id(route))
            except Exception as error:
                self._reporter.once("a route could not be bound, so it is unguarded", error)
                return None
            self.examples.append((method, path, name, root, host))
        is_standard = given_method in METHODS
        if path_class and is_standard and self._classes.is_typical(path, root, resolution):
            self._classes.remember(path_class, (method, name, host), route)
        elif len(given_method) + len(path) + len(root) + len(host) <= _MAX_TARGET_LENGTH:
            if len(self._classless) >= _MAX_TARGETS:
                self._classless.clear()
            self._classless[target] = route
        return route
