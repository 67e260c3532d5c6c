"""How often, and how soon, a failed call to a dependency is tried again."""

from typing import Annotated, Self

from pydantic import model_validator

from guardrail._config.model import Model
from guardrail._config.signatures import default
from guardrail._config.values import Count, Duration, Ratio, between


class Retry(Model):
    """Tries a failed call again, without multiplying an outage.

    `attempts` includes the first. Over any span of time, retries number at most `budget` of
    the calls, plus `budget_floor`.
    """

    attempts: Annotated[int, between(1, 100)] = 3
    backoff: Duration = default(0.1)
    max_backoff: Duration = default(5.0)
    budget: Ratio = 0.1
    budget_floor: Count = 10

    @model_validator(mode="after")
    def _can_back_off(self) -> Self:
        if self.backoff > self.max_backoff:
            raise ValueError(
                f"backoff={self.backoff:g}s is above max_backoff={self.max_backoff:g}s; "
                "raise max_backoff"
            )
        return self
