"""The rate-limit headers of an admitted request's response."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from guardrail._core.gate import Passage
from guardrail._core.refusal import RATE_HEADERS, RateValues

Text = TypeVar("Text", bound=str | bytes)

SHOWN = "rate values"  # the key of a permit's `RateValues` among its tokens
_NAMES = [name.lower() for name in RATE_HEADERS]
_REMAINING = _NAMES[1], _NAMES[1].encode()
_ALL = frozenset([*_NAMES, *map(str.encode, _NAMES)])


def rate_values(permit: Passage, later: Iterable[Passage]) -> RateValues | None:
    """Returns the headers' values for the limit with the least left or, among equals, the last."""
    tightest: RateValues | None = permit.tokens.get(SHOWN)
    for each in later:
        if (values := each.tokens.get(SHOWN)) and (not tightest or values[1] <= tightest[1]):
            tightest = values
    return tightest


def with_rate_headers(
    headers: Iterable[tuple[Text, Text]], ours: Sequence[tuple[Text, Text]]
) -> list[tuple[Text, Text]]:
    """Adds ours. If the app has sent such headers too, the limit that has less left is shown."""
    given = [*headers]
    for name, _ in given:
        if name.lower() in _ALL:
            break
    else:
        given += ours
        return given
    left = [value for name, value in given if name.lower() in _REMAINING]
    if len(left) == 1 and _number(left[0]) <= _number(ours[1][1]):
        return given
    return [*(each for each in given if each[0].lower() not in _ALL), *ours]


def _number(value: str | bytes) -> float:
    try:
        return float(value)
    except ValueError:
        return float("inf")
