"""The moment at which a request's client stops waiting, and the header that tells of it."""

import re
from dataclasses import dataclass

from guardrail._config.values import Clock

_MILLISECONDS = re.compile(r"[0-9]{1,12}(\.[0-9]{1,20})?")
_LONGEST = 86_400  # seconds; a longer one is more likely a timestamp
# Timers fire early, and the next service rounds its wait, so what ends this near has run out.
_SLACK = 0.02
_NEAR = 0.25  # a handler leaves itself a margin
_TIMED_OUT = 504


def read_header(value: str | None) -> float | None:
    """Returns a header's milliseconds as seconds, or None if it is malformed, negative or huge."""
    if not (value and _MILLISECONDS.fullmatch(value := value.strip())):
        return None
    return seconds if (seconds := float(value) / 1000) <= _LONGEST else None


def write_header(seconds: float) -> str:
    return str(int(min(seconds, _LONGEST) * 1000))


@dataclass(slots=True, eq=False)
class Deadline:
    """One request's deadline."""

    clock: Clock
    due: float
    is_callers: bool = False  # the header has set it, and not `client_timeout`
    was_read: bool = False  # by the handler or a dependency; until then it has changed nothing
    is_handlers: bool = False  # the handler has read it, and may give up early by it
    was_missed: bool = False  # a call has ended because of it, perhaps ahead of time

    def time_left(self) -> float:
        return max(0.0, self.due - self.clock())

    def is_over(self) -> bool:
        return self.was_missed or self.time_left() <= _SLACK

    def is_to_blame(self, status: int = 0) -> bool:
        """Returns whether a failure may be the doing of a deadline that the caller has chosen."""
        is_near = self.is_handlers and (status == _TIMED_OUT or self.time_left() < _NEAR)
        return self.is_callers and self.was_read and (is_near or self.is_over())
