"""The types that several settings share: durations, ratios, counts, choices and names."""

import re
from collections.abc import Callable, Iterator, Set
from datetime import timedelta
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from guardrail._config.errors import shown, suggestion
from guardrail._config.signatures import Converted
from guardrail._config.wording import refused_as

T = TypeVar("T")
DurationLike = float | str | timedelta
Clock = Callable[[], float]
Listener = Callable[[Any], object]
Mode = Literal["enforce", "shadow", "off"]

LARGEST_COUNT = 10**9
SERVER_ERRORS = frozenset(range(500, 600))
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
TOKEN = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
STRIPPED = AfterValidator(lambda text: text.strip())


def unit_seconds(unit: str) -> float:
    """The seconds in a unit of time, such as "ms" or "hours"."""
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
    """Like `duration`, but refuses zero."""
    if (seconds := duration(value)) < 1e-6:
        raise ValueError(f'{shown(value)} is no time at all; write a duration above 0, like "1s"')
    return seconds


def listed(value: object) -> object:
    """Lets one value stand for a list of one, and `None` for an empty list."""
    if isinstance(value, list | tuple | Set | range | Iterator):
        return value
    return () if value is None else (value,)


def lowercase(value: object) -> str:
    """The value as lowercase text, without the space around it."""
    return str(value).strip().lower()


def between(least: int, most: int = LARGEST_COUNT) -> object:
    """An annotation for a strict `int` from `least` to `most`."""
    return refused_as("whole_number", Field(strict=True, ge=least, le=most), ge=least, le=most)


def matching(pattern: str, error_type: str) -> object:
    """An annotation for a strict `str` that matches `pattern`. Space around it is dropped."""
    whole = Field(strict=True, pattern=re.compile(rf"\A\s*+(?:{pattern})\s*\Z"))
    return refused_as(error_type, whole, STRIPPED)


def _statuses(value: object) -> object:
    if isinstance(value, str) and (run := re.fullmatch("([0-9]{3}) to ([0-9]{3})", value)):
        first, last = sorted(map(int, run.groups()))
        return range(first, last + 1)
    return SERVER_ERRORS if value is None else listed(value)


# TOML has no null, so False turns a setting off as None does.
OrOff = Annotated[T | None, BeforeValidator(lambda value: None if value is False else value)]
Several = Annotated[tuple[T, ...], Field(fail_fast=True), BeforeValidator(listed)]
Choice = Annotated[T, refused_as("choice", BeforeValidator(lowercase))]

# Even a strict float takes anything that has __float__.
_REAL = BeforeValidator(lambda value: value if isinstance(value, int | float) else None)
Ratio = Annotated[float, refused_as("ratio", Field(strict=True, gt=0, le=1), _REAL)]
Count = Annotated[int, between(1)]
_Status = Annotated[int, between(100, 599)]
Statuses = Annotated[frozenset[_Status], Field(fail_fast=True), BeforeValidator(_statuses)]
Name = Annotated[str, matching("[A-Za-z0-9][A-Za-z0-9._-]{0,63}", "name")]
HeaderName = Annotated[str, matching(TOKEN, "header_name")]

_PositiveSeconds = Annotated[float, BeforeValidator(positive_duration)]
Seconds = Annotated[float, BeforeValidator(duration)]
Duration = Converted[DurationLike, Seconds]
PositiveDuration = Converted[DurationLike, _PositiveSeconds]
OptionalDuration = Converted[DurationLike | None, OrOff[_PositiveSeconds]]
