"""A worker keeps recent clients' accounts at hand, which must never change who is counted."""

import pytest

from guardrail import RateLimit
from guardrail._admission import clients

CLIENT, PROXY = "192.0.2.1", "10.0.0.5"


@pytest.fixture(autouse=True)
def past_the_first_requests(monkeypatch):
    """Nobody is remembered while the guard still watches for an untrusted proxy."""
    monkeypatch.setattr(clients, "_WATCH_FOR", 0)


def remembered(service, path="/"):
    return service.app._door.router.find("GET", path).rates.bills_by_peer


def test_a_client_whose_place_was_given_away_does_not_spend_its_successors_budget(guarded):
    service = guarded(rate_limit=RateLimit("2/minute", per="client"), rate_table_size=64)
    assert service.call().status == 200
    service.clock.advance(60)
    for number in range(200):  # they take every place
        assert service.call(client=f"10.0.0.{number}").status == 200
    assert CLIENT in remembered(service)
    assert [service.call().status for _ in range(3)] == [200, 200, 429]


def test_clients_behind_a_trusted_proxy_are_not_taken_for_one(guarded):
    service = guarded(rate_limit=RateLimit("1/minute", per="client"), trusted_proxies=PROXY)
    assert service.call(client=PROXY).status == 200  # its own health check, say
    headers = [{"X-Forwarded-For": f"198.51.100.{number}"} for number in (1, 2, 1)]
    assert [service.call(client=PROXY, headers=each).status for each in headers] == [200, 200, 429]


@pytest.mark.parametrize("per", ["header:X-Key", lambda request: request["test.request"].path])
def test_names_from_one_address_are_not_taken_for_one(guarded, per):
    service = guarded(rate_limit=[RateLimit("9/minute", per="client"), RateLimit("1/m", per=per)])
    statuses = [service.call(f"/{key}", headers={"X-Key": key}).status for key in "aba"]
    assert statuses == [200, 200, 429]


def test_a_changed_limit_applies_to_a_client_that_is_remembered(guarded):
    service = guarded(rate_limit=RateLimit("5/minute", per="client"))
    assert service.call().status == 200 and CLIENT in remembered(service)
    service.guard.set("*", rate_limit={"rate": "2/minute", "per": "client"})
    assert [service.call().status for _ in range(2)] == [200, 429]


def test_only_so_many_are_remembered_over_all_routes_and_none_loses_its_count(guarded, monkeypatch):
    monkeypatch.setattr(clients, "_MOST_REMEMBERED", 10)
    rule = {"rate_limit": RateLimit("1/minute", per="client")}
    service = guarded(rules={"/a": rule, "/b": rule})
    visits = [(path, f"10.0.0.{number}") for number in range(20) for path in ("/a", "/b")]
    for status in 200, 429:
        for path, client in visits:
            assert service.call(path, client=client).status == status
            assert len(remembered(service, "/a")) + len(remembered(service, "/b")) <= 10


def test_a_long_name_in_place_of_an_address_takes_no_memory(guarded):
    service = guarded(rate_limit=RateLimit("1/minute", per="client"))
    assert [service.call(client="x" * 5000).status for _ in range(2)] == [200, 429]
    assert not remembered(service)
