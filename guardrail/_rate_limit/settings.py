"""How many requests, in how long, and who is counted."""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, tzinfo
from decimal import Decimal
from functools import lru_cache
from math import ceil, inf
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import Field, PlainValidator, StrictBool, StrictStr, WrapValidator, model_validator

from guardrail._config.counted import (
    FUNCTION,
    Exempt,
    NamedFunction,
    Per,
    describe_per,
    function_or_its_name,
)
from guardrail._config.errors import ConfigError, Problem, shown
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._config.signatures import Converted, default
from guardrail._config.values import (
    LARGEST_COUNT,
    NUMBER,
    Choice,
    Count,
    Duration,
    Mode,
    OrOff,
    Statuses,
    lowercase,
    positive_duration,
    unit_seconds,
)
from guardrail._config.wording import refused_as

CostFunction = Callable[[Any], float]

DAY, WEEK, MONTH = map(unit_seconds, ("day", "week", "month"))
_CALENDAR = {*map(unit_seconds, ("minute", "hour", "year")), DAY, WEEK, MONTH}
_UNIT_NAMES = {
    unit_seconds(n): n for n in ("second", "minute", "hour", "day", "week", "month", "year")
}
_RATE = re.compile(rf"([0-9]{{1,10}})\s*+(?:/|per)\s*+({NUMBER})?\s*+([a-z]+)")
_NUMBERS: Any = Real, Decimal
_MOST_RATES, _MOST_PLANS = 10, 100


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


def _plans(plans: object) -> dict[str, tuple[Rate, ...]]:
    if not (isinstance(plans, Mapping) and 0 < len(plans) <= _MOST_PLANS):
        raise ValueError(
            f'{shown(plans)} is not 1 to {_MOST_PLANS} plans; write {{"free": "60/minute"}}'
        )
    parsed = {}
    for name, rate in plans.items():
        try:
            is_unlimited = lowercase(rate) == "unlimited"
            parsed[str(getattr(name, "value", name))] = () if is_unlimited else parse_rates(rate)
        except ValueError as error:
            raise ConfigError(Problem((str(name),), str(error))) from None
    if not any(parsed.values()):
        raise ValueError("every plan is unlimited, so nothing would be limited; give one a rate")
    return parsed


def _written(rates: tuple[Rate, ...]) -> str:
    return ";".join(f"{rate.limit}/{rate.period:.9f}s" for rate in rates) or "unlimited"


@lru_cache(maxsize=1024)  # each refusal names its limit
def _readable(rates: tuple[Rate, ...]) -> str:
    return ";".join(f"{limit}/{_readable_period(period)}" for limit, period in rates) or "unlimited"


def _readable_period(period: float) -> str:
    """Returns such as "minute" or "15 minutes", in the largest unit that gives a whole number."""
    if period in _UNIT_NAMES:
        return _UNIT_NAMES[period]
    unit = max((each for each in _UNIT_NAMES if each <= DAY and not period % each), default=1.0)
    return f"{period / unit:.12g} {_UNIT_NAMES[unit]}s"


def _cost(value: object, handler: Callable[[object], object]) -> object:
    is_named = isinstance(value, str) and lowercase(value).startswith("function")
    return function_or_its_name(value) if is_named else handler(value)


_Rates = Converted[str, Annotated[tuple[Rate, ...], PlainValidator(parse_rates)]]
_Plans = Converted[
    Mapping[Any, str], Annotated[dict[str, tuple[Rate, ...]], PlainValidator(_plans)]
]
_Cost = Annotated[Count | CostFunction, refused_as("whole_number", ge=1, le=LARGEST_COUNT)]


def whole_cost(cost: Any) -> int:
    """Returns a cost, rounded up. Raises TypeError or ValueError for what cannot be spent."""
    if type(cost) is not int and (isinstance(cost, bool) or not isinstance(cost, _NUMBERS)):
        raise TypeError(f"cost: {shown(cost)} is not a number; pass one of 0 or more")
    if cost != cost or not 0 <= cost < inf:
        raise ValueError(f"cost: {shown(cost)} cannot be spent; pass a number of 0 or more")
    whole: int = ceil(cost)
    return whole if whole <= LARGEST_COUNT else LARGEST_COUNT + 1


class RateLimit(Model):
    """At most so many requests in any span of time: `RateLimit("5/minute", per="client")`.

    `burst` makes it a token bucket of that size. `max_wait` spaces requests evenly, and refuses
    only those that would wait longer. `plans` gives a rate for each plan, in place of the one.
    """

    rate: _Rates = Field(default=default(()), kw_only=False)
    per: Per = None  # only a named limit that no rule uses may leave it out
    plans: _Plans = default({})
    plan: NamedFunction = None
    burst: OrOff[Count] = None
    max_wait: Duration = default(0.0)
    window: Choice[Literal["sliding", "calendar"]] = "sliding"
    timezone: StrictStr = "UTC"
    cost: Converted[int | str | CostFunction, Annotated[_Cost, WrapValidator(_cost)]] = default(1)
    count_statuses: Converted[Iterable[int] | str, Statuses] = default(frozenset())
    exempt: Exempt = default(())
    fallback: OrOff[Fallback] = None
    headers: StrictBool = True
    mode: Choice[Mode] | None = None  # or else its rule's

    if not TYPE_CHECKING:  # a type checker reads the signature from the fields

        def __init__(self, /, rate=None, **options):
            # Leaving both out gives the message for a missing rate.
            has_plans = rate is None and "plans" in options
            super().__init__(**options) if has_plans else super().__init__(rate=rate, **options)

    @property
    def zone(self) -> tzinfo:
        return UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)

    def counts(self, status: int) -> bool:
        return not self.count_statuses or status in self.count_statuses

    def describe(self) -> str:
        plans = ", ".join(f"{name} {_readable(rates)}" for name, rates in self.plans.items())
        return (plans or _readable(self.rate)) + describe_per(self.per)

    def as_counted(self) -> dict[str, object]:
        """The settings that its counts depend on, as a file would hold them."""
        names = "burst", "max_wait", "window", "timezone", "mode"
        plans = {name: _written(rates) for name, rates in self.plans.items()}
        return {
            **({"plans": plans} if plans else {"rate": _written(self.rate)}),
            "per": f"{FUNCTION}any" if callable(self.per) else self.per or "client",
            **{name: value for name, value in self.given().items() if name in names},
        }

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
        rates = [*self.rate, *(rate for each in self.plans.values() for rate in each)]
        if self.rate and self.plans:
            raise ValueError("a rate and plans are both given; keep one of them")
        if self.plan and not self.plans:
            raise ValueError('plan has nothing to choose from; add plans={"free": "60/minute"}')
        if (self.burst or self.max_wait) and (self.plans or self.window == "calendar"):
            raise ValueError("burst and max_wait work only with one sliding rate; leave them out")
        if self.burst and len(self.rate) > 1:
            raise ValueError(
                f"burst={self.burst} cannot serve several rates; write one RateLimit for each"
            )
        most = self.burst or min(rate.limit for rate in rates)
        if isinstance(self.cost, int) and self.cost > most:
            remedy = f"{self.cost} is above the {most} allowed, so nothing would pass; lower it"
            raise ConfigError(Problem(("cost",), remedy))
        self._check_calendar(rates)
        return self

    def _check_calendar(self, rates: list[Rate]) -> None:
        if self.window != "calendar" and "timezone" in self.model_fields_set:
            raise ValueError('timezone does nothing alone; add window="calendar"')
        if self.window == "calendar" and any(rate.period not in _CALENDAR for rate in rates):
            raise ValueError(
                'a calendar window is one minute, hour, day, week, month or year; write "100/day"'
            )
        try:
            _ = self.zone
        except (LookupError, ValueError, OSError):
            remedy = 'write one like "Europe/Berlin", and install tzdata if the system has none'
            problem = f"{shown(self.timezone)} is not a known time zone; {remedy}"
            raise ConfigError(Problem(("timezone",), problem)) from None
