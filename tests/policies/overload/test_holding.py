"""Requests under an adaptive limit of one, through both adapters."""

import pytest

from guardrail import Rule
from guardrail._policies.overload.limit import ConcurrencyLimit
from guardrail._policies.overload.load import Queue
from tests.support.waiting import eventually


@pytest.fixture
def limited(guarded):
    service = guarded(rules={"/pay": Rule(priority="high")})
    service.call("/healthz")
    service.holding = service.guard._runtime.state.overload.holding
    service.holding.limit = ConcurrencyLimit(service.clock(), Queue(9, 1, 0.5, 0.5), share=1)
    return service


def test_they_run_one_at_a_time_by_priority_and_then_in_order(limited):
    first, second, urgent, third = map(limited.start, ["/a", "/a", "/pay", "/a"])
    in_turn = [first, urgent, second, third]
    for done, request in enumerate(in_turn):
        eventually(lambda request=request: request.entered)
        assert sum(each.entered for each in in_turn) == done + 1
        assert limited.guard.snapshot().queued == 3 - done
        limited.clock.advance(0.5)
        assert request.finish().status == 200


def test_a_health_check_passes_them(limited):
    limited.start("/a"), limited.start("/a")
    assert limited.call("/healthz").status == 200


def test_all_run_once_the_limit_is_lifted(limited):
    requests = [limited.start("/a") for _ in range(4)]
    limited.holding.limit = None
    eventually(lambda: all(each.entered for each in requests))
    assert limited.guard.snapshot().queued == 0


def test_the_snapshot_shows_the_limit(limited):
    limited.start("/a"), limited.start("/a")
    assert limited.guard.snapshot().routes["(other)"].adaptive_limit == 1
