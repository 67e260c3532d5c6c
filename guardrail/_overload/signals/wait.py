"""Combines what several signals tell of one request."""

from guardrail._core.request import QueueWait


def longest(*waits: QueueWait | None, has_left: bool = False) -> QueueWait | None:
    """Combines signals, each of which may miss a part of the wait."""
    if not (known := [wait for wait in waits if wait]):
        return QueueWait(0.0, left_after=0.0) if has_left else None
    seconds = max(wait.seconds for wait in known)
    has_left = has_left or any(wait.left_after is not None for wait in known)
    needs_next = any(wait.needs_next for wait in known)
    return QueueWait(seconds, seconds if has_left else None, needs_next=needs_next)
