"""A route table that is given as patterns, for tests that need no framework."""

from guardrail._routing.matcher import Matcher
from guardrail._routing.outlines import outline_of_rule
from guardrail._routing.pattern import parse_pattern
from guardrail._routing.tables import AppRoute, RouteTable


class PatternTable(RouteTable):
    def __init__(self, patterns):
        super().__init__(app=list(patterns))

    def read(self):
        routes = [AppRoute(parse_pattern(each), object()) for each in self.app]
        self._matcher = Matcher((route.pattern, (n, route)) for n, route in enumerate(routes))
        return routes

    @property
    def outlines(self):
        return [outline_of_rule(route.pattern) for route in self.routes]

    def find(self, method, path, host):
        found = [each for each in self._matcher.find(path).values if each[1].pattern.takes(method)]
        return (min(found)[1], {}) if found else None
