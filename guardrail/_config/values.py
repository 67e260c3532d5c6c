"""Durations, ratios, counts and choices, as people write them."""

import re
from collections.abc import Callable, Iterable, Iterator, Set
from datetime import timedelta
from typing import Annotated, Any, TypeVar

from pydantic import PlainValidator

from guardrail._config.errors import shown, suggestion

T = TypeVar("T")
DurationLike = float | str | timedelta

LARGEST_COUNT = 10**9
_DAY = 86_400.0
_LONGEST_DURATION = 366 * _DAY
_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec msecs millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        _DAY: "d day days",
        7 * _DAY: "w week weeks",
        30 * _DAY: "month months",
        365 * _DAY: "year years",
    }.items()
    for name in names.split()
}
NUMBER = r"(?:[0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})"
_DURATION = re.compile(rf"({NUMBER})\s*+([a-z]*)")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")


def unit_seconds(unit: str) -> float:
    if unit not in _UNITS:
        usual = ("ms", "second", "minute", "hour", "day")
        raise ValueError(f"{shown(unit)} is not a unit of time; {suggestion(unit, usual)}")
    return _UNITS[unit]


def duration(value: object) -> float:
    """Seconds, from a number, a `timedelta` or text such as "250ms"."""
    seconds: float
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and (found := _DURATION.fullmatch(value.strip().lower())):
        try:
            seconds = float(found[1]) * unit_seconds(found[2] or "s")
        except ValueError as error:
            raise ValueError(f"{shown(value)} is not a duration: {error}") from None
    else:
        raise ValueError(f'{shown(value)} is not a duration; write seconds, "250ms", "2s" or "1m"')
    if not 0 <= seconds <= _LONGEST_DURATION:
        raise ValueError(f"{shown(value)} is out of range; write a duration from 0 to a year")
    return float(seconds)


def positive_duration(value: object) -> float:
    if (seconds := duration(value)) < 1e-6:
        raise ValueError(f'{shown(value)} is no time at all; write a duration above 0, like "1s"')
    return seconds


def ratio(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        if 0 < value <= 1:
            return float(value)
        if 1 < value <= 100:
            raise ValueError(f"{value} is above 1; for {value:g}% write {value / 100:g}")
    raise ValueError(f"{shown(value)} is not a ratio; write a number above 0 and at most 1")


def whole_number(least: int, most: int = LARGEST_COUNT) -> Callable[[object], int]:
    def check(value: object) -> int:
        if isinstance(value, int) and not isinstance(value, bool) and least <= value <= most:
            return value
        unquoted = ", without quotes" if isinstance(value, str) else ""
        remedy = f"write a whole number from {least} to {most:,}{unquoted}"
        raise ValueError(f"{shown(value)} cannot be used; {remedy}")

    return check


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{shown(value)} cannot be used; write true or false, without quotes")
    return value


def header_name(value: object, example: str = "X-Request-Start") -> str:
    if not isinstance(value, str) or not TOKEN.fullmatch(value.strip()):
        raise ValueError(f'{shown(value)} is not a header name; write one like "{example}"')
    return value.strip()


def plain_name(value: object) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value.strip()):
        raise ValueError(f"{shown(value)} cannot be used; write up to 64 of A-Z a-z 0-9 . _ -")
    return value.strip()


def function(value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"{shown(value)} cannot be called; pass a function, in code")
    return value


def one_of(*choices: str) -> PlainValidator:
    def check(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"{shown(value)} is not a choice; {suggestion(choice, choices)}")
        return choice

    return PlainValidator(check)


def or_off(check: Callable[[Any], T]) -> Callable[[object], T | None]:
    """Lets `False` turn a setting off, as `None` does: TOML has no null."""
    return lambda value: None if value is None or value is False else check(value)


def several(check: Callable[[Any], T]) -> Callable[[object], tuple[T, ...]]:
    """Takes one value or a list of them, so that a lone string is never read letter by letter."""

    def check_each(value: object) -> tuple[T, ...]:
        values: Iterable[object] = (
            value if isinstance(value, list | tuple | Set | range | Iterator) else [value]
        )
        return () if value is None else tuple(check(each) for each in values)

    return check_each


Duration = Annotated[float, PlainValidator(duration)]
PositiveDuration = Annotated[float, PlainValidator(positive_duration)]
OptionalDuration = Annotated[float | None, PlainValidator(or_off(positive_duration))]
OptionalRatio = Annotated[float | None, PlainValidator(or_off(ratio))]
Count = Annotated[int, PlainValidator(whole_number(1))]
OptionalCount = Annotated[int | None, PlainValidator(or_off(whole_number(1)))]
Flag = Annotated[bool, PlainValidator(flag)]
