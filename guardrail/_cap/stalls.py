"""Cuts off a client that stalls its upload or its download, once others need its slots.

TCP can hide about 100 KB of a slow reader's progress, so a download under 10 KB a second may look
stalled.
"""

import socket
import threading
from dataclasses import dataclass
from math import inf
from typing import Protocol, runtime_checkable

from guardrail._clients import connections
from guardrail._core.context import GuardContext
from guardrail._core.gate import Passage
from guardrail._core.request import Transfer
from guardrail._core.response import Response

STALLED = Response(408, b"The upload has stalled.\n", "text/plain")  # where the connection stays
_REVIEW_EVERY = 0.1
_SLOWEST = 1000  # bytes a second: each one makes up for that much waiting, so a trickle is a stall
# Where the kernel counts no bytes, a large read or write shows no progress until it is complete.
_SLOWEST_UNSEEN, _LONGEST_UNSEEN = 100_000, 50.0


@runtime_checkable
class SlotHolder(Protocol):
    """A cap's gate, found among the keys of a permit's tokens. Use it under the store's lock."""

    rule: str

    def is_full(self, permit: Passage) -> bool:
        """Returns whether another request could use the slot that this one holds."""

    def left(self, permit: Passage, now: float) -> None: ...


@dataclass(slots=True)
class _Progress:
    """What one transfer had done at its last review."""

    waited: float = 0.0
    moved: float = 0
    kernel_count: int | None = None
    reviewed_at: float = -inf
    stalled: float = 0.0

    def stalled_for(self, transfer: Transfer, now: float) -> float:
        """Returns the waiting that no bytes have made up for, or 0 while it is not waiting."""
        waits = [x for x in (transfer.sending_since, transfer.receiving_since) if x is not None]
        if not waits:
            return 0.0
        count, before = connections.bytes_moved(transfer.descriptor()), self.kernel_count
        moved = transfer.moved - self.moved if count is None or before is None else count - before
        waiting = now - max(min(waits), self.reviewed_at)
        # A read may span two reviews.
        waited = min(transfer.waited - self.waited + waiting, now - self.reviewed_at)
        # Bytes that came before the present wait began do not make up for it.
        present = waiting if count is None else 0.0
        # TCP shows a slow reader's progress in large steps, so a step makes up for later waits too.
        least = -_LONGEST_UNSEEN if count and (self.stalled > 1 or self.stalled < 0) else present
        self.stalled = max(least, self.stalled + waited - moved / _SLOWEST)
        self.kernel_count, self.reviewed_at = count, now
        self.waited, self.moved = transfer.waited, transfer.moved
        unseen = min(_LONGEST_UNSEEN, transfer.pending / _SLOWEST_UNSEEN) if count is None else 0.0
        return self.stalled - unseen


class StalledClients:
    """Watches the requests that hold slots in one worker, under any cap."""

    context: GuardContext

    def __init__(self) -> None:
        self.holders: dict[Passage, Transfer | None] = {}  # change it under the lock
        self._next_review = -inf
        self._progress: dict[Transfer, _Progress] = {}
        self._reviewing = threading.Lock()

    def is_review_due(self, now: float) -> bool:
        return now >= self._next_review and bool(self.holders or self._progress)

    def put_off_review(self, now: float) -> None:
        """Records that the caller is about to review, so that others need not."""
        self._next_review = now + _REVIEW_EVERY

    def review(self) -> None:
        """Cuts off the stalled clients whose slots are needed. Call it with no lock held."""
        if not self._reviewing.acquire(blocking=False):
            return
        try:
            now, holders = self.context.clock(), self.holders.copy()
            transfers = filter(None, holders.values())
            self._progress = {x: self._progress.get(x) or _Progress() for x in transfers}
            for transfer, progress in self._progress.items():
                if progress.stalled_for(transfer, now) >= (transfer.stall_timeout() or inf):
                    self._cut_if_needed(transfer, [k for k, v in holders.items() if v is transfer])
        finally:
            self._reviewing.release()

    def _cut_if_needed(self, transfer: Transfer, permits: list[Passage]) -> None:
        store = self.context.store
        with store.lock:
            held = (each for each in permits if each in self.holders)
            slots = [(x, each) for each in held for x in each.tokens if isinstance(x, SlotHolder)]
            full = [gate for gate, permit in slots if gate.is_full(permit)]
        if not full:
            return
        # It must never go on without its slots, or stalling would be a way past the cap.
        transfer.cut()
        connections.shut_down(transfer.descriptor(), socket.SHUT_RDWR)
        with store.lock:
            for gate, permit in slots:
                gate.left(permit, self.context.clock())
        store.run_deferred()
        message = f"a client that stalled was cut off, to free its slot of {full[0].rule!r}"
        self.context.reporter.once(message)
