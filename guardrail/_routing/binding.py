"""Binds rules to the app's handlers, so that every URL of a handler meets its rule.

Two routes to one view count as different views if they have different names or, in Django,
different arguments.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from guardrail._routing.pattern import WEBSOCKET, Kind, Pattern
from guardrail._routing.tables import AppRoute, RouteTable

_Skeleton = tuple[str | None, ...]  # a pattern's segments, with None for each parameter


class Bindings:
    """Finds the rules that name each of the app's routes.

    A rule names a route if it has the same words, and a parameter wherever the route has one. If
    their converters differ, it names the route loosely, and only if no other route is as close.
    """

    def __init__(self, rules: Sequence[Pattern], table: RouteTable) -> None:
        self._rules, self._table = rules, table
        self._by_skeleton = _grouped(rules)
        self._known_aliases: dict[AppRoute, list[Pattern]] = {}
        self._by_path: dict[str, list[Pattern]] = {}
        for rule in rules:
            self._by_path.setdefault(rule.path, []).append(rule)

    def of_route(self, route: AppRoute, method: str) -> list[Pattern]:
        """Returns the rules that name a route exactly."""
        by_name = self._by_path.get(route.pattern.path + route.suffix, ())
        exact = (
            r for r in self._naming(route.pattern, method) if r.segments == route.pattern.segments
        )
        return [*exact, *(r for r in by_name if r.takes(method))]

    def loosely_of_route(self, route: AppRoute, method: str) -> list[Pattern]:
        """Returns the rules that name a route exactly or loosely, as "/{id:int}" does "/{id}"."""
        return list(self._naming(route.pattern, method))

    def of_aliases(self, route: AppRoute, method: str) -> list[Pattern]:
        """Returns the rules that name another URL of a route's handler."""
        aliases = self._aliases(route) if self._rules else ()
        return [rule for alias in aliases for rule in self._naming(alias, method)]

    def naming(self, route: AppRoute, method: str) -> list[Pattern]:
        """Returns the rules that name a route in any of those ways."""
        ways = self.of_route, self.loosely_of_route, self.of_aliases
        return [rule for way in ways for rule in way(route, method)] if self._rules else []

    def likely_typos(self) -> list[Pattern]:
        """Returns the rules that match nothing that the app serves."""
        table = self._table
        if not (table.routes and self._rules):
            return []
        served = [p for route in table.routes for p in (route.pattern, *route.aliases)]
        by_start: dict[str, list[Pattern]] = {}
        for pattern in (served := served + table.other_patterns):
            by_start.setdefault(_literal_start(pattern), []).append(pattern)

        def is_typo(rule: Pattern) -> bool:
            start = _literal_start(rule)
            rule = replace(rule, methods=frozenset()) if WEBSOCKET in rule.methods else rule
            near = by_start.get(start, []) + by_start.get("", []) if start else served
            return not any(_may_serve(each, rule) for each in near)

        if not (suspects := list(filter(is_typo, self._rules))):
            return []
        names = {route.pattern.path + route.suffix for route in table.routes if route.suffix}
        translated = [alias for route in table.routes for alias in self._aliases(route)]
        return [
            rule
            for rule in suspects
            if rule.path not in names and not any(_may_serve(each, rule) for each in translated)
        ]

    def _aliases(self, route: AppRoute) -> list[Pattern]:
        if route not in self._known_aliases:
            try:
                self._known_aliases[route] = list(self._table.aliases(route))
            except Exception:  # translating a URL runs the app's code, which must lift no limit
                return route.aliases
        return self._known_aliases[route]

    def _naming(self, route: Pattern, method: str) -> Iterator[Pattern]:
        skeleton = _skeleton(route)
        for rule in self._by_skeleton.get(skeleton, ()):
            if rule.segments == route.segments:
                fits = True
            else:  # "/{page}" does not name a catch-all
                alike = sum(each.takes(method) for each in self._routes.get(skeleton, ()))
                is_catch_all = route.is_open_ended and not (rule.is_open_ended or any(skeleton))
                fits = not is_catch_all and alike <= 1
            if fits and rule.takes(method):
                yield rule

    @cached_property
    def _routes(self) -> dict[_Skeleton, list[Pattern]]:
        return _grouped(route.pattern for route in self._table.routes)


def _may_serve(route: Pattern, rule: Pattern) -> bool:
    """Returns whether they overlap, and the rule's words fit the route's converters."""
    if not rule.overlaps(route):
        return False
    for own, wanted in zip(route.segments, rule.segments, strict=False):
        if max(own.kind, wanted.kind) >= Kind.PATH:
            break
        if wanted.kind is Kind.LITERAL and not own.includes(wanted):
            return False
    return True


def _grouped(patterns: Iterable[Pattern]) -> dict[_Skeleton, list[Pattern]]:
    groups: dict[_Skeleton, list[Pattern]] = {}
    for pattern in patterns:
        groups.setdefault(_skeleton(pattern), []).append(pattern)
    return groups


def _skeleton(pattern: Pattern) -> _Skeleton:
    return tuple(
        None if segment.takes_any_value else f"{segment.kind}{segment.text}"
        for segment in pattern.segments
    )


def _literal_start(pattern: Pattern) -> str:
    first = pattern.segments[:1]
    return first[0].text if first and first[0].kind is Kind.LITERAL else ""
