"""When a circuit breaker opens, and how it closes again."""

import re
from collections.abc import Iterable
from typing import Annotated, Self, TypedDict, Unpack

from pydantic import PlainValidator, model_validator

from guardrail._config.model import Model
from guardrail._config.values import (
    Count,
    DurationLike,
    OptionalCount,
    OptionalDuration,
    OptionalRatio,
    PositiveDuration,
    or_off,
    several,
    whole_number,
)

MOST_PROBES = 100
SERVER_ERRORS = frozenset(range(500, 600))
_LONGEST_COUNT_WINDOW = 100_000


class BreakerOptions(TypedDict, total=False):
    error_rate: float | None
    error_count: int | None
    slow_call_duration: DurationLike | None
    slow_call_rate: float | None
    min_calls: int
    window: DurationLike
    window_calls: int | None
    open_for: DurationLike
    max_open_for: DurationLike | None
    probes: int
    probe_timeout: DurationLike
    failure_statuses: Iterable[int]


def _statuses(value: object) -> frozenset[int]:
    if isinstance(value, str) and (run := re.fullmatch("([0-9]{3}) to ([0-9]{3})", value)):
        first, last = sorted(map(int, run.groups()))
        value = range(first, last + 1)
    return SERVER_ERRORS if value is None else frozenset(several(whole_number(100, 599))(value))


class Breaker(Model):
    """Stops calling a route that fails or hangs, and tries it again after a cool-down.

    `Breaker()` opens when half of at least 20 calls in 10 s fail. Add `slow_call_duration`
    to count slow and hung calls as well.
    """

    error_rate: OptionalRatio = 0.5
    error_count: OptionalCount = None
    slow_call_duration: OptionalDuration = None
    slow_call_rate: OptionalRatio = 0.5
    min_calls: Count = 20
    window: PositiveDuration = 10.0
    window_calls: Annotated[
        int | None, PlainValidator(or_off(whole_number(1, _LONGEST_COUNT_WINDOW)))
    ] = None
    open_for: PositiveDuration = 10.0
    max_open_for: OptionalDuration = None
    probes: Annotated[int, PlainValidator(whole_number(1, MOST_PROBES))] = 3
    probe_timeout: PositiveDuration = 30.0
    failure_statuses: Annotated[frozenset[int], PlainValidator(_statuses)] = SERVER_ERRORS

    def __init__(self, **options: Unpack[BreakerOptions]) -> None:
        super().__init__(**options)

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
