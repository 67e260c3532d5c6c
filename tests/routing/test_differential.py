"""Whenever a framework runs a handler, the guard has applied that handler's rule and named it."""

import re
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from litestar.exceptions import ImproperlyConfiguredException

from guardrail import Guard, RateLimit, Rule
from guardrail.testing import ManualClock
from tests.routing.frameworks import FRAMEWORKS, Spec

VALUES = {
    ":int": ["1", "01", "+1", "-1", "1.0", " 1", "1_0", "\u0661"],
    ":str": ["x", "a", "b", "7", "x.json", "é", "x y", "v1", "de"],
    ":path": ["x", "x/y", "a/1", "x//y", "", "x/"],
}
RESPELLINGS = [
    *[lambda path: path] * 4,
    lambda path: path.rstrip("/") + "/",
    lambda path: path.rstrip("/"),
    lambda path: "/" + path,
    lambda path: path.replace("/", "//"),
    lambda path: path + "\n",
    lambda path: path.rstrip("/") + ".json",
    lambda path: path.rstrip("/") + ".json/",
    lambda path: "/de" + path,
    lambda path: "/api" + path,
    lambda path: "/x/api" + path,
    lambda path: "http://host" + path,
]
ROOTS = ["", "", "", "/api", "/a", "/a/", "/v1", "/"]

segments = st.tuples(
    st.lists(st.sampled_from(["a", "b", "c", ":str", ":int"]), min_size=1, max_size=3),
    st.sampled_from([[], [], [], [":path"]]),
).map(lambda parts: (*parts[0], *parts[1]))
specs = st.builds(Spec, st.sampled_from(["GET", "POST"]), segments, st.booleans(), st.booleans())


def outline(spec):
    """Routes that differ only in their parameters' types are an error to some frameworks."""
    return spec.is_nested, *(":" if each.startswith(":") else each for each in spec.segments)


def without_parameters(path):
    return re.sub(r"\{[^}]*\}|<[^>]*>", ":", path).rstrip("/")


def a_request_for(spec, dice):
    path = dice.choice(RESPELLINGS)(
        spec.text(lambda kind, _: dice.choice(VALUES[f":{kind}"]), True)
    )
    method = dice.choice([spec.method] * 4 + ["HEAD", "POST", "GET", spec.method.lower()])
    return f"{method} {path or '/'}", dice.choice(ROOTS)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_handler_that_runs_has_met_its_rule_under_its_own_name(framework):
    runs = Counter()

    @settings(max_examples=40)
    @given(st.lists(specs, min_size=1, max_size=5, unique_by=outline), st.integers().map(Random))
    def check(table, dice):
        # One rule at a time, so that no other can stand in for it.
        ruled, ran = dice.choice(table), []
        rule = Rule(rate_limit=RateLimit("1000/hour", per="all"))
        guard = Guard(rules={ruled.rule: rule}, clock=ManualClock(), adaptive=False)
        try:
            with FRAMEWORKS[framework](table, ran.append, guard) as call:
                for _ in range(25):
                    target, root = a_request_for(dice.choice([ruled, *table]), dice)
                    before = served(guard)
                    reply = call(target, root)
                    if ran:
                        verify(ran.pop(), ruled, reply, served(guard) - before, (target, root))
        except ImproperlyConfiguredException:
            runs["a table that Litestar refuses"] += 1

    def verify(spec, ruled, reply, counted, request):
        runs[spec is ruled] += 1
        if spec is ruled:
            assert "x-ratelimit-limit" in reply.headers, request
        [name] = counted
        is_named = without_parameters(name.split()[-1]) == without_parameters(spec.rule.split()[1])
        # A narrower rule makes a route of its own out of a part of another.
        assert is_named or (spec is not ruled and name == ruled.rule), request

    check()
    assert runs[True] > 30 and runs[False] > 10, runs


def served(guard):
    routes = guard.snapshot().routes
    return Counter({name: sum(route.outcomes.values()) for name, route in routes.items()})
