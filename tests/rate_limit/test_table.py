"""A limit's table grows with its clients, up to a bound."""

import gc
import sys

from guardrail import RateLimit, Rule
from guardrail._core.permit import Permit
from guardrail._shared.parts import Parts
from guardrail.events import CountsDropped, RequestRefused
from guardrail.metrics import exposition
from tests.support.permits import From, admit, permit_for
from tests.support.service import Service


def small_table(rate, **options):
    return Service("wsgi", rate_limit=RateLimit(rate, per="client", **options), rate_table_size=64)


def strangers(count):
    return [f"10.0.{number // 256}.{number % 256}" for number in range(count)]


def admitted(service, clients, path="/"):
    """Past the adapter, which would take four times as long."""
    route, count = permit_for(service.guard, path).route, 0
    for number in clients:
        permit = Permit(route, From(f"10.{number >> 16}.{number >> 8 & 255}.{number & 255}"))
        count += admit(permit) is None
        permit.release()
    return count


def test_by_default_200_000_clients_get_exactly_two_each_within_64_mb(join, root):
    service = Service("wsgi", rate_limit=RateLimit("2/day", per="client"), adaptive=False)
    service.guard._runtime.use(join(), None)
    gc.collect()
    blocks = sys.getallocatedblocks()
    for expected in (200_000, 200_000, 0):
        assert admitted(service, range(200_000)) == expected
        service.clock.advance(7200)  # into another slice
    assert sys.getallocatedblocks() - blocks < 10_000
    assert sum(each.stat().st_size for each in root.rglob("*")) < 64e6
    assert service.guard.snapshot().dropped_counts == {"*": 0}


def test_clients_that_come_all_the_time_are_counted_exactly_as_the_table_grows():
    service = Service("wsgi", rate_limit=RateLimit("5/minute", per="client"))
    for expected in [2000] * 5 + [0] * 5 + [2000] * 5:
        assert admitted(service, range(2000)) == expected
        service.clock.advance(6)


def test_with_no_room_for_their_slices_clients_are_remembered_too_long_and_never_too_briefly():
    service, served = small_table("6/minute"), []
    for _ in range(60):
        served.append(admitted(service, range(24)))
        service.clock.advance(5)
    assert all(sum(served[start : start + 12]) <= 6 * 24 for start in range(60))
    assert sum(served) >= 3 * 24 * 5


def test_a_flood_on_one_limit_drops_nothing_of_anothers_and_is_reported(caplog):
    events, once = [], RateLimit("1/hour", per="client")
    rules = {"/login": Rule(rate_limit=once), "/search": Rule(rate_limit=once)}
    service = Service("wsgi", rules=rules, rate_table_size=64, on_event=events.append)
    assert admitted(service, range(20), "/login") == 20
    for client in strangers(300):
        service.call("/search", client=client)
    assert admitted(service, range(20), "/login") == 0
    assert service.guard.snapshot().dropped_counts == {"/login": 0, "/search": 300 - 64}
    assert [e for e in events if not isinstance(e, RequestRefused)] == [CountsDropped("/search", 1)]
    assert caplog.text.count("raise rate_table_size") == 1
    assert b'guardrail_dropped_counts_total{rule="/search"} 236' in exposition(service.guard)


def test_a_table_that_finds_no_memory_to_grow_goes_on_counting(monkeypatch):
    def no_space(*arguments):
        raise OSError("No space left on device")

    service = Service("wsgi", rate_limit=RateLimit("1/hour", per="client"))
    assert service.call().status == 200
    monkeypatch.setattr(Parts, "add", no_space)
    for client in strangers(200):
        assert [service.call(client=client).status for _ in range(2)] == [200, 429]
    assert service.call().status == 429
    assert service.guard.snapshot().dropped_counts["*"] > 0


def test_a_worker_sees_the_levels_that_another_has_added(fleet):
    app = fleet(rate_limit=RateLimit("1/minute", per="client"))
    for client in strangers(150):
        assert app.statuses(2, client=client) == [200, 429]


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
