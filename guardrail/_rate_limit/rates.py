"""Binds the settings of rate limits to their algorithms and tables: in a worker, or the command."""

import time
from collections.abc import Iterator, Sequence
from hashlib import blake2b

from guardrail._clients.figures import LimitStatus
from guardrail._clients.tables import ClientTables
from guardrail._config.counted import is_a_function
from guardrail._config.owner import NAMED, Owner
from guardrail._config.values import Clock, Mode
from guardrail._rate_limit.algorithms import UNLIMITED, Algorithm, SlidingWindow, TokenBucket
from guardrail._rate_limit.calendar import CalendarWindow
from guardrail._rate_limit.settings import Rate, RateLimit
from guardrail._shared.table import KEY_SIZE, BucketTable

_LASTING_FROM = 3600.0  # seconds; counts with a shorter period are soon made good after a restart


class BoundRate:
    """One rate of one `RateLimit`, under one rule and one plan."""

    __slots__ = (
        *("name", "rule", "config", "period", "algorithm", "table", "hasher", "clock_offset"),
        *("is_lasting", "status"),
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
        self.is_lasting = period >= _LASTING_FROM
        self.hasher = blake2b(f"{name}\0".encode(), key=table.parts.secret, digest_size=KEY_SIZE)


Plans = dict[str, list[BoundRate]]  # a limit that has no plans has one with an empty name


def bind_rates(
    owner: Owner, limits: Sequence[RateLimit], mode: Mode, tables: ClientTables, clock: Clock | None
) -> Iterator[tuple[RateLimit, Plans]]:
    """Yields those of a rule's limits that are in that mode. `clock` is the guard's own, if any."""

    def bind(name: str, config: RateLimit, rate: Rate) -> BoundRate:
        table = tables.get(name, owner.name, rate.period >= _LASTING_FROM and not clock)
        algorithm = _algorithm(config, rate, clock or time.time)
        return BoundRate(name, owner.name, config, rate.period, algorithm, table)

    taken: set[str] = set()
    # The enforced are named first, so that one in shadow mode never takes their counts.
    for own_mode in "enforce", "shadow":
        for config in (each for each in limits if (each.mode or owner.mode) == own_mode):
            plans = _with_every_period(config.plans) if config.plans else {"": config.rate}
            names = [_name(owner, config, rate, taken) for rate in next(iter(plans.values()))]
            if own_mode == mode:
                yield (
                    config,
                    {
                        plan: [
                            bind(name, config, rate)
                            for name, rate in zip(names, rates, strict=True)
                        ]
                        for plan, rates in plans.items()
                    },
                )


def _name(owner: Owner, config: RateLimit, rate: Rate, taken: set[str]) -> str:
    """Returns a name that is not taken, and takes it. It is part of the stored formats.

    The rate's number is left out, so that changing it or the plan keeps what clients have spent.
    """
    kind = type(_algorithm(config, rate, time.time)).__name__
    per = "function" if is_a_function(config.per) else config.per
    whose = owner.key if owner.key.startswith(NAMED) else f"{per} {owner.key}"
    name = f"{kind} {rate.period!r} {whose}"
    while name in taken:
        name += "+"
    taken.add(name)
    return name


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
