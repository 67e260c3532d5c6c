"""What one key has spent under one rate limit: a row of floats, in any store's memory."""

from typing import TypeAlias

Bucket: TypeAlias = "memoryview[float]"

(
    KEY,  # the key that it belongs to; 0 for a free entry in the table, and for a total
    CLEAR_AT,  # from then on the bucket is as good as new
    NEXT_EXPIRY,  # a window's oldest ended slice, or a bucket's latest request
    SLIDE_AT,  # a window's newest slice ends, or its oldest expires
    USED,
    ENDED,  # the part of USED in ended slices; the rest is the newest, which expires at CLEAR_AT
    CAPACITY,
    SLICE_ENDS,
    REFUSED_UNTIL,
    _SLICES_BEGIN,
) = range(10)

SLICES = 16
_COUNTS_BEGIN = _SLICES_BEGIN + SLICES
FLOATS = _COUNTS_BEGIN + SLICES // 2  # a count takes half the room of a float
SIZE = 8 * FLOATS
BEING_REFUSED = 2.0


def blank() -> Bucket:
    """A new bucket, in this process's own memory."""
    return memoryview(bytearray(SIZE)).cast("d")


_BLANK = blank()[KEY + 1 :]


def wipe(bucket: Bucket) -> None:
    """Forgets all that was spent, and keeps the key."""
    bucket[KEY + 1 :] = _BLANK


def ended_slices(bucket: Bucket) -> "tuple[memoryview[float], memoryview[int]]":
    """When each of a window's ended slices expires, and its count."""
    return bucket[_SLICES_BEGIN:_COUNTS_BEGIN], bucket[_COUNTS_BEGIN:].cast("B").cast("I")


def worth_keeping(bucket: Bucket, now: float) -> float:
    """0 if there is nothing to lose, up to 1 if all is spent, and above that if refused."""
    if now >= bucket[CLEAR_AT]:
        return 0.0
    if now < bucket[REFUSED_UNTIL]:
        return BEING_REFUSED
    return min(1.0, bucket[USED] / (bucket[CAPACITY] or 1))
