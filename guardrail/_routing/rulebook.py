"""Combines the rules that match a request: budgets add up, and other settings inherit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from guardrail._config.errors import ConfigError, Problem
from guardrail._config.rule import BUDGETS, Limits, Rule
from guardrail._config.settings import Settings
from guardrail._routing.matcher import Matcher, MatchState
from guardrail._routing.pattern import Kind, Pattern, parse_pattern

WHOLE_APP = "*"
OTHER_ROUTES = "(other)"
_HEALTH_CHECKS = [parse_pattern(path) for path in ("/health", "/healthz", "/livez", "/readyz")]


class Budget(NamedTuple):
    """One rule as the owner of a cap and of rate limits."""

    name: str
    key: str  # the same in every worker, however the pattern is spelt
    limits: Limits


@dataclass(frozen=True, slots=True)
class Policy:
    """What is in force for one request."""

    route: str
    budgets: tuple[Budget, ...]  # every matching rule, most specific first; the guard last
    settings: Rule  # what is inherited; its own budgets are unset
    is_health_check: bool = False
    is_catch_all: bool = False  # its paths may lead to any number of handlers

    @property
    def is_guarded(self) -> bool:
        return not self.settings.exempt and self.settings.mode != "off"


class Entry(NamedTuple):
    """A pattern in the matcher: a rule, one of the framework's routes, or a health check."""

    pattern: Pattern
    rule: Rule | None = None
    table_order: int | None = None


def parse_rules(settings: Settings) -> dict[str, tuple[Pattern, Rule]]:
    """The rules by their patterns' keys."""
    rules: dict[str, tuple[Pattern, Rule]] = {}
    problems = []
    for text, rule in settings.rules.items():
        try:
            pattern = parse_pattern(text)
            if pattern.key in rules:
                twin = rules[pattern.key][0].name
                raise ValueError(f"this is the same pattern as {twin!r}; merge the two rules")
            rules[pattern.key] = pattern, rule
        except ValueError as error:
            problems.append(Problem(("rules", text), str(error)))
    if problems:
        raise ConfigError(*problems)
    return rules


def budgets_of(outermost: Limits, rules: Iterable[tuple[Pattern, Rule]]) -> dict[str, Budget]:
    """The budgets of a guard and of its rules, by their keys."""
    budgets = [_budget(Entry(pattern, rule)) for pattern, rule in rules]
    return {each.key: each for each in (*budgets, Budget(WHOLE_APP, WHOLE_APP, outermost))}


class Rulebook:
    """A guard's rules and an app's routes, which give each request its `Policy`."""

    def __init__(
        self,
        outermost: Limits,
        rules: Iterable[tuple[Pattern, Rule]],
        table: Sequence[Pattern] = (),
    ) -> None:
        """`table` holds the framework's routes, in the order that it tries them."""
        self._outermost = Budget(WHOLE_APP, WHOLE_APP, outermost)
        self._rules = [Entry(pattern, rule) for pattern, rule in rules]
        self._table = table
        self._inherited: dict[tuple[object, ...], Rule] = {}  # many routes match the same rules
        entries = [
            *self._rules,
            *(Entry(pattern, table_order=order) for order, pattern in enumerate(table)),
            *(Entry(pattern) for pattern in _HEALTH_CHECKS),
        ]
        self.matcher = Matcher((entry.pattern, entry) for entry in entries)

    def with_rules(self, outermost: Limits, rules: Sequence[tuple[Pattern, Rule]]) -> "Rulebook":
        """The same app's rulebook under those rules: this one, unless they differ."""
        is_same = outermost is self._outermost.limits and len(rules) == len(self._rules)
        if is_same and all(
            a is b.pattern and r is b.rule for (a, r), b in zip(rules, self._rules, strict=True)
        ):
            return self
        return Rulebook(outermost, rules, self._table)

    def policy(self, method: str, path: str, name: str | None = None) -> Policy:
        return self.policy_at(method, self.matcher.find(path), name)

    def policy_at(self, method: str, match: MatchState[Entry], name: str | None) -> Policy:
        """`name` is the route's, if `route_name` has given one."""
        entries = [entry for entry in match.values if entry.pattern.takes(method)]
        rules = sorted((e for e in entries if e.rule), key=lambda e: e.pattern.specificity)
        routes = [(e.table_order, e.pattern) for e in entries if e.table_order is not None]
        checks = [e.pattern for e in entries if not e.rule and e.table_order is None]
        route = min(routes, key=lambda each: each[0])[1] if routes else next(iter(checks), None)

        budgets = (*map(_budget, rules), self._outermost)
        if (key := (bool(checks), *(each.key for each in budgets))) not in self._inherited:
            self._inherited[key] = _inherited(budgets, is_health_check=bool(checks))
        return Policy(
            name or _route_name(route, [entry.pattern for entry in rules]),
            budgets,
            self._inherited[key],
            is_health_check=bool(checks),
            is_catch_all=not name and (route is None or route.is_open_ended),
        )

    def likely_typos(self) -> list[Pattern]:
        """The rules that match none of the framework's routes."""
        if not (self._table and self._rules):
            return []
        by_start: dict[str, list[Pattern]] = {}
        for route in self._table:
            by_start.setdefault(_literal_start(route), []).append(route)

        def candidates(rule: Pattern) -> Sequence[Pattern]:
            start = _literal_start(rule)
            return by_start.get(start, []) + by_start.get("", []) if start else self._table

        return [
            entry.pattern
            for entry in self._rules
            if not any(entry.pattern.overlaps(route) for route in candidates(entry.pattern))
        ]


def _budget(entry: Entry) -> Budget:
    assert entry.rule is not None
    return Budget(entry.pattern.name, entry.pattern.key, entry.rule)


def _inherited(budgets: Sequence[Budget], is_health_check: bool) -> Rule:
    """The settings of a request that matches these rules, most specific first."""
    settings = _inheritable(budgets[-1].limits)
    if is_health_check:
        settings["adaptive"] = False
    for budget in reversed(budgets[:-1]):
        if budget.limits.protects():
            # A broad exemption must not cancel a narrower rule's limits.
            settings["exempt"] = False
        settings |= _inheritable(budget.limits)
    return Rule.model_construct(**settings)


def _inheritable(limits: Limits) -> dict[str, Any]:
    names = Rule.model_fields.keys() - BUDGETS
    return {name: value for name, value in limits.given().items() if name in names}


def _route_name(route: Pattern | None, rules: list[Pattern]) -> str:
    rule = rules[0] if rules else None
    if route is None:
        return rule.name if rule else OTHER_ROUTES
    # A rule for "/users/me" makes a route of its own out of "/users/{id}", or out of a mount.
    if rule and rule.shape < route.shape and (route.is_open_ended or not rule.is_open_ended):
        return rule.name
    # Django's routes have no methods, so a rule that has them tells reads from writes.
    methods = next((each.methods for each in (route, *rules) if each.methods), route.methods)
    return replace(route, methods=methods).name


def _literal_start(pattern: Pattern) -> str:
    first = pattern.segments[:1]
    return first[0].text if first and first[0].kind is Kind.LITERAL else ""
