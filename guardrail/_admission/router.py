"""From a request to its route. Each route is bound once, on its first request."""

from guardrail._admission.free_responses import PREFLIGHT_SUCCESSES
from guardrail._admission.preflights import for_preflights, is_counted_by_a_stand_in
from guardrail._admission.route import Route
from guardrail._admission.state import GuardState
from guardrail._routing.pattern import METHODS
from guardrail._routing.rulebook import Match, Policy, Rulebook

_OTHER_METHOD = "OTHER"
_MOST_TARGETS, _LONGEST_TARGET = 4096, 256  # remembered, so that the framework is asked once

Target = tuple[str, str, str | None, str, str]  # the arguments of `find`


class Router:
    """The routes of one app under one set of rules. A reload makes a new one."""

    def __init__(self, rulebook: Rulebook, state: GuardState) -> None:
        self.rulebook, self._state = rulebook, state
        self.examples: list[Target] = []  # one for each route
        self._routes: dict[Match, Route] = {}
        self._latest: dict[Target, Route] = {}
        self._with_a_breaker: set[str] = set()

    def find(
        self, method: str, path: str, name: str | None = None, root: str = "", host: str = ""
    ) -> Route | None:
        """The request's route, or None if it could not be bound. `root` is ASGI's `root_path`."""
        try:
            return self._latest[method, path, name, root, host]
        except KeyError:
            return self._look_up((method, path, name, root, host))

    def take_over(self, old: "Router") -> None:
        """Binds what the old one had bound, so that snapshots show a change before any request."""
        for example in list(old.examples):
            self.find(*example)

    def _look_up(self, target: Target) -> Route | None:
        method, path, name, root, host = target
        method = method.upper()  # Werkzeug serves "get" as GET
        resolution = self.rulebook.table.resolve(method, path, root, host)
        if resolution.error:
            message = "the app's router raised for a path; rules still hold by that path"
            self._state.reporter.once(message, resolution.error)
        method = method if method in METHODS else _OTHER_METHOD  # made-up ones share an entry
        match = self.rulebook.match(method, name, resolution)
        if match not in self._routes:
            try:
                policy = self.rulebook.policy_at(match)
                self._routes[match] = self._route(policy, method)
            except Exception as error:
                self._state.reporter.once("a route could not be bound, so it is unguarded", error)
                return None
            self.examples.append((method, path, name, root, host))
        if len(self._latest) >= _MOST_TARGETS:
            self._latest.clear()
        if len(target[0]) + len(path) + len(root) + len(host) <= _LONGEST_TARGET:
            self._latest[target] = self._routes[match]
        return self._routes[match]

    def _route(self, policy: Policy, method: str) -> Route:
        if not policy.is_guarded:
            # It has no policies and no counts, but its handler may still meet a refusal.
            return Route(self._state, policy, method, can_be_forced=False)
        route = Route(self._state, policy, method)
        for rule in policy.by_alias:
            self._state.reporter.once(
                f"the rule {rule!r} covers {route.name!r} too, as they have the same handler; "
                "to keep them apart, give that route a limit of its own, or exempt=False"
            )
        # Requests under one name can match different rules. One with no breaker must not hide it.
        if has_a_breaker := route.settings.breaker or (route.shadow and route.shadow.circuit):
            self._with_a_breaker.add(route.name)
        if has_a_breaker or route.name not in self._with_a_breaker:
            route.publish()
        if method == "OPTIONS":
            own = for_preflights(policy, bool(self._state.cors))
            route.preflight = Route(self._state, own, method, can_be_forced=False)
            if is_counted_by_a_stand_in(policy) and policy.takes_any_method:
                route.preflight.free_statuses |= PREFLIGHT_SUCCESSES
        return route
