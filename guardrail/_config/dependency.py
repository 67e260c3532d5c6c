"""Everything that `Dependency` takes."""

from collections.abc import Callable, Sequence
from inspect import iscoroutinefunction
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import PlainValidator, model_validator

from guardrail._config.breaker import Breaker
from guardrail._config.errors import ConfigError, Problem, shown
from guardrail._config.model import Model
from guardrail._config.retry import Retry
from guardrail._config.rule import Rule
from guardrail._config.settings import Clock
from guardrail._config.values import (
    Count,
    DurationLike,
    OptionalDuration,
    function,
    one_of,
    or_off,
    plain_name,
    several,
)

Exceptions = tuple[type[Exception], ...]

# These mean what they mean on a rule, and are checked as a rule's are.
LIMITS = ("breaker", "max_concurrency", "max_queue_size", "max_queueing_time")
_THREADS = 10


class DependencyOptions(TypedDict, total=False):
    breaker: Breaker | bool | None
    max_concurrency: int | None
    max_queue_size: int | None
    max_queueing_time: DurationLike | None
    isolation: Literal["semaphore", "thread"]
    timeout: DurationLike | None
    retry: Retry | bool | None
    record_exceptions: type[Exception] | Sequence[type[Exception]] | None
    ignore_exceptions: type[Exception] | Sequence[type[Exception]] | None
    record_result: Callable[[Any], object] | None
    health_check: Callable[[], object] | None
    clock: Clock | None


def _retry(value: object) -> Retry:
    if type(value) is int:
        raise ValueError(f"{value} is not a Retry; write Retry(attempts={value}), or True")
    return Retry() if value is True else Retry.read(value)


def _exception(value: object) -> type[Exception]:
    if not (isinstance(value, type) and issubclass(value, Exception)):
        raise ValueError(f"{shown(value)} is not a subclass of Exception; pass one, like OSError")
    return value


def _result_test(value: object) -> Any:
    if iscoroutinefunction(value):
        raise ValueError(f"{shown(value)} is async and is not awaited; pass a plain function")
    return function(value)


class DependencySettings(Model):
    model_config = {"title": "Dependency"}

    name: Annotated[str, PlainValidator(plain_name)]
    breaker: Any = None
    max_concurrency: Any = None
    max_queue_size: Any = None
    max_queueing_time: Any = None
    isolation: Annotated[Literal["semaphore", "thread"], one_of("semaphore", "thread")] = (
        "semaphore"
    )
    timeout: OptionalDuration = None
    retry: Annotated[Retry | None, PlainValidator(or_off(_retry))] = None
    record_exceptions: Annotated[Exceptions | None, PlainValidator(or_off(several(_exception)))] = (
        None
    )
    ignore_exceptions: Annotated[Exceptions, PlainValidator(several(_exception))] = ()
    record_result: Annotated[
        Callable[[Any], object] | None, PlainValidator(or_off(_result_test))
    ] = None
    health_check: Annotated[Callable[[], object] | None, PlainValidator(or_off(function))] = None
    clock: Annotated[Clock | None, PlainValidator(or_off(function))] = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_fallback(cls, given: dict[str, object]) -> dict[str, object]:
        for name in sorted(given.keys() & Protection.model_fields.keys() - cls.model_fields.keys()):
            remedy = f"each function has its own; write @dependency.protect({name}=...)"
            raise ConfigError(Problem((name,), remedy))
        return given

    def rule(self) -> Rule:
        defaults: dict[str, Any] = {"breaker": True, "adaptive": False}
        if self.isolation == "thread":
            defaults["max_concurrency"] = _THREADS
        given = {name: value for name in LIMITS if (value := getattr(self, name)) is not None}
        return Rule.read(defaults | given)

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        rule = self.rule()
        if self.health_check and not rule.breaker:
            raise ValueError("health_check runs before a breaker's probes; remove breaker=False")
        if rule.max_queueing_time and not rule.max_concurrency:
            raise ValueError("max_queueing_time has no cap to queue for; add max_concurrency")
        return self


class Protection(Model):
    """What `protect` and `guarded` take."""

    model_config = {"title": "protect"}

    fallback: Annotated[Callable[..., Any] | None, PlainValidator(or_off(function))] = None
    last_good: OptionalDuration = None
    last_good_size: Count = 1000
    timeout: OptionalDuration = None
