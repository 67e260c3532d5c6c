"""Takes the slots of a client that stalls its upload or its download, once others need them."""

import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any

from guardrail._clients import connections

if TYPE_CHECKING:
    from guardrail._core.permit import Permit

_REVIEW_EVERY = 0.1
_SLOWEST = 1000  # bytes a second: each one makes up for that much waiting, so a trickle is a stall
# Where the kernel counts no bytes, a large read or write shows no progress until it is complete.
_SLOWEST_UNSEEN, _LONGEST_UNSEEN = 100_000, 50.0


class CutOff(ConnectionAbortedError):
    """What the app gets when it goes on reading from a stalled client, or writing to one."""

    def __init__(self) -> None:
        super().__init__("the client stalled, and guardrail has cut it off")


@dataclass(slots=True, eq=False)
class Transfer:
    """One request's waits for its client. The adapter writes the first part."""

    find_descriptor: Callable[[Any], int | None]  # of its connection, while that is open
    connection: object  # the argument for that
    sending_since: float | None = None
    receiving_since: float | None = None
    pending: float = 0  # the size of that read or write, if it is known
    waited: float = 0.0  # in reads that have ended
    moved: float = 0
    is_cut: bool = False  # the adapter then treats the client as gone

    _waited_before: float = 0.0
    _moved_before: float = 0
    _kernel_count: int | None = None
    _reviewed_at: float = -inf
    _stalled: float = 0.0

    def descriptor(self) -> int | None:
        return self.find_descriptor(self.connection)

    def begin_read(self, now: float, size: int = 0) -> None:
        self.pending, self.receiving_since = size, now

    def end_read(self, clock: Callable[[], float], size: int) -> None:
        since, self.receiving_since = self.receiving_since, None
        self.waited += 0.0 if since is None else clock() - since
        self.moved += size

    def stalled_for(self, now: float) -> float:
        """How much of its waiting no bytes have made up for. 0 while it is not waiting."""
        waits = [since for since in (self.sending_since, self.receiving_since) if since is not None]
        if not waits:
            return 0.0
        count, before = connections.bytes_moved(self.descriptor()), self._kernel_count
        moved = (
            self.moved - self._moved_before if count is None or before is None else count - before
        )
        waited = self.waited - self._waited_before + now - max(min(waits), self._reviewed_at)
        waited = min(waited, now - self._reviewed_at)  # a read may span two reviews
        # Bytes that came before the present wait began do not make up for it.
        present = now - max(min(waits), self._reviewed_at) if count is None else 0.0
        # TCP shows a slow reader's progress in large steps, so a step makes up for later waits too.
        least = -_LONGEST_UNSEEN if count and (self._stalled > 1 or self._stalled < 0) else present
        self._stalled = max(least, self._stalled + waited - moved / _SLOWEST)
        self._kernel_count, self._reviewed_at = count, now
        self._waited_before, self._moved_before = self.waited, self.moved
        unseen = min(_LONGEST_UNSEEN, self.pending / _SLOWEST_UNSEEN) if count is None else 0.0
        return self._stalled - unseen


class StalledClients:
    """One worker's requests that hold slots, and the refused uploads that it is discarding."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.holders: dict[Permit, Transfer] = {}
        self.discarding: dict[Transfer, float] = {}  # until when
        self.next_review, self._warn = -inf, warn
        self._reviewing = threading.Lock()

    def review(self, now: float) -> None:
        """Call it with no lock held."""
        if not self._reviewing.acquire(blocking=False):
            return
        try:
            self.next_review = now + _REVIEW_EVERY
            for transfer, until in self.discarding.copy().items():
                if now >= until and transfer in self.discarding:
                    connections.shut_down(transfer.descriptor(), socket.SHUT_RD)
            for permit, transfer in self.holders.copy().items():
                is_stalled = transfer.stalled_for(now) >= (
                    permit.route.settings.stall_timeout or inf
                )
                if is_stalled and any(cap.looks_full() for cap in permit.route.caps):
                    self._cut(permit, transfer)
        finally:
            self._reviewing.release()

    def _cut(self, permit: "Permit", transfer: Transfer) -> None:
        # It must never go on without its slots, or stalling would be a way past the cap.
        transfer.is_cut = permit.client_left = True
        connections.shut_down(transfer.descriptor(), socket.SHUT_RDWR)
        permit.lose_slots()
        self._warn(f"a client that stalled on {permit.route.name!r} was cut off, to free its slot")
