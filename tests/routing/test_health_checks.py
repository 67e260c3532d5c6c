import pytest

from guardrail import Rule
from guardrail._routing.rulebook import Rulebook
from tests.support.tables import PatternTable

ROUTES = [
    "/v2/healthz",
    "/api/health",
    "/_health",
    "/a/b/c/d/livez",
    "/{tenant}/readyz",
    "/health-check",
]


def is_health_check(path, routes):
    return Rulebook(Rule(), [], PatternTable(routes)).policy("GET", path).is_health_check


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_that_ends_in_a_usual_name_is_one(route):
    assert is_health_check(route.replace("{tenant}", "acme"), ROUTES)


@pytest.mark.parametrize("path", ["/users/health", "/patients/7/health", "/healthy-recipes"])
def test_a_route_that_only_looks_like_one_is_not(path):
    assert not is_health_check(path, ["/users/{name}", "/patients/{id}/health", "/healthy-recipes"])


@pytest.mark.parametrize("path", ["/healthz", "/api/health", "/a/b/c/readyz"])
def test_with_no_routes_to_read_the_path_decides(path):
    assert is_health_check(path, [])
    assert not is_health_check(f"{path}/more", [])
