"""A reader gets a whole list, in whatever order a writer's bytes reach it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import Store

SIZE = 24


@given(st.data(), st.integers(0, 3))
def test_any_part_of_a_write_reads_as_the_old_list_or_the_new(data, earlier_writes):
    store = Store()
    shared = SharedJson(store, "list", SIZE)
    for number in range(earlier_writes):
        shared.write([number, "old"])
    (memory,) = store._buffers("SharedJson").values()
    old, before = shared.read(), bytes(memory)
    shared.write(["the new list"])
    new, after = shared.read(), bytes(memory)
    memory[:] = bytes(data.draw(st.sampled_from(pair)) for pair in zip(before, after, strict=True))
    assert shared.read() == (new if memory == after else old)
    if memory != after:  # the reader must come back for the rest
        memory[:] = after
        assert shared.has_changed_since(old[0])


def test_a_list_that_does_not_fit_is_refused_and_the_old_one_stays():
    shared = SharedJson(Store(), "list", SIZE)
    shared.write([1])
    with pytest.raises(ValueError, match="room for 24 bytes"):
        shared.write(["x" * SIZE])
    assert shared.read()[1] == [1]
