"""Which counts belong to which of a rule's rates, where several have the same period and `per`.

Their counts lie under one name, followed by no "+", by one, by two and so on. So that adding,
removing or moving a rate swaps nothing, a list says what each of those places last meant. It lies
wherever the counts do, and is part of their stored formats. Without it, places go by order.
"""

import json
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol
from zlib import crc32

from guardrail._rate_limit.settings import RateLimit
from guardrail._redis.script import Operation
from guardrail._shared.parts import HEADER_SIZE

# Checksums of a rate's settings, each of fewer than the one before: all of them, those that say
# what is counted, the rate, and whether only some statuses are counted.
Meaning = tuple[int, ...]
_PARTS, _MOST_PLACES = 4, 16
_UNUSED = -1  # for the last part of a place that no rate has, which only a closer match may take
SIZE = 8 * _PARTS * _MOST_PLACES
AGREE_EVERY = 60.0


class _Named(Protocol):
    name_in_redis: str


def meaning_of(config: RateLimit, mode: str) -> Meaning:
    counted = [*map(_text, (config.per, config.cost, config.exempt)), sorted(config.count_statuses)]
    whole = counted, config.rate, config.plans, config.burst, config.max_wait, mode
    by_status = bool(config.count_statuses)
    parts = whole, counted, (by_status, config.rate, config.plans), by_status
    return tuple(crc32(ascii(each).encode()) + 1 for each in parts)


def assign_places(known: list[Meaning], wanted: Sequence[Meaning]) -> list[int]:
    """Returns the place of each rate, which is the likeliest that is known, and updates those."""
    places: dict[int, int] = {}
    for part in range(_PARTS):
        for number, meaning in enumerate(wanted):
            alike = (i for i, x in enumerate(known) if x[part] == meaning[part])
            place = next((each for each in alike if each not in places.values()), None)
            if number not in places and place is not None:
                places[number] = place
    known[:] = [(*each[:-1], _UNUSED) for each in known]
    for number, meaning in enumerate(wanted):
        place = places.setdefault(number, len(known))
        known[place : place + 1] = [meaning]
    return [places[number] for number in range(len(wanted))]


class SameName:
    """The rates of one rule that have the same name."""

    def __init__(self, name: str, period: float, wanted: Sequence[Meaning]) -> None:
        self.name, self._period, self.wanted = name, period, wanted
        self.rates: list[tuple[int, _Named]] = []  # each with its number in `wanted`
        self.is_agreed = False  # with Redis
        self._known: list[Meaning] = []

    def find_places(self, memory: memoryview) -> list[int]:
        """Returns their places on this server. Call it under the store's lock."""
        self.header, stored = memory[:HEADER_SIZE].cast("d"), memory[HEADER_SIZE:].cast("q")
        rows = (tuple(stored[at : at + _PARTS]) for at in range(0, len(stored), _PARTS))
        self._known = [each for each in rows if all(each)]
        places = assign_places(self._known, self.wanted)
        for at, value in enumerate(chain(*self._known[:_MOST_PLACES])):
            stored[at] = value
        return places

    def agree(
        self, later: Callable[[Operation[Any]], object], follows: bool = False
    ) -> Operation[None]:
        """Returns the operation that gives the rates their names in Redis, and keeps those."""

        def adopt(text: str) -> None:
            self._known = [*map(tuple, json.loads(text))]
            places = assign_places(self._known, self.wanted)
            for number, rate in self.rates:
                rate.name_in_redis = self.name + "+" * places[number]
            self.is_agreed = True
            if json.dumps(self._known) != text:
                later(self._operation(replaces=True, read=lambda reply: None))

        operation = self._operation(replaces=False, read=adopt)
        operation.call.append(follows)
        operation.follows = follows
        return operation

    def _operation(self, replaces: bool, read: Callable[[str], None]) -> Operation[None]:
        seconds = int(2 * (self._period + AGREE_EVERY))
        call: list[object] = ["rates.meanings", json.dumps(self._known), seconds, replaces]
        return Operation(call, [("meanings", self.name.encode(errors="backslashreplace"))], read)


def _text(setting: object) -> str:
    """Describes a function in a way that is the same in every process."""
    if not callable(setting):
        return str(setting)
    code = getattr(setting, "__code__", None)
    words = (
        [each for each in (*code.co_names, *code.co_consts) if isinstance(each, str)]
        if code
        else []
    )
    name = getattr(setting, "__qualname__", type(setting).__qualname__)
    return f"{name} {words}" if name.endswith("<lambda>") else name
