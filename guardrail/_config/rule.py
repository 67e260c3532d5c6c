"""The budgets and settings of the requests that match one pattern."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypedDict, Unpack

from pydantic import PlainValidator, model_validator

from guardrail._config.breaker import Breaker
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._config.rate_limit import RateLimit
from guardrail._config.values import (
    DurationLike,
    Flag,
    OptionalDuration,
    duration,
    one_of,
    or_off,
    several,
    whole_number,
)

Priority = Literal["low", "normal", "high"]
Release = Literal["end", "response"]
Mode = Literal["enforce", "shadow", "off"]

BUDGETS = frozenset({"max_concurrency", "max_queue_size", "rate_limit"})


class LimitOptions(TypedDict, total=False):
    max_concurrency: int | None
    max_queue_size: int | None
    rate_limit: RateLimit | Sequence[RateLimit] | None
    max_queueing_time: DurationLike | None
    breaker: Breaker | Literal[False] | None
    fallback: Fallback | Literal[False] | None
    adaptive: bool
    priority: Priority
    release: Release
    response_timeout: DurationLike | None
    mode: Mode


class RuleOptions(LimitOptions, total=False):
    exempt: bool


def _budget(value: object) -> object:
    if value is False:
        raise ValueError(
            "False cannot lift a budget, since those of all matching rules add up; "
            "leave it out, or write exempt=True"
        )
    return value


def _breaker(value: object) -> Breaker:
    return Breaker() if value is True else Breaker.read(value)


class Limits(Model):
    """What `Guard` and `Rule` have in common. `None` is the same as leaving a setting out."""

    max_concurrency: Annotated[
        int | None, PlainValidator(lambda v: whole_number(1)(_budget(v)))
    ] = None
    max_queue_size: Annotated[int | None, PlainValidator(whole_number(0))] = None
    rate_limit: Annotated[
        tuple[RateLimit, ...], PlainValidator(lambda v: several(RateLimit.read)(_budget(v)))
    ] = ()
    max_queueing_time: Annotated[float, PlainValidator(lambda v: or_off(duration)(v) or 0.0)] = 0.0
    breaker: Annotated[Breaker | None, PlainValidator(or_off(_breaker))] = None
    fallback: Annotated[Fallback | None, PlainValidator(or_off(Fallback.read))] = None
    adaptive: Flag = True
    priority: Annotated[Priority, one_of("low", "normal", "high")] = "normal"
    release: Annotated[Release, one_of("end", "response")] = "end"
    response_timeout: OptionalDuration = None
    mode: Annotated[Mode, one_of("enforce", "shadow", "off")] = "enforce"

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: dict[str, object]) -> dict[str, object]:
        known = cls.model_fields
        return {k: v for k, v in given.items() if v is not None or k not in known}

    @model_validator(mode="after")
    def _queue_has_a_cap(self) -> Self:
        if self.max_queue_size is not None and self.max_concurrency is None:
            raise ValueError(
                f"max_queue_size={self.max_queue_size} has no cap to queue for; "
                "add max_concurrency beside it"
            )
        return self

    def protects(self) -> bool:
        return bool(
            self.max_concurrency or self.rate_limit or self.breaker or self.response_timeout
        )


class Rule(Limits):
    """What applies to the requests that match a pattern.

    Budgets (`max_concurrency`, `rate_limit`) add up over all matching rules. Every other setting
    comes from the most specific rule that gives it, and `False` turns an inherited one off.
    """

    exempt: Flag = False

    def __init__(self, **options: Unpack[RuleOptions]) -> None:
        Model.__init__(self, **options)

    @model_validator(mode="after")
    def _exempt_has_no_limits(self) -> Self:
        if self.exempt and self.protects():
            raise ValueError("exempt=True would cancel this rule's own limits; keep one of them")
        return self
