"""From a method and a path to a route. Each route is bound once, on its first request."""

from dataclasses import replace

from guardrail._admission.route import Route
from guardrail._admission.state import GuardState
from guardrail._routing.matcher import MatchState
from guardrail._routing.pattern import METHODS
from guardrail._routing.rulebook import Entry, Policy, Rulebook

_OTHER_METHOD = "OTHER"


class Router:
    """The routes of one app under one set of rules. A reload makes a new one."""

    def __init__(self, rulebook: Rulebook, state: GuardState) -> None:
        self.rulebook, self._state = rulebook, state
        self.examples: list[tuple[str, str, str | None]] = []  # `find` arguments, for each route
        self._routes: dict[tuple[str, MatchState[Entry], str | None], Route | None] = {}
        self._with_a_breaker: set[str] = set()

    def find(self, method: str, path: str, name: str | None = None) -> Route | None:
        """The request's route, or None if it is not guarded."""
        match = self.rulebook.matcher.find(path)
        try:
            return self._routes[method, match, name]
        except KeyError:
            return self._bind(method, path, match, name)

    def take_over(self, old: "Router") -> None:
        """Binds what the old one had bound, so that snapshots show a change before any request."""
        for example in list(old.examples):
            self.find(*example)

    def _bind(
        self, method: str, path: str, match: MatchState[Entry], name: str | None
    ) -> Route | None:
        # Werkzeug serves "get" as GET. Made-up methods share one entry.
        method = method.upper() if method.upper() in METHODS else _OTHER_METHOD
        if (method, match, name) not in self._routes:
            policy = self.rulebook.policy_at(method, match, name)
            try:
                route = self._route(policy, method) if policy.is_guarded else None
            except Exception as error:
                self._state.reporter.once("a route could not be bound, so it is unguarded", error)
                return None
            self._routes[method, match, name] = route
            self.examples.append((method, path, name))
        return self._routes[method, match, name]

    def _route(self, policy: Policy, method: str) -> Route:
        route = Route(self._state, policy, method)
        # Requests under one name can match different rules. One with no breaker must not hide it.
        if policy.settings.breaker:
            self._with_a_breaker.add(route.name)
        if policy.settings.breaker or route.name not in self._with_a_breaker:
            route.publish()
        if method == "OPTIONS":
            for_preflights = self._for_preflights(policy)
            route.preflight = Route(self._state, for_preflights, method, can_be_forced=False)
        return route

    def _for_preflights(self, policy: Policy) -> Policy:
        """A preflight spends no rate, and says nothing of the handler's health.

        With `cors_origins` it is never refused, or the page could not read the refusal that its
        real request gets.
        """
        budgets = tuple(
            budget._replace(limits=budget.limits.model_copy(update={"rate_limit": ()}))
            for budget in policy.budgets
            if not self._state.cors
        )
        adaptive = policy.settings.adaptive and not self._state.cors
        settings = policy.settings.model_copy(update={"breaker": None, "adaptive": adaptive})
        return replace(policy, budgets=budgets, settings=settings)
