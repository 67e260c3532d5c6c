"""A quick, idle route skips overload control between samples, and skips nothing else."""

import time

import pytest

from guardrail import Breaker, RateLimit
from guardrail._core.pools import ServerPool
from guardrail._overload.feature import OverloadControl
from guardrail._overload.gate import ShedGate

KNOWN_AFTER = 8  # responses


@pytest.fixture
def checked(monkeypatch):
    """The paths of the requests that overload control has met."""

    def prepare(self, permit, now):
        paths.append(permit.request.path)
        return real_prepare(self, permit, now)

    paths, real_prepare = [], ShedGate.prepare
    monkeypatch.setattr(ShedGate, "prepare", prepare)
    # The upkeep runs on the real clock, and closes every shortcut.
    monkeypatch.setattr(OverloadControl, "update", lambda self: None)
    return paths


@pytest.fixture
def known(guarded, checked):
    """Builds a service whose route has a baseline, with a sample due."""

    def build(**options):
        service = guarded(**options)
        for number in range(KNOWN_AFTER):
            service.call(client=f"198.51.100.{number}")
        service.clock.advance(1)
        checked.clear()
        return service

    return build


def waited(seconds):
    return {"headers": {"X-Request-Start": f"t={time.time() - seconds:.3f}"}}


def test_it_lasts_until_the_next_sample_and_its_requests_are_counted(known, checked):
    service = known()
    for _ in range(2):
        assert [service.call().status for _ in range(3)] == [200] * 3
        service.clock.advance(1)
    assert len(checked) == 2
    snapshot = service.guard.snapshot()
    assert (snapshot.routes["(other)"].outcomes["success"], snapshot.in_flight) == (14, 0)


def test_a_route_that_takes_time_has_none(known, checked):
    service = known()
    for _ in range(3):
        service.call(takes=0.002)
    assert len(checked) == 3


def test_nor_has_one_with_another_request_in_flight(known, checked):
    service = known()
    service.start(), service.call(), service.call()
    assert len(checked) == 3


def test_the_cap_holds(known, checked):
    service = known(max_concurrency=1)
    service.call()
    holder = service.start()
    assert (service.call().reason, len(checked)) == ("concurrency", 1)
    service.clock.advance(1)  # the slot is the same one with the shortcut closed
    assert (service.call().reason, len(checked)) == ("concurrency", 2)
    assert (holder.finish().status, service.call().status) == (200, 200)


def test_the_breaker_holds(known, checked):
    service = known(breaker=Breaker(error_count=2))
    assert [service.call(answer=each).status for each in (200, 500, 500)] == [200, 500, 500]
    assert (service.call().reason, len(checked)) == ("circuit_open", 1)


def test_the_rate_holds(known, checked):
    service = known(rate_limit=RateLimit("3/hour", per="client"))
    assert [service.call().status for _ in range(4)] == [200, 200, 200, 429]
    assert len(checked) == 1


def test_the_route_is_still_shed_once_waits_are_long(known, checked):
    service = known(request_start_header="X-Request-Start", client_timeout="1s")
    for _ in range(3):
        service.call()
    assert len(checked) == 1
    for step in range(1, 40):  # other work keeps the server busy, and its queue grows
        service.clock.advance(0.1)
        service.call(**waited(0.067 * step))
    assert service.call().status == 200  # it is quick and alone, but opens no shortcut now
    assert [service.call(**waited(2.6)).reason for _ in range(3)] == ["overload"] * 3


def test_a_new_route_has_none_so_that_its_baseline_is_its_own(guarded, checked):
    service = guarded()
    for _ in range(2 * KNOWN_AFTER):
        service.call()
    assert len(checked) == KNOWN_AFTER


@pytest.mark.parametrize("guarded", ["wsgi"], indirect=True)
def test_a_servers_threads_are_counted_all_the_same(guarded, checked):
    service = guarded()
    service.guard._runtime.context.pool = ServerPool("threads", lambda: 4)
    for _ in range(KNOWN_AFTER):
        service.call()
    for _ in range(3):
        service.start()
    assert len(checked) == KNOWN_AFTER
    service.clock.advance(11)
    assert service.call().reason == "isolated"
