"""Checks the names by which settings refer to named limits, functions and Redis."""

from collections.abc import Iterator, Mapping

from guardrail._cap.settings import Cap
from guardrail._config.counted import FUNCTION, PER
from guardrail._config.errors import Problem, shown, suggestion
from guardrail._config.owner import HANDLER
from guardrail._rate_limit.settings import RateLimit
from guardrail._rules.rule import Limits, Rule

Named = Mapping[str, RateLimit | Cap]
DEFAULT_RULE = "default_rule"


def without_rules_prefix(problem: Problem) -> Problem:
    """Corrects the path of a rule that was checked among `rules`, but is written elsewhere."""
    name = str(problem.path[1]) if problem.path[:1] == ("rules",) and problem.path[1:] else ""
    is_elsewhere = name == DEFAULT_RULE or name.startswith(HANDLER)
    return problem._replace(path=problem.path[1:]) if is_elsewhere else problem


def unknown_limit(name: object, limits: Named) -> str:
    hint = suggestion(str(name), limits) if limits else "add it to the guard's limits"
    return f"there is no limit named {shown(name)}; {hint}"


def unknown_limits(rules: Mapping[str, Rule], limits: Named) -> Iterator[Problem]:
    for pattern, rule in rules.items():
        for name in rule.limits:
            if name not in limits:
                yield Problem(("rules", pattern, "limits"), unknown_limit(name, limits))
            elif limits[name].per is None:
                remedy = f"the rule {pattern!r} uses it, so say who is counted; write {PER}"
                yield Problem(("limits", name, "per"), remedy)


def unknown_functions(
    outermost: Limits, rules: Mapping[str, Rule], limits: Named, functions: Mapping[str, object]
) -> Iterator[Problem]:
    caches = [(("rules", text, "cache"), rule.cache) for text, rule in rules.items() if rule.cache]
    for path, owner in *_owners(outermost, rules), *_every_limit(outermost, rules, limits), *caches:
        for setting, value in owner.given().items():
            is_named = isinstance(value, str) and value.startswith(FUNCTION)
            if is_named and (name := value.removeprefix(FUNCTION)) not in functions:
                hint = suggestion(name, functions) if functions else "pass it in functions={...}"
                yield Problem((*path, setting), f"there is no function named {shown(name)}; {hint}")


def caps_that_need_redis(
    outermost: Limits, rules: Mapping[str, Rule], limits: Named
) -> Iterator[Problem]:
    for path, limit in _every_limit(outermost, rules, limits):
        if isinstance(limit, Cap) and limit.scope == "cluster":
            remedy = '"cluster" is counted in Redis; give the guard redis= and name='
            yield Problem((*path, "scope"), remedy)
    for path, owner in _owners(outermost, rules):
        if owner.breaker and owner.breaker.scope == "cluster":
            remedy = '"cluster" is shared through Redis; give the guard redis= and name='
            yield Problem((*path, "breaker", "scope"), remedy)


def _owners(outermost: Limits, rules: Mapping[str, Rule]) -> list[tuple[tuple[str, ...], Limits]]:
    return [((), outermost), *((("rules", pattern), rule) for pattern, rule in rules.items())]


def _every_limit(
    outermost: Limits, rules: Mapping[str, Rule], limits: Named
) -> Iterator[tuple[tuple[str, ...], RateLimit | Cap]]:
    for path, owner in _owners(outermost, rules):
        yield from ((path, each) for each in owner.rate_limit)
        yield from ((path, each) for each in owner.caps)
    yield from ((("limits", name), each) for name, each in limits.items())
