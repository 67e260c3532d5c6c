"""From a method and a path to a bound route. Each is bound once, on its first request."""

from collections import defaultdict
from dataclasses import replace

from guardrail._admission.route import Route, is_guarded
from guardrail._admission.state import Ledger
from guardrail._routing.matcher import MatchState
from guardrail._routing.pattern import METHODS
from guardrail._routing.rulebook import Entry, Policy, Rulebook

_OTHER_METHOD = "OTHER"


class Router:
    """One set of rules. A reload makes a new one."""

    def __init__(self, rulebook: Rulebook, ledger: Ledger) -> None:
        self.rulebook, self._ledger = rulebook, ledger
        self._find_place = rulebook.matcher.find
        self._routes = defaultdict[MatchState[Entry], dict[str, Route | None]](dict)
        self._literal_routes = {
            path: self._routes[self._find_place(path)] for path in {"/", *rulebook.literal_paths}
        }
        self.examples: list[tuple[str, str]] = []
        self._with_a_breaker: set[str] = set()

    def find(self, method: str, path: str) -> Route | None:
        """None if the request is not guarded."""
        try:
            return (self._literal_routes.get(path) or self._routes[self._find_place(path)])[method]
        except KeyError:
            return self._bind(method, path, self._find_place(path))

    def take_over(self, old: "Router") -> None:
        """Binds what the old one had bound, so that observers see a change before any request."""
        for method, path in list(old.examples):
            self.find(method, path)

    def _bind(self, method: str, path: str, place: MatchState[Entry]) -> Route | None:
        # Werkzeug serves "get" as GET. Made-up methods share one entry.
        method = method.upper() if method.upper() in METHODS else _OTHER_METHOD
        routes = self._routes[place]
        if method not in routes:
            policy = self.rulebook.policy_at(method, place)
            try:
                routes[method] = self._route(policy, method) if is_guarded(policy) else None
            except Exception as error:
                self._ledger.reporter.once("a route could not be bound, so it is unguarded", error)
                return None
            self.examples.append((method, path))
        return routes[method]

    def _route(self, policy: Policy, method: str) -> Route:
        route = Route(self._ledger, policy, method)
        # Requests under one name can match different rules. One with no breaker must not hide it.
        if policy.settings.breaker:
            self._with_a_breaker.add(route.name)
        if policy.settings.breaker or route.name not in self._with_a_breaker:
            route.publish()
        if method == "OPTIONS":
            for_preflights = self._for_preflights(policy)
            route.preflight = Route(self._ledger, for_preflights, method, can_be_forced=False)
        return route

    def _for_preflights(self, policy: Policy) -> Policy:
        """A preflight spends no rate, and says nothing of the handler's health.

        With `cors_origins` it is never refused, or the page could not read the refusal that its
        real request gets.
        """
        budgets = tuple(
            budget._replace(limits=budget.limits.model_copy(update={"rate_limit": ()}))
            for budget in policy.budgets
            if not self._ledger.cors
        )
        adaptive = policy.settings.adaptive and not self._ledger.cors
        settings = policy.settings.model_copy(update={"breaker": None, "adaptive": adaptive})
        return replace(policy, budgets=budgets, settings=settings)
