import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail._overload.signals.fifo import FifoPositions


@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from(["arrive", "serve", "look"]))))
def test_a_wait_is_never_longer_than_the_true_one(steps):
    marks, queue, now, position = FifoPositions(), [], 0.0, 0
    for seconds, step in steps:
        now += seconds
        if step == "arrive":
            queue.append(now)
        elif step == "look":
            marks.advance(now, position, len(queue))
        elif queue:
            arrived, position = queue.pop(0), position + 1
            assert 0 <= marks.advance(now, position, len(queue)) <= now - arrived


def test_a_wait_is_an_age_whatever_the_requests_cost():
    marks = FifoPositions()
    marks.advance(0.0, position=0, length=3)
    assert marks.advance(1.0, position=1, length=4) == 1.0
    assert marks.advance(1.1, position=3, length=2) == 1.1
    assert marks.advance(1.2, position=4, length=1) == pytest.approx(0.2)


def test_entries_that_leave_uncounted_cause_no_drift():
    marks = FifoPositions()  # 10 entries wait, 2 leave in each 0.1 s, and 1 of those is counted
    waits = [marks.advance(position / 10, position, length=10) for position in range(1000)]
    assert max(waits) == pytest.approx(waits[20])


@pytest.mark.parametrize("is_seen_empty", [True, False])
def test_a_queue_that_left_uncounted_is_not_charged_to_the_next_burst(is_seen_empty):
    marks = FifoPositions()
    marks.advance(0.0, position=0, length=50)
    if is_seen_empty:
        marks.advance(0.1, position=0, length=0)
    assert marks.advance(0.2 if is_seen_empty else 60.0, position=1, length=20) == 0
