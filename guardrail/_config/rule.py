"""The budgets and settings of the requests that match one pattern."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, StrictBool, model_validator

from guardrail._config.breaker import Breaker
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._config.rate_limit import RateLimit
from guardrail._config.signatures import Converted, default
from guardrail._config.values import (
    Choice,
    Count,
    DurationLike,
    Mode,
    OptionalDuration,
    OrOff,
    Seconds,
    Several,
    between,
)

Priority = Literal["low", "normal", "high"]
Release = Literal["end", "response"]
TimedUntil = Literal["response", "first_chunk"]

BUDGETS = frozenset({"max_concurrency", "max_queue_size", "rate_limit"})


def _budget(value: object) -> object:
    if value is False:
        raise ValueError(
            "False cannot lift a budget, since those of all matching rules add up; "
            "leave it out, or write exempt=True"
        )
    return value


_QueueingTime = Annotated[Seconds, BeforeValidator(lambda value: 0 if value is False else value)]
_Breaker = Annotated[Breaker, BeforeValidator(lambda value: {} if value is True else value)]
_RateLimits = Annotated[Several[RateLimit], BeforeValidator(_budget)]


class CallLimits(Model):
    """The limits that apply both to incoming requests and to calls to a `Dependency`."""

    max_concurrency: Annotated[Count | None, BeforeValidator(_budget)] = None
    max_queue_size: Annotated[int, between(0)] | None = None
    max_queueing_time: Converted[DurationLike | None, _QueueingTime] = default(0.0)
    breaker: Converted[Breaker | bool | None, OrOff[_Breaker]] = default(None)
    mode: Choice[Mode] = "enforce"


class Limits(CallLimits):
    """What `Guard` and `Rule` have in common. `None` is the same as leaving a setting out."""

    rate_limit: Converted[RateLimit | Sequence[RateLimit] | None, _RateLimits] = default(())
    fallback: Converted[Fallback | Literal[False] | None, OrOff[Fallback]] = default(None)
    adaptive: StrictBool = True
    priority: Choice[Priority] = "normal"
    release: Choice[Release] = "end"
    response_timeout: OptionalDuration = default(None)
    client_timeout: OptionalDuration = default(None)
    stall_timeout: OptionalDuration = default(10.0)
    timed_until: Choice[TimedUntil] = "response"

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: dict[str, object]) -> dict[str, object]:
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}

    @model_validator(mode="after")
    def _queue_has_a_cap(self) -> Self:
        if self.max_queue_size is not None and self.max_concurrency is None:
            raise ValueError(
                f"max_queue_size={self.max_queue_size} has no cap to queue for; "
                "add max_concurrency beside it"
            )
        return self

    def has_budgets(self) -> bool:
        return bool(self.max_concurrency or self.rate_limit)

    def protects(self) -> bool:
        """Whether these settings hold a cap, a rate limit, a breaker or a timeout."""
        return self.has_budgets() or bool(self.breaker or self.response_timeout)


class Rule(Limits):
    """What applies to the requests that match a pattern.

    Budgets (`max_concurrency`, `rate_limit`) add up over all matching rules. Every other setting
    comes from the most specific rule that gives it, and `False` turns an inherited one off.
    """

    exempt: StrictBool = False

    @model_validator(mode="after")
    def _exempt_has_no_limits(self) -> Self:
        if self.exempt and self.protects():
            raise ValueError("exempt=True would cancel this rule's own limits; keep one of them")
        return self
