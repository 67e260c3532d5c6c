"""One limit's table, from hashed keys to buckets. Its layout is part of a stored format.

It grows by levels, and an entry never moves, so a worker that is killed leaves nothing half-done.
A key has one set of 32 entries in each level. When all of those are in use a level is added. At
the bound, the client that has spent least is forgotten instead, so that a flood of new clients
cannot wipe out the count of one that is being refused.

An entry takes 73 bytes. An eighth of them have room for a client whose requests are spread over its
period. If there are more such clients, their requests may count for up to two periods.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from itertools import pairwise
from math import inf
from time import monotonic
from typing import Any

from guardrail._shared.bucket import (
    CLEAR_AT,
    FLOATS,
    SLICE_FLOATS,
    USED,
    Bucket,
    blank,
)
from guardrail._shared.parts import HEADER_SIZE, MORE_PARTS, Parts

KEY_SIZE = 8
_WAYS = 32
_TOTALS = (0, 64, 1024, 8192, *(65_536 << doublings for doublings in range(7)))  # of entries
_ENTRIES = [after - before for before, after in pairwise(_TOTALS)]  # in each level
_BUCKETS_FOR_A_ROW = 8  # of slices
_ENTRY_SIZE = KEY_SIZE + 8 * FLOATS + (KEY_SIZE + 8 * SLICE_FLOATS) // _BUCKETS_FOR_A_ROW
FIRST_SIZE = _ENTRIES[0] * _ENTRY_SIZE
_GROW_AGAIN_AFTER = 1.0  # seconds, when there was no memory for it


class TableFull(Exception):
    """Nothing was spent. Call `grow` with no lock held, as it does I/O, and then try again."""

    def __init__(self, grow: Callable[[], None]) -> None:
        self.grow = grow


class _Sets:
    """One level's keys, and then their rows. A row's first float is when it is free again."""

    def __init__(self, memory: memoryview, entries: int, width: int, level: int) -> None:
        self.ways, self.width = min(_WAYS, entries), width
        self.count, self.shift = entries // self.ways, 3 * level  # other bits in each level
        self.size = entries * (KEY_SIZE + 8 * width)
        self._blank = blank(width)
        self.keys = memory[: entries * KEY_SIZE]
        self.floats = memory[entries * KEY_SIZE : self.size].cast("d")

    def column(self, key: bytes, field: int, in_use: Container[bytes]) -> tuple[int, list[float]]:
        """The first entry of a key's set, and one field of each: `inf` for the keys in use."""
        first = self.first(key)
        start = first * self.width + field
        values: list[Any] = self.floats[
            start : start + self.ways * self.width : self.width
        ].tolist()
        for way in range(self.ways) if in_use else ():
            if bytes(self.keys[(first + way) * KEY_SIZE :][:KEY_SIZE]) in in_use:
                values[way] = inf
        return first, values

    def entries_of(self, key: bytes) -> list[int]:
        first = self.first(key)
        keys = self.keys[first * KEY_SIZE : (first + self.ways) * KEY_SIZE].cast("Q").tolist()
        wanted = memoryview(key).cast("Q")[0]
        return [first + way for way, each in enumerate(keys) if each == wanted]

    def first(self, key: bytes) -> int:
        """The first entry of a key's set."""
        return (int.from_bytes(key) >> self.shift) % self.count * self.ways

    def row(self, entry: int) -> Bucket:
        return self.floats[entry * self.width : (entry + 1) * self.width]

    def give(self, entry: int, key: bytes) -> Bucket:
        row = self.row(entry)
        row[:] = self._blank
        self.keys[entry * KEY_SIZE : (entry + 1) * KEY_SIZE] = key
        return row


class BucketTable:
    """Use it under the store's lock, but for `grow`. Its times are on its parts' clock."""

    def __init__(
        self,
        parts: Parts,
        lock: AbstractContextManager[object],
        most_entries: int,
        on_dropped: Callable[[], None],
    ) -> None:
        self.parts, self._lock, self._on_dropped = parts, lock, on_dropped
        self._most_levels = bisect_left(_TOTALS[:-1], most_entries)
        self._may_grow_from = -inf
        self.buckets: list[_Sets] = []  # the largest level first
        self.slices: list[_Sets] = []
        with lock:
            first = parts.find(0, HEADER_SIZE + FIRST_SIZE)
        self.header = first[:HEADER_SIZE].cast("d")
        self._use(first[HEADER_SIZE:])

    def find(self, key: bytes, levels: list[_Sets]) -> "Bucket | None":
        """A key's row among `buckets` or `slices`."""
        while len(levels) <= self.header[MORE_PARTS]:  # another worker may have added one
            self._use(self.parts.find(*_place(len(levels))))
        number = int.from_bytes(key)
        for sets in levels:
            first = (number >> sets.shift) % sets.count * sets.ways
            keys = sets.keys[first * KEY_SIZE : (first + sets.ways) * KEY_SIZE]
            if (at := keys.tobytes().find(key)) >= 0:
                start = (first + at // KEY_SIZE) * sets.width
                return sets.floats[start : start + sets.width]
        return None

    def find_all(self, key: bytes) -> list[Bucket]:
        """The buckets of a key that may have several."""
        if self.find(key, self.buckets) is None:
            return []
        return [sets.row(entry) for sets in self.buckets for entry in sets.entries_of(key)]

    def in_full_sets(self, key: bytes) -> Iterator[Bucket]:
        """The buckets in a key's way, up to the first of its sets that has one that is free."""
        for sets in self.buckets:
            first, free_at = sets.column(key, CLEAR_AT, ())
            if not all(free_at):
                return
            yield from map(sets.row, range(first, first + sets.ways))

    def add(self, key: bytes, now: float, in_use: Container[bytes] = ()) -> Bucket:
        """A bucket for a key that has none. Raises `TableFull`. The keys `in_use` keep theirs."""
        if bucket := self.take_free(key, self.buckets, now, in_use):
            return bucket
        columns = [(sets, *sets.column(key, USED, in_use)) for sets in self.buckets]
        sets, first, used = min(columns, key=lambda each: min(each[2]))
        self._on_dropped()
        # Among equals always the same one, so that newcomers take turns there and the rest stay.
        return sets.give(first + len(used) - 1 - used[::-1].index(min(used)), key)

    def take_free(
        self, key: bytes, levels: list[_Sets], now: float, in_use: Container[bytes] = ()
    ) -> "Bucket | None":
        """None if no row is free, and the table cannot grow. Raises `TableFull` if it can."""
        for sets in levels:
            first, free_at = sets.column(key, CLEAR_AT, in_use)
            if (soonest := min(free_at)) <= now:
                return sets.give(first + free_at.index(soonest), key)
        if (level := len(levels)) < self._most_levels and not self.lacks_memory():
            raise TableFull(lambda: self._grow(level))
        return None

    def lacks_memory(self) -> bool:
        """Whether it has just failed to grow."""
        return monotonic() < self._may_grow_from

    def _grow(self, level: int) -> None:
        try:
            self.parts.add(*_place(level))
            with self._lock:
                self.parts.find(*_place(level))  # mapping it can fail too
                self.header[MORE_PARTS] = max(level, self.header[MORE_PARTS])
        except OSError:
            self._may_grow_from = monotonic() + _GROW_AGAIN_AFTER

    def _use(self, memory: memoryview) -> None:
        level = len(self.buckets)
        buckets = _Sets(memory, _ENTRIES[level], FLOATS, level)
        rows = _ENTRIES[level] // _BUCKETS_FOR_A_ROW
        self.slices.insert(0, _Sets(memory[buckets.size :], rows, SLICE_FLOATS, level))
        self.buckets.insert(0, buckets)


def _place(level: int) -> tuple[int, int]:
    """The offset and the size of a level's part."""
    return HEADER_SIZE + _TOTALS[level] * _ENTRY_SIZE, _ENTRIES[level] * _ENTRY_SIZE
