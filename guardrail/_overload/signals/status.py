"""Which signal a worker reads waits from, and the warning when it has none."""

import time
from math import inf

from guardrail._core.context import GuardContext

_WARNING = (
    "this worker cannot see how long requests wait in front of it, so it cannot shed that "
    "overload; have the proxy send X-Request-Start, and set request_start_header"
)
# A probe may bypass the proxy, and lack its header. So a signal is lost only after both of these.
_MISSES, _SECONDS = 10, 60.0


class WaitSignalStatus:
    """One worker's signal, as its status shows it."""

    def __init__(self) -> None:
        self._signal: str | None = None  # until it is known
        self._seen_at, self._misses = -inf, 0

    def configure(self, context: GuardContext, is_needed: bool, expects_a_header: bool) -> None:
        """Adopts a new store or settings. The signal `is_needed` if the guard sheds overload."""
        self._context, self._is_needed, self._expects_a_header = (
            context,
            is_needed,
            expects_a_header,
        )
        self._publish()

    def note(self, signal: str) -> None:
        """Records the signal that one request had."""
        if signal != "none":
            self._seen_at, self._misses = time.monotonic(), 0
        elif not self._context.is_serving:
            return
        elif self._signal or self._expects_a_header:
            self._misses += 1
            if self._misses < _MISSES or time.monotonic() - self._seen_at < _SECONDS:
                return
        if signal != self._signal:
            self._signal = signal
            self._publish()

    def _publish(self) -> None:
        status = self._context.status
        status.signal = (self._signal or "none").encode()
        status.blind = self._signal == "none" and self._is_needed
        if status.blind:
            self._context.reporter.once(_WARNING)
