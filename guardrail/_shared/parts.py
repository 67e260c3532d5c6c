"""Memory that grows by parts, none of which ever moves. A rate limit keeps its table in it."""

import mmap
from collections.abc import Callable

# The header's floats: when the last count expires, and how many parts follow the first.
EXPIRES, MORE_PARTS = range(2)
HEADER_SIZE = 16
MEANINGS = "Meanings "  # in front of the name of parts that say whose counts are whose


class Parts:
    """In this process's own memory. A part is known by its offset, and starts as zeros."""

    clock_offset = 0.0  # added to the guard's clock, it gives the times that are kept here

    def __init__(self, secret: bytes, first_size: int) -> None:
        self.secret = secret
        self._private: dict[int, memoryview] = {}
        self.add(0, HEADER_SIZE + first_size)

    def add(self, offset: int, size: int) -> None:
        """Makes a part, unless it exists. Call it with no lock held. Raises OSError."""
        if offset not in self._private:
            memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            self._private.setdefault(offset, memoryview(memory))

    def find(self, offset: int, size: int) -> memoryview:
        """A part that some worker has added. Call it under the store's lock."""
        return self._private[offset]


class RecordParts(Parts):
    """As records of a server's state file."""

    def __init__(
        self,
        secret: bytes,
        first_size: int,
        add: Callable[[str, int], object],
        find: Callable[[str, int], memoryview | None],
    ) -> None:
        self._add, self._find = add, find
        super().__init__(secret, first_size)

    def add(self, offset: int, size: int) -> None:
        self._add(str(offset), size)

    def find(self, offset: int, size: int) -> memoryview:
        if (found := self._find(str(offset), size)) is None:
            raise OSError("a part of a rate limit's table is missing from the state file")
        return found
