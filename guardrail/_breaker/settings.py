"""When a circuit breaker opens, and how it closes again."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import model_validator

from guardrail._config.model import Model
from guardrail._config.signatures import Converted, default
from guardrail._config.values import (
    SERVER_ERRORS,
    Choice,
    Count,
    Mode,
    OptionalDuration,
    OrOff,
    PositiveDuration,
    Ratio,
    Statuses,
    between,
)

MOST_PROBES = 100


class Breaker(Model):
    """Stops calling a route that fails or hangs, and tries it again after a cool-down.

    `Breaker()` opens when half of the calls of the last 10 s have failed. Where those are fewer
    than 20, it goes by the last 20 within ten minutes. Add `slow_call_duration` to count slow and
    hung calls as well. With `scope="cluster"`, all servers open and close together.
    """

    error_rate: OrOff[Ratio] = 0.5
    error_count: OrOff[Count] = None
    slow_call_duration: OptionalDuration = default(None)
    slow_call_rate: OrOff[Ratio] = 0.5
    min_calls: Count = 20
    window: PositiveDuration = default(10.0)
    window_calls: OrOff[Annotated[int, between(1, 100_000)]] = None
    open_for: PositiveDuration = default(10.0)
    max_open_for: OptionalDuration = default(None)
    probes: Annotated[int, between(1, MOST_PROBES)] = 3
    probe_timeout: PositiveDuration = default(30.0)
    failure_statuses: Converted[Iterable[int], Statuses] = default(SERVER_ERRORS)
    scope: Choice[Literal["server", "cluster"]] = "server"
    mode: Choice[Mode] | None = None  # or else its rule's

    @property
    def reaches_back(self) -> bool:
        """Whether its window grows until it has `min_calls` calls, as one that is not set does."""
        return not self.window_calls and "window" not in self.model_fields_set

    def __eq__(self, other: object) -> bool:
        # pydantic may compare only values, and `window=10` is not the default.
        is_alike = isinstance(other, Breaker) and self.reaches_back == other.reaches_back
        return is_alike and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash(tuple(self.__dict__.values()))

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        given = self.model_fields_set
        judges_slow_calls = self.slow_call_duration and self.slow_call_rate
        if self.window_calls:
            if "window" in given:
                raise ValueError("window and window_calls are both given; keep one of them")
            ratios_from = self.min_calls if self.error_rate or judges_slow_calls else 0
            for field, needed in ("min_calls", ratios_from), ("error_count", self.error_count):
                if needed and needed > self.window_calls:
                    raise ValueError(
                        f"{field}={needed} is above window_calls={self.window_calls}, so it is "
                        f"never reached; lower {field} or raise window_calls"
                    )
        if self.max_open_for and self.max_open_for < self.open_for:
            raise ValueError(
                f"max_open_for={self.max_open_for:g}s is below open_for={self.open_for:g}s; "
                "raise it or leave it out"
            )
        if "slow_call_rate" in given and self.slow_call_rate and not self.slow_call_duration:
            raise ValueError(
                f"slow_call_rate={self.slow_call_rate} does nothing alone; add slow_call_duration"
            )
        if not (self.error_rate or self.error_count or judges_slow_calls):
            raise ValueError(
                "this breaker could never open; give error_rate, error_count or slow_call_duration"
            )
        return self
