"""Which signal a worker reads waits from, and the warning when it has none."""

import time
from math import inf
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from guardrail._runtime.runtime import Runtime

_WARNING = (
    "this worker cannot see how long requests wait in front of it, so it cannot shed that "
    "overload; have the proxy send X-Request-Start, and set request_start_header"
)
# A probe may bypass the proxy, and lack its header. So a signal is lost only after both of these.
_MISSES, _SECONDS = 10, 60.0


class WaitSignalStatus:
    """One worker's signal, as its status shows it."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._signal: str | None = None  # until it is known
        self._seen_at, self._misses = -inf, 0

    def note(self, signal: str) -> None:
        """Takes in the signal that one request had."""
        if signal != "none":
            self._seen_at, self._misses = time.monotonic(), 0
        elif not self._runtime.sharing.server:
            return
        elif self._signal or self._runtime.settings.request_start_header:
            self._misses += 1
            if self._misses < _MISSES or time.monotonic() - self._seen_at < _SECONDS:
                return
        if signal != self._signal:
            self._signal = signal
            self.publish()

    def publish(self) -> None:
        """Call it also when the settings or the store have changed."""
        runtime = self._runtime
        status = runtime.state.status
        status.signal = (self._signal or "none").encode()
        status.blind = self._signal == "none" and runtime.settings.adaptive
        if status.blind:
            runtime.reporter.once(_WARNING)
