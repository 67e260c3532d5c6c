"""Requests that hang or poll. They wait in no queue, so they do not count against the limit."""

_OUTLASTS = 8  # latencies, and no less than a second
_ROUNDING = 1e-6


class Stragglers:
    """Counts those that are left of the requests once in flight, when no more of them end."""

    def __init__(self) -> None:
        self.count = self._left = 0
        self._since = self._last_ended = 0.0

    def note_end(self, now: float, latency: float | None) -> None:
        """A cancelled request has no `latency`, and may be one of them."""
        if latency is None or now - latency < self._since - _ROUNDING:
            self._left, self._last_ended = max(0, self._left - 1), now
            self.count = min(self.count, self._left)

    def review(self, now: float, in_flight: int, latency: float) -> None:
        if now - self._last_ended > max(1.0, _OUTLASTS * latency):
            self.count, self._left = min(self._left, in_flight), in_flight
            self._since = self._last_ended = now
