"""From a request to its route. Each route is bound once, on its first request."""

from collections.abc import Callable
from typing import Generic, TypeVar

from guardrail._reporter import Reporter
from guardrail._routing.pattern import METHODS
from guardrail._routing.rulebook import Match, ResolvedRules, Rulebook

R = TypeVar("R")

_OTHER_METHOD = "OTHER"
_MOST_TARGETS, _LONGEST_TARGET = 4096, 256  # remembered, so that the framework is asked once

Target = tuple[str, str, str | None, str, str]  # the arguments of `find`


class Router(Generic[R]):
    """The routes of one app under one set of rules. A reload makes a new one."""

    def __init__(
        self, rulebook: Rulebook, bind: Callable[[ResolvedRules, str], R], reporter: Reporter
    ) -> None:
        """`bind` makes a route from its rules and its method."""
        self.rulebook, self._bind, self._reporter = rulebook, bind, reporter
        self.examples: list[Target] = []  # one for each route
        self._routes: dict[Match, R] = {}
        self._latest: dict[Target, R] = {}

    def find(
        self, method: str, path: str, name: str | None = None, root: str = "", host: str = ""
    ) -> R | None:
        """The request's route, or None if it could not be bound. `root` is ASGI's `root_path`."""
        try:
            return self._latest[method, path, name, root, host]
        except KeyError:
            return self._look_up((method, path, name, root, host))

    def take_over(self, old: "Router[R]") -> None:
        """Binds what the old one had bound, so that snapshots show a change before any request."""
        for example in list(old.examples):
            self.find(*example)

    def _look_up(self, target: Target) -> R | None:
        method, path, name, root, host = target
        method = method.upper()  # Werkzeug serves "get" as GET
        resolution = self.rulebook.table.resolve(method, path, root, host)
        if resolution.error:
            message = "the app's router raised for a path; rules still hold by that path"
            self._reporter.once(message, resolution.error)
        method = method if method in METHODS else _OTHER_METHOD  # made-up ones share an entry
        match = self.rulebook.match(method, name, resolution)
        if match not in self._routes:
            try:
                policy = self.rulebook.policy_at(match)
                self._routes[match] = self._bind(policy, method)
            except Exception as error:
                self._reporter.once("a route could not be bound, so it is unguarded", error)
                return None
            self.examples.append((method, path, name, root, host))
        if len(self._latest) >= _MOST_TARGETS:
            self._latest.clear()
        if len(target[0]) + len(path) + len(root) + len(host) <= _LONGEST_TARGET:
            self._latest[target] = self._routes[match]
        return self._routes[match]
