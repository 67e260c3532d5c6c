"""Binds the settings of rate limits to their algorithms and tables: in a worker, or the command."""

import time
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple

from guardrail._clients.figures import LimitStatus
from guardrail._clients.tables import ClientTables
from guardrail._config.counted import is_a_function
from guardrail._config.owner import DEPENDENCY, NAMED, Owner
from guardrail._config.values import Clock, Mode
from guardrail._rate_limit.algorithms import UNLIMITED, Algorithm, SlidingWindow, TokenBucket
from guardrail._rate_limit.calendar import CalendarWindow
from guardrail._rate_limit.meanings import SIZE, Meaning, SameName, meaning_of
from guardrail._rate_limit.settings import Rate, RateLimit
from guardrail._shared.bucket import Bucket
from guardrail._shared.parts import MEANINGS
from guardrail._shared.table import KEY_SIZE, BucketTable

_LASTING_FROM = 3600.0  # seconds; counts with a shorter period are soon made good after a restart


class BoundRate:
    """One rate of one `RateLimit`, under one rule and one plan."""

    __slots__ = (
        *("name", "rule", "config", "period", "algorithm", "table", "hasher", "clock_offset"),
        *("is_lasting", "status", "name_in_redis", "same_name", "headers", "is_shown"),
    )

    status: LimitStatus  # a worker sets it

    def __init__(
        self,
        name: str,
        rule: str,
        config: RateLimit,
        period: float,
        algorithm: Algorithm,
        table: BucketTable,
    ) -> None:
        self.name, self.rule, self.config, self.period = name, rule, config, period
        self.algorithm, self.table, self.clock_offset = algorithm, table, table.parts.clock_offset
        self.name_in_redis = name
        self.is_shown = config.headers and algorithm.capacity != UNLIMITED  # in a response
        self.same_name: SameName | None = None
        self.headers: tuple[Bucket, ...] = (table.header,)  # of the files that its counts need
        self.is_lasting = period >= _LASTING_FROM
        self.hasher = blake2b(f"{name}\0".encode(), key=table.parts.secret, digest_size=KEY_SIZE)


Plans = dict[str, list[BoundRate]]  # a limit that has no plans has one with an empty name


def bind_rates(
    owner: Owner,
    limits: Sequence[RateLimit],
    mode: Mode,
    tables: ClientTables,
    clock: Clock | None,
    meanings: Sequence[Meaning] = (),
) -> Iterator[tuple[RateLimit, Plans]]:
    """Yields those of a rule's limits that are in that mode. `clock` is the guard's own, if any.

    `meanings` are the limits', where these have come from a description that lacks some settings.
    """
    modes = [each.mode or owner.mode for each in limits]
    meanings = meanings or [*map(meaning_of, limits, modes)]
    all_plans = [_with_every_period(x.plans) if x.plans else {"": x.rate} for x in limits]
    by_name: dict[tuple[str, float], list[tuple[int, int]]] = {}  # limits' and rates' numbers
    # The enforced come first, so that one in shadow mode never takes their counts.
    for number in (n for each in ("enforce", "shadow") for n, x in enumerate(modes) if x == each):
        for index, rate in enumerate(next(iter(all_plans[number].values()))):
            name = _name(owner, limits[number], rate)
            by_name.setdefault((name, rate.period), []).append((number, index))
    places: dict[tuple[int, int], _Place] = {}
    for (name, period), members in by_name.items():
        wanted, is_lasting = (
            [meanings[n] for n, _ in members],
            period >= _LASTING_FROM and not clock,
        )
        found = _places(owner, SameName(name, period, wanted), tables, is_lasting)
        places.update(zip(members, found, strict=True))

    def bind(config: RateLimit, rate: Rate, place: _Place) -> BoundRate:
        table = tables.get(place.name, owner.name, place.is_lasting)
        algorithm = _algorithm(config, rate, clock or time.time)
        bound = BoundRate(place.name, owner.name, config, rate.period, algorithm, table)
        if place.group:
            bound.same_name, bound.headers = place.group, (table.header, place.group.header)
            place.group.rates.append((place.number, bound))
        return bound

    for number, config in enumerate(limits):
        if modes[number] == mode:
            yield (
                config,
                {
                    plan: [bind(config, rate, places[number, i]) for i, rate in enumerate(rates)]
                    for plan, rates in all_plans[number].items()
                },
            )


class _Place(NamedTuple):
    """Where one rate's counts lie."""

    name: str
    is_lasting: bool
    group: SameName | None
    number: int  # in that group


def _places(owner: Owner, group: SameName, tables: ClientTables, is_lasting: bool) -> list[_Place]:
    if owner.key.startswith((NAMED, DEPENDENCY)):  # all rates of one limit count the same requests
        numbers = range(len(group.wanted))
        return [_Place(group.name + "+" * n, is_lasting, None, n) for n in numbers]
    with tables.memory(MEANINGS + group.name, SIZE, is_lasting) as memory:
        found = enumerate(group.find_places(memory))
        return [_Place(group.name + "+" * place, is_lasting, group, n) for n, place in found]


def _name(owner: Owner, config: RateLimit, rate: Rate) -> str:
    """Returns the name of a rate's counts. It is part of the stored formats.

    The rate's number is left out, so that changing it or the plan keeps what clients have spent.
    """
    kind = type(_algorithm(config, rate, time.time)).__name__
    per = "function" if is_a_function(config.per) else config.per
    whose = owner.key if owner.key.startswith(NAMED) else f"{per} {owner.key}"
    return f"{kind} {rate.period!r} {whose}"


def _with_every_period(plans: dict[str, tuple[Rate, ...]]) -> dict[str, tuple[Rate, ...]]:
    """Adds the other plans' periods to each, so that a change of plan never starts afresh."""
    periods = sorted({rate.period for rates in plans.values() for rate in rates})
    return {
        plan: tuple(
            Rate(min((n for n, own in rates if own == period), default=UNLIMITED), period)
            for period in periods
        )
        for plan, rates in plans.items()
    }


def _algorithm(config: RateLimit, rate: Rate, unix_time: Clock) -> Algorithm:
    if config.window == "calendar":
        return CalendarWindow(*rate, config.zone, unix_time)
    if config.burst or config.max_wait:
        return TokenBucket(*rate, config.burst, config.max_wait)
    return SlidingWindow(*rate)
