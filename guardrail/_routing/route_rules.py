"""The rules that belong to an app's routes, not to a pattern: decorators', and the default."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from guardrail._config.owner import DEFAULT
from guardrail._config.values import Mode
from guardrail._routing.binding import Bindings
from guardrail._routing.decorated import (
    ANY_METHOD,
    HandlerRule,
    Place,
    find_places,
    has_own_head,
    serves_files,
)
from guardrail._routing.health_checks import is_health_check_route
from guardrail._routing.modes import BoundRule, is_on_trial
from guardrail._routing.overrides import changes_to
from guardrail._routing.pattern import METHODS, WEBSOCKET, Pattern
from guardrail._routing.tables import AppRoute
from guardrail._rules.rule import BUDGETS, Limits, Rule

_HTTP_METHODS = sorted(METHODS - {WEBSOCKET})


class RouteRules:
    """Binds them to one app's routes. `budgets` has them by key."""

    def __init__(
        self, routes: Sequence[AppRoute], handlers: Sequence[HandlerRule], mode: Mode
    ) -> None:
        """`mode` is the guard's."""
        self._routes, self._mode = routes, mode
        self.budgets: dict[str, BoundRule] = {}
        self._defaults: dict[Place, str] = {}
        found = find_places(handlers, routes)
        places: dict[HandlerRule, list[Place]] = {}
        for place, rules in found.items():
            for rule in rules:
                places.setdefault(rule, []).append(place)
        self.found = places.keys()
        keys = dict(_keys(handlers, places))
        self._handlers = {place: [keys[x] for x in rules] for place, rules in found.items()}
        for rule, key in keys.items():
            self._add(key, key, rule.rule)

    def add_defaults(self, default: Rule, written: Bindings, rules: Mapping[str, Rule]) -> None:
        """Gives the default to each route that no decorator names, and none of those rules."""
        for route in self._routes:
            if is_health_check_route(route.pattern) or serves_files(route):
                continue
            key = ""
            for method in _methods(route):
                naming = [self._bound("", "", rules[x.key]) for x in written.naming(route, method)]
                naming += [self.budgets[key] for key in self.of_handler(route, method)]
                if all(is_on_trial(each, self._mode) for each in naming):
                    if route.pattern.methods or not key:  # or else all methods count together
                        own = route.as_requested(method)
                        self._add(
                            key := DEFAULT + own.key + route.suffix, DEFAULT + own.name, default
                        )
                    self._defaults[Place(route, method)] = key

    def of_handler(self, route: AppRoute, method: str) -> list[str]:
        """Returns the keys of the decorators' rules, the most specific first."""
        if not self._handlers or route.runs_for(method) is False:
            return []
        for_all = self._handlers.get(Place(route, ANY_METHOD), [])
        return [*dict.fromkeys([*self.of_method(route, method), *for_all])]

    def of_method(self, route: AppRoute, method: str) -> list[str]:
        """Returns the keys of the rules on that method of a class-based view."""
        if method == "HEAD" and Place(route, "GET") in self._handlers and not has_own_head(route):
            method = "GET"
        return self._handlers.get(Place(route, method), [])

    def default(self, route: AppRoute, method: str) -> list[str]:
        """Returns the key of the route's own copy of the default, if it has one."""
        method = method if method in METHODS else "GET"  # a made-up one may reach a view too
        return [key] if (key := self._defaults.get(Place(route, method))) else []

    def apply_on_top(self, bindings: Bindings, rules: dict[str, BoundRule]) -> None:
        """Moves in the budgets of each pattern's rule that covers exactly the same requests.

        So a file or an override can raise a limit too, and what has been counted stays.
        """
        may_change = (x.limits.has_budgets() or "mode" in x.limits.given() for x in rules.values())
        if not (self.budgets and any(may_change)):
            return
        covered: dict[str, set[Place]] = {}
        named: dict[Pattern, set[Place]] = {}
        for route in self._routes:
            for method in _methods(route):
                for key in *self.of_handler(route, method), *self.default(route, method):
                    covered.setdefault(key, set()).add(Place(route, method))
                for pattern in bindings.naming(route, method):
                    named.setdefault(pattern, set()).add(Place(route, method))
        alike: dict[frozenset[Place], list[Pattern]] = {}
        for pattern in sorted(named, key=lambda each: each.specificity, reverse=True):
            alike.setdefault(frozenset(named[pattern]), []).append(pattern)
        given = dict(rules)
        for key, places in covered.items():
            patterns = alike.get(frozenset(places), [])
            if len({each.segments for each in patterns}) == 1:  # or they keep its routes apart
                for pattern in patterns:
                    if self._take_over(key, top := given[pattern.key]):
                        rules[pattern.key] = top._replace(limits=_without_budgets(top.limits))

    def _take_over(self, key: str, top: BoundRule) -> bool:
        """Changes a rule as `top` says, and returns whether it has taken over its budgets."""
        own = self.budgets[key]
        if not top.limits.protects() and top.limits.given().get("mode") in ("enforce", "shadow"):
            self._add(key, own.name, own.limits.model_copy(update={"mode": top.mode}))
        elif own.limits.has_budgets() and _modes(top) == {top.mode} == {own.mode}:
            self._add(key, own.name, own.limits.model_copy(update=_changes(own.limits, top.limits)))
            return True
        return False

    def _add(self, key: str, name: str, rule: Limits) -> None:
        self.budgets[key] = self._bound(key, name, rule)

    def _bound(self, key: str, name: str, rule: Limits) -> BoundRule:
        return BoundRule(name, key, rule, rule.given().get("mode", self._mode))


def _keys(
    handlers: Sequence[HandlerRule], places: Mapping[HandlerRule, list[Place]]
) -> Iterator[tuple[HandlerRule, str]]:
    """Yields each rule's key, which is part of the stored formats. No order of imports changes it.

    Handlers of the same name are told apart by a route.
    """
    namesakes, taken = Counter(each.name for each in handlers), Counter[str]()
    for rule, own in places.items():
        key = rule.name
        if namesakes[key] > 1:
            key += " at " + min(map(_name, own))
        taken[key] += 1
        yield rule, key if taken[key] == 1 else f"{key} ({taken[key]})"


def _name(place: Place) -> str:
    pattern = place.route.pattern
    own = replace(pattern, methods=frozenset([place.method])) if place.method else pattern
    return own.name + place.route.suffix


def _methods(route: AppRoute) -> Iterable[str]:
    """Returns the methods for which a route's handler may run."""
    own = route.pattern.methods
    methods = own | {"HEAD"} if "GET" in own else own or _HTTP_METHODS
    return [each for each in methods if route.runs_for(each) is not False]


def _changes(own: Limits, top: Limits) -> dict[str, Any]:
    """Returns the budgets of both. Of limits that count the same clients, only `top`'s stay."""

    def kept(ours: Sequence[Any], theirs: Sequence[Any]) -> list[Any]:
        return [each for each in ours if all(each.per != other.per for other in theirs)]

    given = {k: v for k, v in changes_to(own, top).items() if k in BUDGETS}
    if others := kept(own.caps, caps := own.model_copy(update=given).caps):
        given["max_concurrency"] = *others, *caps
    if top.rate_limit:
        given["rate_limit"] = *kept(own.rate_limit, top.rate_limit), *top.rate_limit
    if top.limit_names:
        given["limits"] = tuple(dict.fromkeys(own.limit_names + top.limit_names))
    return given


def _modes(rule: BoundRule) -> set[Mode]:
    """Returns the modes of a rule's budgets."""
    limits = rule.limits
    modes = [*(x.mode for x in limits.caps), *(x.mode for x in limits.rate_limit)]
    return {each or rule.mode for each in modes} | ({rule.mode} if limits.limit_names else set())


def _without_budgets(limits: Limits) -> Rule:
    return Rule.model_construct(**{k: v for k, v in limits.given().items() if k not in BUDGETS})
