"""How often, and how soon, a failed call to a dependency is tried again."""

from typing import Annotated, Self, TypedDict, Unpack

from pydantic import PlainValidator, model_validator

from guardrail._config.model import Model
from guardrail._config.values import Duration, DurationLike, ratio, whole_number

_MOST_ATTEMPTS = 100


class RetryOptions(TypedDict, total=False):
    attempts: int
    backoff: DurationLike
    max_backoff: DurationLike
    budget: float
    budget_floor: int


class Retry(Model):
    """Tries a failed call again, without multiplying an outage.

    `attempts` includes the first. Over any span of time, retries number at most `budget` of
    the calls, plus `budget_floor`.
    """

    attempts: Annotated[int, PlainValidator(whole_number(1, _MOST_ATTEMPTS))] = 3
    backoff: Duration = 0.1
    max_backoff: Duration = 5.0
    budget: Annotated[float, PlainValidator(ratio)] = 0.1
    budget_floor: Annotated[int, PlainValidator(whole_number(1))] = 10

    def __init__(self, **options: Unpack[RetryOptions]) -> None:
        super().__init__(**options)

    @model_validator(mode="after")
    def _can_back_off(self) -> Self:
        if self.backoff > self.max_backoff:
            raise ValueError(
                f"backoff={self.backoff:g}s is above max_backoff={self.max_backoff:g}s; "
                "raise max_backoff"
            )
        return self
