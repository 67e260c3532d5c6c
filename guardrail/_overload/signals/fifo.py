"""How long requests wait in a first-in, first-out queue of which only the length can be read."""

from collections import deque

# The background thread looks several times in this time. After a longer gap, the queue may have
# emptied and filled again unseen.
_LONGEST_GAP = 1.5


class FifoPositions:
    """The positions that the queue's tail had reached, each with the time when it was seen there.

    A request's position is the number of requests that have left the queue, itself included. One
    that has not passed a mark had already arrived when the mark was made.
    """

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()
        self._looked_at = 0.0

    def advance(self, now: float, position: int, length: int) -> float:
        """Marks the tail. Returns how long, at least, the request at `position` has waited."""
        marks, tail, since = self._marks, position + length, now
        if not length or now - self._looked_at > _LONGEST_GAP:
            marks.clear()
        self._looked_at = now
        # Entries that left uncounted make the tail move back, and no mark may lie beyond it.
        while marks and marks[-1][1] >= tail:
            since = marks.pop()[0]
        if length:
            marks.append((since, tail))
        while marks and marks[0][1] < position:
            marks.popleft()
        return now - marks[0][0] if marks else 0.0
