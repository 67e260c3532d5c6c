"""Help for testing a guarded app."""

from guardrail._config.values import DurationLike, duration
from guardrail._runtime.clearing import clear_everything


def clear_all() -> None:
    """Does `Guard.clear` for every guard of this process, and resets every `Dependency`.

    That includes guards that a middleware has built. It raises RuntimeError on a real server.
    """
    clear_everything()


class ManualClock:
    """Time that moves only when told to: `Guard(clock=clock)`, then `clock.advance(10)`.

    It drives breakers, latencies, rate limits and overrides. Waiting for a slot, pacing and
    `response_timeout` take real time.
    """

    def __init__(self, start: float = 0.0) -> None:
        # Whole nanoseconds, so that ten steps of 0.1 s make exactly one second.
        self._nanoseconds = round(duration(start) * 1e9)

    def __call__(self) -> float:
        return self._nanoseconds / 1e9

    def advance(self, seconds: DurationLike) -> None:
        self._nanoseconds += round(duration(seconds) * 1e9)
