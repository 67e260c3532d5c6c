"""How many requests, in how long, and who is counted."""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from guardrail._config.errors import ConfigError, Problem, shown, suggestion
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._config.signatures import Converted, default
from guardrail._config.values import (
    LARGEST_COUNT,
    NUMBER,
    TOKEN,
    Choice,
    Count,
    Duration,
    Mode,
    OrOff,
    positive_duration,
    unit_seconds,
)
from guardrail._config.wording import refused_as

KeyFunction = Callable[[Any], object | Awaitable[object]]
CostFunction = Callable[[Any], int]

_RATE = re.compile(rf"([0-9]{{1,10}})\s*+(?:/|per)\s*+({NUMBER})?\s*+([a-z]+)")
_PER = '"client", "all", "header:NAME" or a function'
_MOST_RATES = 10


class Rate(NamedTuple):
    """At most `limit` requests in `period` seconds."""

    limit: int
    period: float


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
            if not 1 <= (limit := int(found[1])) <= LARGEST_COUNT:
                remedy = f"write a whole number from 1 to {LARGEST_COUNT:,}"
                raise ValueError(f"{limit} cannot be used; {remedy}")
            rates.append(Rate(limit, period))
        except ValueError as error:
            raise ValueError(f"{shown(text)} is not a rate: {error}") from None
    return tuple(dict.fromkeys(rates))


def _per(value: object) -> object:
    if callable(value):
        return value
    if value is None:
        raise ValueError(f"say who is counted; write {_PER}")
    kind, colon, name = str(value).partition(":")
    kind = kind.strip().lower()
    if kind == "header" and colon:
        if not re.fullmatch(TOKEN, name.strip()):
            raise ValueError(f'{shown(name)} is not a header name; write one like "X-API-Key"')
        return f"header:{name.strip().lower()}"
    if kind in ("client", "all") and not colon:
        return kind
    hint = suggestion(kind, ("client", "all", "header:NAME"))
    raise ValueError(f"{shown(value)} is not {_PER}; {hint}")


_Rates = Converted[str, Annotated[tuple[Rate, ...], BeforeValidator(parse_rates)]]


class RateLimit(Model):
    """At most so many requests in any span of time: `RateLimit("5/minute", per="client")`.

    `burst` makes it a token bucket of that size. `max_wait` spaces requests evenly, and refuses
    only those that would wait longer.
    """

    rate: _Rates = Field(kw_only=False)
    per: Annotated[str | KeyFunction, BeforeValidator(_per)]
    burst: OrOff[Count] = None
    max_wait: Duration = default(0.0)
    cost: Annotated[Count | CostFunction, refused_as("whole_number", ge=1, le=LARGEST_COUNT)] = 1
    fallback: OrOff[Fallback] = None
    mode: Choice[Mode] | None = None  # or else its rule's

    if not TYPE_CHECKING:  # a type checker reads the signature from the fields

        def __init__(self, /, rate=None, *, per=None, **options):
            # Both are required. The defaults turn an omission into a message with a remedy.
            super().__init__(rate=rate, per=per, **options)

    @classmethod
    def _keywords(cls, value: object) -> dict[str, Any]:
        if isinstance(value, str):
            raise ValueError(
                f"{shown(value)} does not say who is counted; write "
                f'RateLimit({shown(value)}, per="client"), or in a file '
                f'{{ rate = {shown(value)}, per = "client" }}'
            )
        return super()._keywords(value)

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
