"""The budgets and settings of the requests that match one pattern."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, StrictBool, WrapValidator, model_validator

from guardrail._breaker.settings import Breaker
from guardrail._cache.settings import ResponseCache
from guardrail._cap.settings import Cap
from guardrail._config.counted import PER, Function, function_or_its_name
from guardrail._config.errors import ConfigError, Problem
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._config.signatures import Converted, default
from guardrail._config.values import (
    Choice,
    Count,
    DurationLike,
    HeaderName,
    Mode,
    Name,
    OptionalDuration,
    OrOff,
    Seconds,
    Several,
    between,
    lowercase,
)
from guardrail._rate_limit.settings import RateLimit

Priority = Literal["low", "normal", "high"]
Release = Literal["end", "response"]
TimedUntil = Literal["response", "first_chunk"]

BUDGETS = frozenset({"max_concurrency", "max_queue_size", "rate_limit", "limits"})


def _budget(value: object) -> object:
    if value is False:
        raise ValueError(
            "False cannot lift a budget, since those of all matching rules add up; "
            "leave it out, or write exempt=True"
        )
    return value


def _say_who(limits: tuple[RateLimit, ...]) -> tuple[RateLimit, ...]:
    if any(each.per is None for each in limits):
        raise ConfigError(Problem(("per",), f"say who is counted; write {PER}"))
    return limits


def _caps(value: Any, handler: Callable[[object], object]) -> object:
    if not isinstance(value, Cap | Mapping | list | tuple):
        return handler(value)
    several = value if isinstance(value, list | tuple) else [value]
    caps = tuple(Cap(each) if isinstance(each, int) else Cap.read(each) for each in several)
    if len({each.per for each in caps}) < len(caps):
        raise ValueError("two of these caps count the same requests; keep the smaller")
    if any(each.is_total and each.fallback for each in caps):
        raise ValueError("a cap on everybody uses its rule's fallback; move it there")
    return caps or None


def _priority(value: object, handler: Callable[[object], object]) -> object:
    is_a_function = callable(value) or lowercase(value).startswith("function")
    return function_or_its_name(value) if is_a_function else handler(value)


_Priority = Annotated[Choice[Priority], WrapValidator(_priority)]
_QueueingTime = Annotated[Seconds, BeforeValidator(lambda value: 0 if value is False else value)]
_Breaker = Annotated[Breaker, BeforeValidator(lambda value: {} if value is True else value)]
_RateLimits = Annotated[Several[RateLimit], BeforeValidator(_budget), AfterValidator(_say_who)]
_Caps = Annotated[Count | None, BeforeValidator(_budget), WrapValidator(_caps)]


class CallLimits(Model):
    """The limits that apply both to incoming requests and to calls to a `Dependency`."""

    max_concurrency: Converted[int | Cap | Sequence[int | Cap] | None, _Caps] = default(None)
    max_queue_size: Annotated[int, between(0)] | None = None
    max_queueing_time: Converted[DurationLike | None, _QueueingTime] = default(0.0)
    breaker: Converted[Breaker | bool | None, OrOff[_Breaker]] = default(None)
    mode: Choice[Mode] = "enforce"


class Limits(CallLimits):
    """What `Guard` and `Rule` have in common. `None` is the same as leaving a setting out."""

    rate_limit: Converted[RateLimit | Sequence[RateLimit] | None, _RateLimits] = default(())
    fallback: Converted[Fallback | Literal[False] | None, OrOff[Fallback]] = default(None)
    adaptive: StrictBool = True
    priority: Converted[Priority | Function | None, _Priority] = default("normal")
    release: Choice[Release] = "end"
    response_timeout: OptionalDuration = default(None)
    client_timeout: OptionalDuration = default(None)
    deadline_header: Converted[str | Literal[False] | None, OrOff[HeaderName]] = default(None)
    cancel_on_disconnect: StrictBool = False
    stall_timeout: OptionalDuration = default(10.0)
    timed_until: Choice[TimedUntil] = "response"
    warm_up: OptionalDuration = default(None)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: dict[str, object]) -> dict[str, object]:
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}

    @model_validator(mode="after")
    def _queue_has_a_cap(self) -> Self:
        if self.max_queue_size is not None and self.total_cap is None:
            raise ValueError(
                f"max_queue_size={self.max_queue_size} has no cap to queue for; "
                "add max_concurrency beside it"
            )
        return self

    @property
    def caps(self) -> tuple[Cap, ...]:
        given: Any = self.max_concurrency
        return (Cap.model_construct(limit=given),) if isinstance(given, int) else given or ()

    @property
    def total_cap(self) -> Cap | None:
        """The cap on everybody together, which has the queue."""
        return next((each for each in self.caps if each.is_total), None)

    @property
    def limit_names(self) -> tuple[str, ...]:
        """The named limits that apply wherever these settings do."""
        return ()

    def has_budgets(self) -> bool:
        return bool(self.max_concurrency or self.rate_limit or self.limit_names)

    def has_something_to_warm(self) -> bool:
        totals = (x for x in self.rate_limit if x.per == "all")
        rates = (rate for x in totals for own in (x.rate, *x.plans.values()) for rate in own)
        is_timed = self.breaker and self.breaker.slow_call_duration
        return bool(self.caps or is_timed or any(rate.period < 3600 for rate in rates))

    def protects(self) -> bool:
        """Whether these settings hold a cap, a rate limit, a breaker or a timeout."""
        return self.has_budgets() or bool(self.breaker or self.response_timeout)


class Rule(Limits):
    """What applies to the requests that match a pattern.

    Budgets (`max_concurrency`, `rate_limit`) add up over all matching rules. Every other setting
    comes from the most specific rule that gives it, and `False` turns an inherited one off.
    """

    exempt: StrictBool = False
    cache: Converted[ResponseCache | Literal[False] | None, OrOff[ResponseCache]] = default(None)
    limits: Converted[str | Sequence[str] | None, Several[Name]] = default(())

    @property
    def limit_names(self) -> tuple[str, ...]:
        return self.limits

    def protects(self) -> bool:
        return super().protects() or bool(self.cache)

    @model_validator(mode="after")
    def _exempt_has_no_limits(self) -> Self:
        if self.exempt and self.protects():
            raise ValueError("exempt=True would cancel this rule's own limits; keep one of them")
        return self
