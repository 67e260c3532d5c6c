"""Combines the rules that match a request: budgets add up, and other settings inherit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from guardrail._config.errors import ConfigError, Problem
from guardrail._routing.binding import Bindings
from guardrail._routing.decorated import HandlerRule
from guardrail._routing.health_checks import (
    health_check_paths,
    is_health_check_path,
    is_health_check_route,
)
from guardrail._routing.matcher import Matcher, MatchState
from guardrail._routing.modes import (
    WHOLE_APP,
    BoundRule,
    enforced_settings,
    is_guarded,
    is_on_trial,
    named_rule,
    shadow_settings,
)
from guardrail._routing.overrides import Override
from guardrail._routing.pattern import WEBSOCKET, Kind, Pattern, parse_pattern
from guardrail._routing.route_rules import RouteRules
from guardrail._routing.tables import AppRoute, Resolution, RouteTable
from guardrail._routing.unknown import Unknown
from guardrail._rules.rule import Limits, Rule
from guardrail._rules.settings import Settings

OTHER_ROUTES = "(other)"
_NOTHING_ENFORCED = Rule.model_construct(adaptive=False, mode="off")


@dataclass(frozen=True, slots=True)
class ResolvedRules:
    """The rules and settings for one route. `shadow` holds those that shadow mode tries on it."""

    route: str
    budgets: tuple[BoundRule, ...]  # every matching rule, most specific first; the guard last
    settings: Rule  # the inherited settings, without limits; its mode selects the budgets to apply
    shadow: "ResolvedRules | None" = None
    is_health_check: bool = False
    is_catch_all: bool = False  # the route's paths may lead to any number of handlers
    has_handler: bool | None = None  # whether a view will run, if the framework has said
    unknown: Unknown | None = None  # why the request has none of the app's routes
    is_mixed: bool = False  # its name stands for any number of routes that are not known
    is_served_otherwise: Callable[[str], bool] | None = None  # the table's, where it has missed
    takes_any_method: bool = True  # the view is not restricted to some methods
    uses_threads: bool = False  # the view, or a dependency of it, runs on anyio's threads
    by_alias: tuple[str, ...] = ()  # rules that apply because they name another URL of the handler

    @property
    def is_guarded(self) -> bool:
        return is_guarded(self.settings) or self.shadow is not None

    @property
    def has_breaker(self) -> bool:
        return bool(self.settings.breaker or (self.shadow and self.shadow.settings.breaker))

    @classmethod
    def of(
        cls, route: str, budgets: tuple[BoundRule, ...], is_health_check: bool = False
    ) -> "ResolvedRules":
        settings = enforced_settings(budgets, is_health_check)
        in_shadow = shadow_settings(budgets, is_health_check)
        shadow = cls(route, budgets, in_shadow) if in_shadow else None
        settings = _NOTHING_ENFORCED if shadow and not is_guarded(settings) else settings
        return cls(route, budgets, settings, shadow, is_health_check)

    def forced_by(self, overrides: Sequence[Override]) -> Override | None:
        """Returns the most specific override that holds this route open or closed.

        A broad override spares health checks, since failing them would get the host restarted.
        """
        by_key = {each.key: each for each in overrides if each.action in ("open", "close")}
        for budget in self.budgets:
            if found := by_key.get(budget.key):
                is_broad = found.pattern is None or found.pattern.is_open_ended
                if not (is_broad and self.is_health_check):
                    return found
        return None

    def with_details(self, **details: Any) -> "ResolvedRules":
        return replace(self, shadow=self.shadow and replace(self.shadow, **details), **details)


class Match(NamedTuple):
    """Everything that decides a request's rules. The configuration bounds the number of these."""

    method: str
    name: str | None  # the name that `route_name` gave, if any
    route: AppRoute | None
    by_path: tuple[MatchState[Pattern], ...]
    by_possible_path: MatchState[Pattern] | None
    has_no_handler: bool = False
    has_failed: bool = False  # the app's router has raised


def parse_rules(settings: Settings) -> dict[str, tuple[Pattern, Rule]]:
    """Returns the parsed rules by pattern key, or raises ConfigError with every problem."""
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


def bind_rules(outermost: Limits, rules: Iterable[tuple[Pattern, Rule]]) -> dict[str, BoundRule]:
    """Returns a `BoundRule`, by key, for the guard, each rule and each named limit."""
    budgets = [
        BoundRule(pattern.name, pattern.key, rule, rule.given().get("mode", outermost.mode))
        for pattern, rule in rules
    ]
    return _with_the_guards(outermost, budgets)


def _with_the_guards(outermost: Limits, budgets: list[BoundRule]) -> dict[str, BoundRule]:
    named = getattr(outermost, "limits", None) or {}
    used = {(name, each.mode) for each in budgets for name in each.limits.limit_names}
    for name, mode in used | {(name, outermost.mode) for name in named}:
        if name in named:  # an override may name one that is not there
            budgets.append(named_rule(name, named[name], outermost.mode, mode))
    budgets.append(BoundRule(WHOLE_APP, WHOLE_APP, outermost, outermost.mode))
    return {each.key: each for each in budgets}


class Rulebook:
    """Gives each request its `ResolvedRules`, from a guard's rules and an app's routes."""

    def __init__(
        self,
        outermost: Limits,
        rules: Iterable[tuple[Pattern, Rule]],
        table: RouteTable | None = None,
        handlers: Sequence[HandlerRule] = (),
    ) -> None:
        self._outermost, self._rules, self._handlers = outermost, list(rules), tuple(handlers)
        self.table = table or RouteTable()
        self._has_routes = bool(self.table.routes)
        self.budgets = bind_rules(outermost, self._rules)
        # Shared, as many routes match the same rules.
        self._policies: dict[tuple[object, ...], ResolvedRules] = {}
        patterns = [pattern for pattern, _ in self._rules]
        self.bindings = Bindings(patterns, self.table)
        self.route_rules = own = RouteRules(self.table.routes, handlers, outermost.mode)
        if isinstance(outermost, Settings) and outermost.default_rule:
            written = parse_rules(outermost)  # an override takes no route's default away
            bindings = Bindings([pattern for pattern, _ in written.values()], self.table)
            own.add_defaults(
                outermost.default_rule, bindings, {k: v[1] for k, v in written.items()}
            )
        own.apply_on_top(self.bindings, self.budgets)
        self.budgets = _with_the_guards(outermost, [*own.budgets.values()]) | self.budgets
        # All that a path is compared with.
        self.patterns = [*patterns, *health_check_paths(self._has_routes)]
        self.matcher = Matcher((each, each) for each in self.patterns)

    def with_rules(
        self,
        outermost: Limits,
        rules: Sequence[tuple[Pattern, Rule]],
        handlers: Sequence[HandlerRule],
    ) -> "Rulebook":
        """Returns a rulebook for the same app and the given rules, or this one if unchanged."""
        is_same = outermost is self._outermost and len(rules) == len(self._rules)
        is_same = is_same and len(handlers) == len(self._handlers)  # they are only ever added
        if is_same and all(
            a is b and r is s for (a, r), (b, s) in zip(rules, self._rules, strict=True)
        ):
            return self
        return Rulebook(outermost, rules, self.table, handlers)

    def policy(
        self, method: str, path: str, name: str | None = None, root: str = "", host: str = ""
    ) -> ResolvedRules:
        resolution = self.table.resolve(method, path, root, host)
        return self.policy_at(self.match(method, name, resolution))

    def match(self, method: str, name: str | None, resolution: Resolution) -> Match:
        route, paths, possible, error, has_no_handler = resolution
        find = self.matcher.find
        by_possible_path = None if possible is None else find(possible)
        by_path = tuple(map(find, paths))
        return Match(method, name, route, by_path, by_possible_path, has_no_handler, bool(error))

    def policy_at(self, match: Match) -> ResolvedRules:
        method, route = match.method, match.route
        by_path = [each for state in match.by_path for each in state.values if each.takes(method)]
        check = next((each for each in by_path if is_health_check_path(each)), None)
        if route and is_health_check_route(route.pattern):
            check = route.pattern
        bound = self.bindings.of_route(route, method) if route else []
        own = _ranked([*bound, *(each for each in by_path if not is_health_check_path(each))])
        # Rules for the possible path, or for the handler's other URLs, apply if they set limits.
        possible = match.by_possible_path.values if match.by_possible_path else []
        possible = [
            each for each in possible if each.takes(method) and not is_health_check_path(each)
        ]
        loose = self.bindings.loosely_of_route(route, method) if route else []
        aliased = self.bindings.of_aliases(route, method) if route and not check else []
        deciding = [each for each in own if self._decides(each)]
        others = [
            *(each for each in loose if not any(d in loose for d in deciding)),
            *(each for each in aliased if all(d.overlaps(each) for d in deciding)),
        ]
        before, after = (self._with_budgets(each, but=own) for each in (possible, others))

        keys = self._keys(match, [*before, *own], after, is_health_check=bool(check))
        if method == WEBSOCKET:
            return self._for_websockets(own or before, keys[:-1])
        if (policy := self._policies.get((bool(check), *keys))) is None:
            budgets = self._with_named([self.budgets[key] for key in keys])
            policy = self._policies[bool(check), *keys] = ResolvedRules.of("", budgets, bool(check))
        pattern = route.as_requested(method) if route else check
        if route and pattern and not pattern.methods:  # a view's method may have its own breaker
            own_rules = (self.budgets[key] for key in self.route_rules.of_method(route, method))
            if not all(
                policy.settings.breaker and is_on_trial(x, self._outermost.mode) for x in own_rules
            ):
                pattern = replace(
                    pattern, methods=frozenset(["GET" if method == "HEAD" else method])
                )
        # A shadow rule must not rename a route with a breaker, as that would split the breaker.
        naming = [e for e in own or before if not (policy.settings.breaker and self._is_shadow(e))]
        name = _route_name(pattern, naming, [*bound, *loose])
        is_one_route = any(each.name == name and not _is_wildcard(each) for each in naming) or (
            not route.hides_routes if route else check is not None
        )
        unknown = self._why_unknown(match)
        return policy.with_details(
            route=match.name or name,
            is_catch_all=not match.name and (pattern is None or pattern.is_open_ended),
            has_handler=route.runs_for(method)
            if route
            else False
            if match.has_no_handler
            else None,
            unknown=unknown,
            is_mixed=not (match.name or is_one_route),
            is_served_otherwise=self.table.is_served_otherwise if unknown == "missed" else None,
            takes_any_method=not (route and route.pattern.methods),
            uses_threads=bool(route and route.uses_threads),
            by_alias=tuple(each.name for each in after if each not in loose),
        )

    def _keys(
        self, match: Match, matching: list[Pattern], last: list[Pattern], is_health_check: bool
    ) -> tuple[str, ...]:
        """Returns the keys of a request's rules. A handler's comes before all broader ones."""
        keys = [each.key for each in (*matching, *last)]
        if route := match.route:
            exact = self.bindings.loosely_of_route(route, match.method)
            on_top = [x.key for x in matching if x in exact or x.shape <= route.pattern.shape]
            if of_handler := self.route_rules.of_handler(route, match.method):
                keys = [*on_top, *of_handler, *keys]
            keys += [] if is_health_check else self.route_rules.default(route, match.method)
        return *dict.fromkeys(keys), WHOLE_APP

    def _why_unknown(self, match: Match) -> Unknown | None:
        if match.has_failed or self.table.has_failed:
            return "failed"
        if match.route or match.has_no_handler:
            return None
        return "missed" if self._has_routes else "unread"

    def _with_named(self, budgets: list[BoundRule]) -> tuple[BoundRule, ...]:
        """Returns the budgets with their named limits added.

        All routes take them in one order, since a request holds a cap while it waits for the next.
        """
        limits, mode = getattr(self._outermost, "limits", None) or {}, self._outermost.mode
        keys = {
            named_rule(name, limits[name], mode, each.mode).key
            for each in budgets
            for name in each.limits.limit_names
            if name in limits
        }
        return *budgets[:-1], *(self.budgets[key] for key in sorted(keys)), budgets[-1]

    def _for_websockets(self, rules: list[Pattern], keys: Sequence[str]) -> ResolvedRules:
        """Returns a WebSocket's rules. Of the guard's own settings, only the mode applies."""
        mode = self._outermost.mode if rules else "off"
        outermost = BoundRule("", "", Rule.model_construct(adaptive=False, mode=mode), mode)
        budgets = self._with_named([*(self.budgets[key] for key in keys), outermost])
        return ResolvedRules.of(
            replace(rules[0], methods=frozenset([WEBSOCKET])).name if rules else "", budgets
        )

    def _decides(self, pattern: Pattern) -> bool:
        """Whether a rule limits or exempts its route, and so overrides rules for its aliases."""
        limits = self.budgets[pattern.key].limits
        return not self._is_shadow(pattern) and (limits.has_budgets() or "exempt" in limits.given())

    def _is_shadow(self, pattern: Pattern) -> bool:
        return is_on_trial(self.budgets[pattern.key], self._outermost.mode)

    def _with_budgets(self, patterns: Sequence[Pattern], but: Sequence[Pattern]) -> list[Pattern]:
        rules = (each for each in _ranked(patterns) if each not in but)
        return [each for each in rules if self.budgets[each.key].limits.has_budgets()]


def _ranked(rules: Iterable[Pattern]) -> list[Pattern]:
    return sorted(set(rules), key=lambda rule: rule.specificity)


def _is_wildcard(rule: Pattern) -> bool:
    return any(each.kind is Kind.WILDCARD for each in rule.segments)


def _route_name(route: Pattern | None, rules: list[Pattern], bound: list[Pattern]) -> str:
    rule = rules[0] if rules else None
    if route is None:
        return rule.name if rule else OTHER_ROUTES
    # A rule for "/users/me" makes a route of its own out of "/users/{id}", or out of a mount.
    is_narrower = rule and rule not in bound and rule.shape < route.shape
    if rule and is_narrower and (route.is_open_ended or not rule.is_open_ended):
        return rule.name
    # Django's routes have no methods, so a rule that has them tells reads from writes.
    methods = next((each.methods for each in (route, *rules) if each.methods), route.methods)
    return replace(route, methods=methods).name
