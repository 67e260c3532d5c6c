"""How many requests, in how long, and who is counted."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple, Self, TypedDict, Unpack

from pydantic import PlainValidator, model_validator

from guardrail._config.errors import ConfigError, Problem, shown, suggestion
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._config.values import (
    NUMBER,
    Duration,
    DurationLike,
    OptionalCount,
    header_name,
    or_off,
    positive_duration,
    unit_seconds,
    whole_number,
)

KeyFunction = Callable[[Any], object | Awaitable[object]]
CostFunction = Callable[[Any], int]

_RATE = re.compile(rf"([0-9]{{1,10}})\s*+(?:/|per)\s*+({NUMBER})?\s*+([a-z]+)")
_PER = '"client", "all", "header:NAME" or a function'
_MOST_RATES = 10


class Rate(NamedTuple):
    limit: int
    period: float


class RateLimitOptions(TypedDict, total=False):
    burst: int | None
    max_wait: DurationLike
    cost: int | CostFunction
    fallback: Fallback | None


def parse_rates(text: object) -> tuple[Rate, ...]:
    """Reads "100/minute", "100 per minute", "10/5 seconds" or "10/second;100/hour"."""
    parts = re.split("[;,]", text.lower().strip().rstrip(";")) if isinstance(text, str) else [""]
    if len(parts) > _MOST_RATES:
        raise ValueError(f"{shown(text)} has too many rates; keep at most {_MOST_RATES}")
    rates = []
    for part in parts:
        if not (found := _RATE.fullmatch(part.strip())):
            raise ValueError(f'{shown(text)} is not a rate; write "100/minute" or "10/5 seconds"')
        try:
            period = positive_duration(float(found[2] or 1) * unit_seconds(found[3]))
            rates.append(Rate(whole_number(1)(int(found[1])), period))
        except ValueError as error:
            raise ValueError(f"{shown(text)} is not a rate: {error}") from None
    return tuple(dict.fromkeys(rates))


def _per(value: Any) -> str | KeyFunction:
    if callable(value):
        function: KeyFunction = value
        return function
    if value is None:
        raise ValueError(f"say who is counted; write {_PER}")
    kind, colon, name = str(value).partition(":")
    kind = kind.strip().lower()
    if kind == "header" and colon:
        return f"header:{header_name(name, 'X-API-Key').lower()}"
    if kind in ("client", "all") and not colon:
        return kind
    hint = suggestion(kind, ("client", "all", "header:NAME"))
    raise ValueError(f"{shown(value)} is not {_PER}; {hint}")


def _cost(value: Any) -> int | CostFunction:
    cost: int | CostFunction = value if callable(value) else whole_number(1)(value)
    return cost


class RateLimit(Model):
    """At most so many requests in any span of time: `RateLimit("5/minute", per="client")`.

    `burst` makes it a token bucket of that size. `max_wait` spaces requests evenly, and refuses
    only those that would wait longer.
    """

    rate: Annotated[tuple[Rate, ...], PlainValidator(parse_rates)]
    per: Annotated[str | KeyFunction, PlainValidator(_per)]
    burst: OptionalCount = None
    max_wait: Duration = 0.0
    cost: Annotated[int | CostFunction, PlainValidator(_cost)] = 1
    fallback: Annotated[Fallback | None, PlainValidator(or_off(Fallback.read))] = None

    def __init__(
        self,
        rate: str | None = None,
        *,
        per: str | KeyFunction | None = None,
        **options: Unpack[RateLimitOptions],
    ) -> None:
        # Both are required. The defaults turn an omission into a message with a remedy.
        super().__init__(rate=rate, per=per, **options)

    @classmethod
    def read(cls, value: object) -> Self:
        if isinstance(value, str):
            raise ValueError(
                f"{shown(value)} does not say who is counted; write "
                f'RateLimit({shown(value)}, per="client"), or in a file '
                f'{{ rate = {shown(value)}, per = "client" }}'
            )
        return super().read(value)

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.burst and len(self.rate) > 1:
            raise ValueError(
                f"burst={self.burst} cannot serve several rates; write one RateLimit for each"
            )
        most = self.burst or min(rate.limit for rate in self.rate)
        if isinstance(self.cost, int) and self.cost > most:
            remedy = f"{self.cost} is above the {most} allowed, so nothing would pass; lower it"
            raise ConfigError(Problem(("cost",), remedy))
        return self
