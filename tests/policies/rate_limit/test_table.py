"""The table of buckets has a fixed size, however many clients come."""

import gc
import sys

from guardrail import RateLimit
from tests.support.service import Service


def small_table(rate, **options):
    return Service("wsgi", rate_limit=RateLimit(rate, per="client", **options), rate_table_size=64)


def strangers(count):
    return [f"10.0.{number // 256}.{number % 256}" for number in range(count)]


def test_a_million_clients_neither_grow_memory_nor_wipe_out_one_that_is_over_its_limit():
    service = Service("wsgi", rate_limit=RateLimit("2/hour", per="client"))
    assert [service.call().status for _ in range(3)] == [200, 200, 429]
    # Past the adapter, which would take four times as long.
    rates = service.app._guarded.router.find("GET", "/").rate_limiter
    gc.collect()
    blocks = sys.getallocatedblocks()
    admitted = 0
    for number in range(10**6):
        stranger = _Stranger(number)
        admitted += rates.check_for(stranger).spend(0.0, bool).allowed
    assert admitted == 10**6
    assert sys.getallocatedblocks() - blocks < 10_000
    assert service.call().status == 429


class _Stranger:
    def __init__(self, number):
        self.address = f"10.{number >> 16}.{number >> 8 & 255}.{number & 255}"

    def peer(self):
        return self.address

    def header(self, name):
        return None


def test_those_who_have_spent_least_give_way_first():
    service = small_table("3/hour")
    assert [service.call().status for _ in range(2)] == [200, 200]
    for client in strangers(1000):
        service.call(client=client)
    assert [service.call().status for _ in range(2)] == [200, 429]


def test_a_table_full_of_refused_clients_still_admits_and_counts_newcomers():
    service = small_table("1/hour")
    for client in ["192.0.2.1", *strangers(500)]:
        assert [service.call(client=client).status for _ in range(2)] == [200, 429]
    assert service.call(client="192.0.2.1").status == 429


def test_a_place_is_handed_on_without_its_count():
    service = small_table("2/hour", burst=2)
    answers = [service.call(client=client) for client in strangers(500)]
    assert {each.headers["x-ratelimit-remaining"] for each in answers} == {"1"}


def test_a_refused_newcomer_takes_nobodys_place():
    limits = [RateLimit("1/hour", per="client"), RateLimit("1/minute", per="all")]
    service = Service("wsgi", rate_limit=limits, rate_table_size=64)
    assert service.call().status == 200
    assert {service.call(client=client).status for client in strangers(500)} == {429}
    service.clock.advance(60)
    assert service.call().status == 429


def test_a_client_whose_entry_was_given_away_does_not_spend_its_successors_budget(guarded):
    service = guarded(rate_limit=RateLimit("2/minute", per="client"), rate_table_size=64)
    assert service.call().status == 200
    service.clock.advance(60)
    for client in strangers(200):  # they take every entry
        assert service.call(client=client).status == 200
    assert [service.call().status for _ in range(3)] == [200, 200, 429]


def test_changing_the_number_keeps_what_clients_have_spent(guarded):
    service = guarded(rate_limit=RateLimit("5/minute", per="client"))
    assert [service.call().status for _ in range(3)] == [200] * 3
    service.guard.set("*", rate_limit={"rate": "4/minute", "per": "client"})
    assert [service.call().status for _ in range(2)] == [200, 429]
