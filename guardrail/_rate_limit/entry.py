"""One key's place in a rate limit's table."""

from math import inf

from guardrail._shared.bucket import (
    MOST_SLICES,
    NEWEST,
    NEXT_EXPIRY,
    USED,
    Bucket,
    Slices,
    read_slices,
    write_slices,
)
from guardrail._shared.table import BucketTable


class Entry:
    """One key's bucket, and the way to its ended slices."""

    __slots__ = ("table", "key", "bucket")

    table: BucketTable
    key: bytes
    bucket: Bucket

    def ended_slices(self) -> Slices:
        bucket = self.bucket
        if (ended := bucket[USED] - bucket[NEWEST]) <= 0:
            return []
        row = self.table.find(self.key, self.table.slices)
        slices = read_slices(row) if row else []
        # A row stays behind when only one slice is left.
        is_current = slices and slices[0][0] == bucket[NEXT_EXPIRY]
        if is_current and sum(count for _, count in slices) == ended:
            return slices
        return [(bucket[NEXT_EXPIRY], ended)]

    def keep(self, now: float, slices: Slices, newest: float) -> bool:
        """Stores a window's counts, or says that there is no room. Raises `TableFull`."""
        table, bucket = self.table, self.bucket
        if len(slices) > 1:
            row = table.find(self.key, table.slices) or table.take_free(self.key, table.slices, now)
            if row is None or len(slices) > MOST_SLICES:
                return False
            write_slices(row, slices)
        bucket[NEXT_EXPIRY] = slices[0][0] if slices else inf
        bucket[NEWEST], bucket[USED] = newest, newest + sum(count for _, count in slices)
        return True
