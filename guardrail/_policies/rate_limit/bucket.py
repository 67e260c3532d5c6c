"""What one key has spent under one rate limit: a row of floats, in any store's memory."""

from typing import TypeAlias

Account: TypeAlias = "memoryview[float]"

(
    OWNER,  # the key that it belongs to; 0 for a free place in the table, and for a total
    CLEAR_AT,  # from then on the account is as good as new
    NEXT_EXPIRY,  # a window's oldest ended slice, or a bucket's latest request
    TIDY_AT,  # a window's newest slice ends, or its oldest expires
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


def blank() -> Account:
    return memoryview(bytearray(SIZE)).cast("d")


_BLANK = blank()[OWNER + 1 :]


def wipe(account: Account) -> None:
    """It keeps its owner."""
    account[OWNER + 1 :] = _BLANK


def ended_slices(account: Account) -> "tuple[memoryview[float], memoryview[int]]":
    """When each of a window's ended slices expires, and its count."""
    return account[_SLICES_BEGIN:_COUNTS_BEGIN], account[_COUNTS_BEGIN:].cast("B").cast("I")


def worth_keeping(account: Account, now: float) -> float:
    """0 if there is nothing to lose, up to 1 if all is spent, and above that if refused."""
    if now >= account[CLEAR_AT]:
        return 0.0
    if now < account[REFUSED_UNTIL]:
        return BEING_REFUSED
    return min(1.0, account[USED] / (account[CAPACITY] or 1))
