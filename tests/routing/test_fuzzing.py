"""The parser and the matcher against generated input, and against simpler ways to match."""

import re
from contextlib import suppress

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from starlette.routing import compile_path

from guardrail import ConfigError, Guard, Rule
from guardrail._routing.matcher import Matcher
from guardrail._routing.pattern import parse_pattern

MEANINGS = {
    "a": "/a",
    "b": "/b",
    "1": "/1",
    "{p}": "/[^/]+",
    "<int:p>": r"/\d+",
    "{p}.b": r"/[^/]+\.b",
    "{p}-{q:int}-{r}": r"/[^/]+-\d+-[^/]+",
    "{p:path}": "/.+",
    "*": "(/.*)?",
}
patterns = st.lists(st.sampled_from(list(MEANINGS)), max_size=3).filter(lambda p: "*" not in p[:-1])
segments = st.sampled_from(["a", "b", "1", "12", "a.b", ".b", "a.b.b", "a-1-b", "a-b-1-1", "a--b"])
PIECES = [*"/{}<>():*,.-= \n?%é\\", "a", "1", "int", "path", "any", "string", "length", "GET "]
near_patterns = st.lists(st.sampled_from([*PIECES, "{a}", "<int:b>"])).map("".join)


def matches(pattern, path):
    return bool(Matcher([(parse_pattern(pattern), True)]).find(path).values)


@settings(max_examples=200)
@given(st.lists(patterns, max_size=8), st.lists(st.lists(segments, max_size=4), max_size=12))
def test_it_agrees_with_one_regular_expression_for_each_pattern(rules, paths):
    matcher = Matcher((parse_pattern("/" + "/".join(rule)), n) for n, rule in enumerate(rules))
    for parts in paths:
        path = "".join(f"/{part}" for part in parts)
        expected = {
            n
            for n, rule in enumerate(rules)
            if re.fullmatch("".join(map(MEANINGS.get, rule)), path)
            or (not parts and rule in (["{p:path}"], ["{p:path}", "*"]))  # "/" is an empty path
        }
        assert set(matcher.find(path or "/").values) == expected


@settings(max_examples=300)
@given(st.data())
def test_nothing_that_starlette_serves_slips_past_the_same_pattern(data):
    pieces = ["/", "/", ".", "-", "1", "a", "{}", "{:int}", "{:float}", "{:path}"]
    drawn = data.draw(st.lists(st.sampled_from(pieces), max_size=6))
    pattern = "/" + "".join(each.replace("{", f"{{p{n}") for n, each in enumerate(drawn))
    try:
        parse_pattern(pattern)
    except ValueError:
        assume(False)
    values = {
        "{}": st.text("a1.-\n", min_size=1, max_size=4),
        "{:int}": st.sampled_from(["1", "11"]),
        "{:float}": st.sampled_from(["1", "1.1"]),
        "{:path}": st.text("a1/", max_size=4),
    }
    path = "/" + "".join(data.draw(values[each]) if each in values else each for each in drawn)
    assume(compile_path(pattern)[0].match(path))
    assert matches(pattern, path)


@settings(max_examples=300)
@given(st.one_of(st.text(), near_patterns, near_patterns.map("/".__add__)), st.text())
def test_any_pattern_works_or_gets_a_clear_error(text, path):
    try:
        Guard(rules={text: Rule()})
    except ConfigError as error:
        assert str(error).startswith("rules") and ";" in str(error)
    else:
        pattern = parse_pattern(text)
        assert parse_pattern(pattern.name).key == pattern.key
        matches(text, path)
    with suppress(ValueError):
        Matcher([(parse_pattern(text, from_framework=True), None)]).find(path)


def test_no_path_or_method_gets_past_a_full_cap_or_raises(guarded):
    service = guarded(max_concurrency=1, rules={"/{a}-{b:int}/{c:path}": Rule(), "/*": Rule()})
    service.start()

    @settings(max_examples=60)
    @given(st.text("GETget-", min_size=1), st.one_of(st.text(), near_patterns, st.just("//[x\n")))
    def check(method, path):
        assert service.call(f"{method} {path}").status == 503

    check()


@pytest.mark.parametrize("unit", ["1", "-", "1-", "1.", "a/", "/"])
def test_a_huge_path_does_not_backtrack(unit):
    """Quadratic work on a million characters would run into the suite's time-out."""
    for pattern in (
        "/{a}-{b}-{c}.json",
        "/{a}1{b:int}x",
        "/{a}-{b:slug}x",
        "/{a}.{b:float}x",
        "/{a:path}/a/{b:path}/x",
    ):
        assert not matches(pattern, "/" + unit * (1_000_000 // len(unit)) + "!")
