"""What a signal tells of one request."""

from typing import NamedTuple


class QueueWait(NamedTuple):
    """How long a request waited before it reached the guard, and whether its client is there."""

    seconds: float
    left_after: float | None = None  # if the client has gone, how long it had waited by then
    trusted: bool = True  # False for a header, which a client can forge and a clock can skew
    needs_next: bool = False  # the signal must see the next request too, to keep count


def longest(*waits: QueueWait | None, has_left: bool = False) -> QueueWait | None:
    """Combines signals, each of which may miss a part of the wait."""
    if not (known := [wait for wait in waits if wait]):
        return QueueWait(0.0, left_after=0.0) if has_left else None
    seconds = max(wait.seconds for wait in known)
    has_left = has_left or any(wait.left_after is not None for wait in known)
    needs_next = any(wait.needs_next for wait in known)
    return QueueWait(seconds, seconds if has_left else None, needs_next=needs_next)
