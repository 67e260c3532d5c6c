"""One client's failures close a route for that client only."""

import pytest

from guardrail import Breaker
from tests.support.fleet import Fleet

CULPRIT, OTHER, THIRD = ({"client": f"192.0.2.{n}"} for n in (1, 2, 3))


@pytest.fixture
def tripped(guarded):
    service = guarded(breaker=Breaker(slow_call_duration=1))
    assert [service.call(answer=500, **CULPRIT).status for _ in range(21)] == [500] * 20 + [503]
    return service


def breaker(service):
    return service.guard.snapshot().routes["(other)"].breaker


def test_others_are_served_however_many_run_at_once(tripped):
    running = [tripped.start(**OTHER) for _ in range(5)]
    assert [each.finish().status for each in running] == [200] * 5
    assert (tripped.call(**CULPRIT).status, breaker(tripped).one_client) == (503, True)


BAD_CALLS = [{"answer": 500}, {"takes": 1.01}]


@pytest.mark.parametrize("bad_call", BAD_CALLS)
@pytest.mark.parametrize("after", [0, 10], ids=["open", "half-open"])
def test_one_bad_call_among_them_shuts_nobody_out(tripped, bad_call, after):
    assert {tripped.call(**OTHER).status for _ in range(25)} == {200}
    tripped.clock.advance(after)
    assert tripped.call(**bad_call, **OTHER).entered
    assert [tripped.call(**each).status for each in (OTHER, THIRD)] == [200, 200]
    assert breaker(tripped).one_client


@pytest.mark.parametrize("bad_call", BAD_CALLS)
def test_their_calls_are_judged_by_the_thresholds(tripped, bad_call):
    assert all(tripped.call(**bad_call, **(OTHER, THIRD)[n % 2]).entered for n in range(20))
    assert [tripped.call(**each).status for each in (OTHER, THIRD, CULPRIT)] == [503] * 3
    assert not tripped.guard.snapshot().transitions[-1].one_client


@pytest.mark.parametrize(("hung", "others_get"), [(1, 200), (20, 503)])
def test_so_are_those_that_hang(tripped, hung, others_get):
    for _ in range(hung):
        tripped.start(**OTHER)
    tripped.clock.advance(2)
    assert tripped.call(**THIRD).status == others_get


def test_their_calls_count_though_the_culprit_has_probed_meanwhile(guarded):
    service = guarded(breaker=Breaker(min_calls=2))
    service.call(answer=500, **CULPRIT), service.call(answer=500, **CULPRIT)
    running = [service.start(**OTHER), service.start(**THIRD)]
    service.clock.advance(10)
    assert service.call(answer=500, **CULPRIT).entered
    assert [each.finish(500).status for each in running] == [500, 500]
    assert service.call(**OTHER).status == 503


@pytest.mark.parametrize("position", [0, 5, 9])
def test_a_stray_failure_of_healthy_others_does_not_hide_the_culprit(guarded, position):
    service = guarded(breaker=Breaker())
    for number in range(10):
        service.call(**THIRD)
        service.call(answer=500, **(OTHER if number == position else CULPRIT))
    assert [service.call(**each).status for each in (CULPRIT, OTHER, THIRD)] == [503, 200, 200]


def test_a_clients_earlier_failures_do_not_make_it_the_culprit_of_an_outage(guarded):
    service = guarded(breaker=Breaker())
    for _ in range(40):
        service.call(answer=500, **CULPRIT), service.call(**OTHER), service.call(**OTHER)
    service.clock.advance("1h")
    for number in range(20):
        service.call(answer=500 if number > 9 else 200, client=f"192.0.2.{10 + number}")
    assert service.call(**THIRD).status == 503


def test_the_culprits_failed_probe_shuts_nobody_else_out(tripped):
    tripped.clock.advance(10)
    probes = [tripped.start(**CULPRIT) for _ in range(3)]
    assert tripped.call(**OTHER).status == 200
    probes[0].finish(500)
    assert [tripped.call(**each).status for each in (CULPRIT, OTHER)] == [503, 200]


def test_others_close_it_once_the_culprit_has_gone(tripped):
    tripped.clock.advance(10)
    assert [tripped.call(**OTHER).status for _ in range(3)] == [200] * 3
    assert breaker(tripped).state == "closed"


@pytest.mark.parametrize("position", [0, 10, 19])
def test_failures_of_two_clients_open_it_for_all(guarded, position):
    service = guarded(breaker=Breaker())
    for number in range(20):
        service.call(answer=500, **(OTHER if number == position else CULPRIT))
    assert service.call(**THIRD).status == 503


@pytest.mark.parametrize(("second", "others_get"), [(CULPRIT, 200), (OTHER, 503)])
def test_calls_that_hang_have_clients_too(guarded, second, others_get):
    service = guarded(breaker=Breaker(slow_call_duration=1, min_calls=2))
    service.start(**CULPRIT), service.start(**second)
    service.clock.advance(2)
    assert [service.call(**each).status for each in (CULPRIT, THIRD)] == [503, others_get]


def test_workers_agree_on_who_the_culprit_is():
    with Fleet("workers", None, {"breaker": Breaker(error_count=4)}) as app:
        app.statuses(4, answer=500, **CULPRIT)
        assert (app.statuses(2, **CULPRIT), app.statuses(2, **OTHER)) == ([503, 503], [200, 200])


def test_one_client_cannot_keep_it_open_for_all_by_failing_every_probe(guarded):
    service = guarded(breaker=Breaker(error_count=2))
    service.call(answer=500, **OTHER), service.call(answer=500, **THIRD)
    for others_get in 503, 200:
        service.clock.advance(10)
        assert service.call(answer=500, **CULPRIT).status == 500
        assert service.call(**OTHER).status == others_get
