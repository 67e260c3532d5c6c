"""Which routes are health checks. Refusing one would get a busy host restarted."""

from guardrail._routing.pattern import Kind, Pattern, parse_pattern

_NAMES = ("health", "healthz", "healthcheck", "livez", "readyz")
_PARENTS = ("", "/{a}", "/{a}/{b}", "/{a}/{b}/{c}")
_PATHS = [parse_pattern(f"{parent}/{name}") for parent in _PARENTS for name in _NAMES]


def health_check_paths(has_routes: bool) -> list[Pattern]:
    """Returns the paths that are health checks whichever route they reach.

    An app's routes show the deeper ones, and tell "/api/health" from "/users/{name}".
    """
    return _PATHS[: len(_NAMES)] if has_routes else _PATHS


def is_health_check_path(pattern: Pattern) -> bool:
    """Returns whether it is one of `health_check_paths`, and not a rule with the same text."""
    return any(pattern is each for each in _PATHS)


def is_health_check_route(route: Pattern) -> bool:
    """Returns whether a route ends in a usual name. "/patients/{id}/health" is an ordinary one."""
    if not route.segments or route.segments[-1].kind is not Kind.LITERAL:
        return False
    name = route.segments[-1].text.replace("_", "").replace("-", "")
    is_fixed = all(each.kind is Kind.LITERAL for each in route.segments)
    return name in _NAMES and (is_fixed or name != "health")
