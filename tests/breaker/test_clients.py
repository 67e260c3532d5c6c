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


@pytest.mark.parametrize("bad_call", [{"answer": 500}, {"takes": 2}])
def test_one_bad_call_among_them_opens_it_for_all(tripped, bad_call):
    assert tripped.call(**bad_call, **OTHER).entered
    assert [tripped.call(**each).status for each in (OTHER, THIRD, CULPRIT)] == [503] * 3
    assert not tripped.guard.snapshot().transitions[-1].one_client


def test_so_does_one_that_hangs(tripped):
    tripped.start(**OTHER)
    tripped.clock.advance(2)
    assert tripped.call(**THIRD).status == 503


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
