"""Everything that `Dependency` takes."""

from collections.abc import Callable, Sequence
from inspect import iscoroutinefunction
from types import UnionType
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictBool,
    WrapValidator,
    model_validator,
)

from guardrail._config.errors import ConfigError, Problem, shown
from guardrail._config.model import Model
from guardrail._config.signatures import Converted, default
from guardrail._config.values import Choice, Clock, Count, Name, OptionalDuration, OrOff, Several
from guardrail._rate_limit.settings import RateLimit
from guardrail._rules.rule import CallLimits, Rule
from guardrail.outbound._retry import Retry

Exceptions = tuple[type[Exception], ...]
ExceptionTest = Callable[[Exception], object]

LIMITS = (*CallLimits.model_fields, "rate_limit")
_THREADS = 10
_OF_A_REQUEST = {"plans", "plan", "exempt", "fallback", "count_statuses"}


def _retry(value: object) -> object:
    if type(value) is int:
        raise ValueError(f"{value} is not a Retry; write Retry(attempts={value}), or True")
    return {} if value is True else value


def _not_async(test: object) -> object:
    if iscoroutinefunction(test):
        raise ValueError(f"{shown(test)} is async and is not awaited; pass a plain function")
    return test


def _classes_or_a_function(value: object, handler: Callable[[object], object]) -> object:
    is_a_function = callable(value) and not isinstance(value, type | UnionType)
    return _not_async(value) if is_a_function else handler(value)


def _for_all_calls(limit: Any) -> object:
    if isinstance(limit, str):
        return RateLimit(limit, per="all")
    limit = RateLimit.read(limit)
    for name in sorted(limit.given().keys() & _OF_A_REQUEST):
        raise ConfigError(Problem((name,), "a call has no request to go by; leave it out"))
    if limit.per not in (None, "all") or not isinstance(limit.cost, int):
        raise ValueError("a dependency counts all its calls alike; leave out per and any function")
    return limit.model_copy(update={"per": "all"})


_RateLimits = Several[Annotated[RateLimit, PlainValidator(_for_all_calls)]]
_Retry = Annotated[Retry, BeforeValidator(_retry)]
_Given = type[Exception] | Sequence[type[Exception]] | ExceptionTest | None
_Which = Annotated[Several[type[Exception]], WrapValidator(_classes_or_a_function)]


class DependencySettings(CallLimits):
    """The arguments of `Dependency`."""

    model_config = {"title": "Dependency"}

    name: Name = Field(kw_only=False)
    isolation: Choice[Literal["semaphore", "thread"]] = "semaphore"
    timeout: OptionalDuration = default(None)
    use_deadline: StrictBool = False
    retry: Converted[Retry | bool | None, OrOff[_Retry]] = default(None)
    rate_limit: Converted[str | RateLimit | Sequence[RateLimit] | None, _RateLimits] = default(())
    max_retry_after: OptionalDuration = default(60.0)
    record_exceptions: Converted[_Given, OrOff[_Which]] = default(None)
    ignore_exceptions: Converted[_Given, _Which] = default(())
    record_result: OrOff[Annotated[Callable[[Any], object], AfterValidator(_not_async)]] = None
    health_check: OrOff[Callable[[], object]] = None
    clock: OrOff[Clock] = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_fallback(cls, given: dict[str, object]) -> dict[str, object]:
        for name in sorted(given.keys() & Protection.model_fields.keys() - cls.model_fields.keys()):
            remedy = f"each function has its own; write @dependency.protect({name}=...)"
            raise ConfigError(Problem((name,), remedy))
        return given

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_limits(cls, given: dict[str, object]) -> dict[str, object]:
        return {k: v for k, v in given.items() if v is not None or k not in LIMITS}

    def rule(self) -> Rule:
        """The limits as a `Rule`. The breaker is on by default, and a thread pool has a cap."""
        limits: dict[str, Any] = {"breaker": True, "adaptive": False}
        if self.isolation == "thread":
            limits["max_concurrency"] = _THREADS
        limits |= {name: value for name, value in self.given().items() if name in LIMITS}
        return Rule.read(limits | {"breaker": limits["breaker"] or False})

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        rule = self.rule()
        if self.health_check and not rule.breaker:
            raise ValueError("health_check runs before a breaker's probes; remove breaker=False")
        if not all(cap.is_total for cap in rule.caps):
            raise ValueError("a dependency's cap counts all its calls together; leave out per")
        if rule.max_queueing_time and not rule.max_concurrency:
            raise ValueError("max_queueing_time has no cap to queue for; add max_concurrency")
        return self


class Protection(Model):
    """What `protect` and `guarded` take."""

    model_config = {"title": "protect"}

    fallback: OrOff[Callable[..., Any]] = None
    last_good: OptionalDuration = default(None)
    last_good_size: Count = 1000
    coalesce: StrictBool = False
    key: OrOff[Annotated[Callable[..., object], AfterValidator(_not_async)]] = None
    timeout: OptionalDuration = default(None)

    @model_validator(mode="after")
    def _key_has_a_use(self) -> Self:
        if self.key and not (self.coalesce or self.last_good):
            raise ValueError("key tells which calls are equal; add coalesce=True or last_good")
        return self
