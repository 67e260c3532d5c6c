"""The calls that have left a time window, for when it holds too few to judge by."""

from collections.abc import Iterator
from ctypes import c_int64, sizeof
from typing import Any

REACH = 600  # buckets, so ten minutes: 20 calls in a row that each time out after 30 s
_Bucket = c_int64 * 4  # calls, failures, slow calls and its number


class History:
    """The latest buckets that had calls, newest first. They hold `calls` calls, if as many came."""

    def __init__(self, buffer: memoryview, calls: int) -> None:
        self._buffer, self._calls = buffer.cast("B"), calls
        self._buckets = (_Bucket * min(calls, REACH)).from_buffer(buffer)

    @staticmethod
    def size(calls: int) -> int:
        return sizeof(_Bucket) * min(calls, REACH)

    def push(self, number: int, totals: list[int]) -> None:
        """Adds a bucket, in place of one that has been emptied or else of the oldest."""
        if totals[0]:
            calls = [each[0] for each in self._buckets]
            moved = sizeof(_Bucket) * (calls.index(0) if 0 in calls else len(calls) - 1)
            self._buffer[sizeof(_Bucket) : sizeof(_Bucket) + moved] = self._buffer[:moved]
            self._buckets[0][:] = [*totals, number]

    def buckets(self, newest: int) -> Iterator[Any]:
        """Yields those that are within reach of the bucket numbered `newest`."""
        return (each for each in self._buckets if each[0] and each[3] > newest - REACH)

    def make_up(self, newest: int, known: int) -> tuple[int, int, int]:
        """Returns the totals of the latest calls that are needed beside `known` newer ones."""
        calls = failures = slow = 0
        for bucket in self.buckets(newest):
            if (taken := min(bucket[0], self._calls - known - calls)) <= 0:
                break
            # A bucket does not know the order of its calls, so a part of it is a fair sample.
            calls += taken
            failures += bucket[1] * taken // bucket[0]
            slow += bucket[2] * taken // bucket[0]
        return calls, failures, slow

    def clear(self) -> None:
        self._buffer[:] = bytes(len(self._buffer))
