"""When an overload ends, on a worker whose queue never empties."""

import pytest

from guardrail._overload.shedding import OverloadRecord, Shedder


@pytest.mark.parametrize(("one_refusal_in", "lasts"), [(50, False), (5, True)])
def test_the_odd_refusal_does_not_keep_an_overload_going(one_refusal_in, lasts):
    shedder = Shedder(OverloadRecord())
    shedder.declare(0, patience=1, longest_fit=1, timeout=10)
    for step in range(1000):
        now = step / 100
        shedder.note_arrival(now, waited=0.2)
        shedder.note_admission(now, waited=0.2)
        if step % one_refusal_in == 0 and shedder.is_shedding(now):
            shedder.note_refusal(now, rank=3)
    assert shedder.is_shedding(10) == lasts


def test_refusals_that_only_began_an_overload_bring_no_dip():
    shedder = Shedder(OverloadRecord())
    shedder.declare(0, patience=2, longest_fit=2, timeout=10)
    for step in range(600):
        now = step / 100
        shedder.note_arrival(now, waited=0.3)
        if shedder.is_shedding(now):
            assert shedder.allowance(now, rank=3, patience=2) > 0.3
            if now < 1:
                shedder.note_refusal(now, rank=3)
        shedder.note_admission(now, waited=0.3)
    assert not shedder.is_shedding(6)


def test_once_a_cycle_has_refused_few_the_allowance_grows():
    shedder = Shedder(OverloadRecord())
    shedder.declare(0, patience=2, longest_fit=2, timeout=10)
    for step in range(360):
        shedder.note_arrival(now := step / 100, waited=0.4)
        shedder.note_admission(now, waited=0.4)
        for _ in range(9 if now < 1.5 else step % 15 == 0):
            shedder.note_refusal(now, rank=3)
    assert shedder.allowance(3.6, rank=3, patience=2) == 1


@pytest.mark.parametrize(("until", "lasts"), [(1.95, True), (2.25, False)], ids=["backlog", "loop"])
def test_a_backlog_that_a_dip_drains_is_no_closed_loop(until, lasts):
    shedder = Shedder(OverloadRecord())
    shedder.declare(0, patience=1, longest_fit=1, timeout=10)
    for step in range(227):
        shedder.note_arrival(now := step / 100, waited=0.2)
        shedder.note_admission(now, waited=0.2)
        for _ in range(12 if 1.75 <= now < until else now < 2.25):
            shedder.note_refusal(now, rank=3)
    assert shedder.is_shedding(2.27) == lasts
