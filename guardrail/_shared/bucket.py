"""What one key has spent under one rate limit: a row of floats. It is part of a stored format."""

import struct
from typing import TypeAlias

Bucket: TypeAlias = "memoryview[float]"
Slices = list[tuple[float, float]]  # a window's ended slices, oldest first: expiry and count

(
    CLEAR_AT,  # from then on the bucket is as good as new
    USED,
    NEXT_EXPIRY,  # a window's oldest ended slice, or a token bucket's latest request
    NEWEST,  # the part of USED in a window's newest slice, which expires at CLEAR_AT
    SLICE_ENDS,  # when that slice ends
    FLOATS,
) = range(6)

# A bucket has room for one ended slice, which is all that most clients have. More take a row of
# their own: when the last expires, and then all expiries and all counts.
MOST_SLICES = 15
_SLICES = struct.Struct(f"{1 + MOST_SLICES}d{MOST_SLICES}I4x")
_LARGEST = 2**32 - 1
SLICE_FLOATS = _SLICES.size // 8


def blank(floats: int = FLOATS) -> Bucket:
    """A new bucket, in this process's own memory."""
    return memoryview(bytearray(8 * floats)).cast("d")


def read_slices(row: Bucket) -> Slices:
    _, *values = _SLICES.unpack(row)
    pairs = zip(values[:MOST_SLICES], values[MOST_SLICES:], strict=True)
    return [pair for pair in pairs if pair[1]]


def write_slices(row: Bucket, slices: Slices) -> None:
    expiries, counts = zip(*slices, *[(0.0, 0)] * (MOST_SLICES - len(slices)), strict=True)
    _SLICES.pack_into(row, 0, slices[-1][0], *expiries, *(min(int(n), _LARGEST) for n in counts))
