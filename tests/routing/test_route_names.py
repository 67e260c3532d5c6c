"""`Guard(route_name=)`."""

import pytest

from guardrail import Breaker, ConfigError, Guard, Rule


def first_segment(request):
    return (request.get("path") or request["PATH_INFO"]).split("/")[1] or None


def test_each_name_has_its_own_counts_and_breaker(guarded):
    service = guarded(route_name=first_segment, breaker=Breaker(error_count=1))
    service.call("/tables/1", answer=500)
    assert service.call("/tables/2").reason == "circuit_open"
    assert [service.call(path).status for path in ("/about", "/")] == [200, 200]
    assert set(service.guard.snapshot().routes) == {"tables", "about", "(other)"}


def test_rules_and_overrides_still_go_by_the_path(guarded):
    service = guarded(route_name=first_segment, rules={"/tables/big": Rule(max_concurrency=1)})
    service.start("/tables/big")
    assert service.call("/tables/big").reason == "concurrency"
    assert service.call("/tables/small").status == 200
    service.guard.open("/tables/*")
    assert service.call("/tables/small").reason == "circuit_open"


def test_names_are_bounded(guarded, own_log):
    service = guarded(route_name=first_segment)
    assert {service.call(f"/{number}").status for number in [*range(510), 0]} == {200}
    routes = service.guard.snapshot().routes
    assert len(routes) == 501
    assert [routes[name].outcomes["success"] for name in ("(other)", "0")] == [10, 2]
    assert ["has given 500 names" in record.message for record in own_log.records] == [True]


@pytest.mark.parametrize(
    "name", [1, b"a", [], "", "a" * 201, "a\nb", "\ud800", "*", "dependency:db", KeyError()]
)
def test_an_unusable_name_is_logged_once_and_lifts_no_limit(guarded, own_log, name):
    def route_name(request):
        if isinstance(name, Exception):
            raise name
        return name

    service = guarded(route_name=route_name, max_concurrency=1)
    service.start()
    assert service.call().reason == "concurrency"
    assert list(service.guard.snapshot().routes) == ["(other)"]
    assert ["route_name" in record.message for record in own_log.records] == [True]


def test_the_longest_names_stay_apart(guarded):
    service = guarded(route_name=lambda request: "\U0001f6a7" * 199 + first_segment(request))
    service.call("/a"), service.call("/b")
    assert [name[-1] for name in sorted(service.guard.snapshot().routes)] == ["a", "b"]


def test_an_async_function_is_refused():
    async def route_name(scope): ...

    with pytest.raises(ConfigError, match=r"route_name.*is async"):
        Guard(route_name=route_name)
