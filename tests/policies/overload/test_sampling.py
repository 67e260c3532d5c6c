"""How often a worker reads a request's wait, and what it learns from requests it has skipped."""

import pytest

from guardrail._policies.overload.backlog import Wait
from guardrail._policies.overload.controller import Overload


def look(overload, now, waited, latency):
    """One request that is looked at. Returns the time until the next look."""
    route = overload.route("/", level=1)
    assert not overload.sheds(now, route, Wait(waited))
    route.in_flight += 1
    overload.answered(now + latency, route, latency)
    return overload.next_sample - now


@pytest.mark.parametrize(("latency", "pause"), [(0.0001, 0.05), (0.002, 0.01)])
def test_only_quick_answers_are_looked_at_seldom(latency, pause):
    overload = Overload()
    look(overload, 0, 0, latency)
    assert look(overload, 1, 0, latency) == pytest.approx(pause)


def test_one_long_wait_ends_that_for_a_second():
    overload = Overload()
    visits = (0, 0), (1, 0), (2, 0.1), (2.1, 0), (2.9, 0), (3.1, 0)
    pauses = [look(overload, now, waited, 0.0001) for now, waited in visits]
    assert pauses == pytest.approx([0.01, 0.05, 0, 0.01, 0.01, 0.05])


def test_the_time_between_two_such_looks_is_not_taken_for_a_cost():
    overload = Overload()
    for now, waited in (0, 0), (1, 0), (1.05, 0.03), (1.0502, 0.03):
        look(overload, now, waited, 0.0001)
    assert overload.backlog.cost == pytest.approx(0.0002)
