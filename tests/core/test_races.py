"""Interleavings that only two workers can produce, made to happen every time."""

from contextlib import closing
from itertools import chain, repeat

import pytest

from guardrail import Guard, RateLimit, Rule
from guardrail._cap.limiter import CapLimiter
from guardrail._core.counters import REASONS
from guardrail._core.refusal import Refusal
from guardrail._core.request import Request
from guardrail._core.waits import Pause
from guardrail._rate_limit.spending import Spending
from guardrail.testing import ManualClock
from tests.support.permits import permit_for
from tests.support.service import Service


@pytest.mark.parametrize("free_for", range(4))
def test_no_limit_is_spent_if_the_last_free_worker_is_taken_during_the_check(free_for):
    paced = [RateLimit(f"1/{n} seconds", per="all", max_wait=60) for n in (1, 2)]
    limits = [RateLimit("9/hour", per="all"), *paced]
    guard = Guard(rate_limit=limits, clock=ManualClock(), adaptive=False)
    request = Request()
    request.may_wait = chain(repeat(True, free_for), repeat(False)).__next__
    first = permit_for(guard, request=request)

    def spent():
        return [bytes(claim.bucket) for claim in first.tokens[Spending].claims]

    assert first.admit() is None
    before = spent()
    is_refused = isinstance(permit_for(guard, request=request).admit(), Refusal)
    assert is_refused == (free_for < len(paced))
    assert [old == new for old, new in zip(before, spent(), strict=True)] == [is_refused] * 3


@pytest.mark.parametrize("release", ["end", "response"])
def test_a_slot_is_freed_under_the_lock_that_a_new_waiter_takes(join, monkeypatch, release):
    """Otherwise each could miss the other's write, and the waiter would sleep until a tick."""

    def watched(cap, now, free=CapLimiter.release):
        is_held.append(bool(other.lock._mutex.try_lock()))
        if not is_held[-1]:
            other.lock._mutex.unlock()
        free(cap, now)

    is_held, other = [], join()
    monkeypatch.setattr(CapLimiter, "release", watched)
    with closing(Service("wsgi", max_concurrency=1, release=release)) as service:
        service.guard._runtime.use(join(), None)
        assert service.call().status == 200
    assert is_held == [True]


def test_a_paced_request_that_then_finds_the_cap_full_is_not_over_its_rate():
    paced = RateLimit("2/second", per="all", burst=1, max_wait="2s")
    rule = Rule(rate_limit=[paced, RateLimit("2/day", per="all")])
    guard = Guard(max_concurrency=1, rules={"/a": rule}, clock=ManualClock())
    first, second, other = (permit_for(guard, path) for path in ("/a", "/a", "/b"))
    assert first.admit() is None
    first.release()
    assert isinstance(second.admit(), Pause)
    assert other.admit() is None
    assert REASONS[second.admit().reason] == "concurrency"
