"""Puts a rule's rate limits together from their settings, for a worker or for the command."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from guardrail._admission.rate_tables import RateTables
from guardrail._config.counted import is_a_function
from guardrail._config.values import Mode
from guardrail._rate_limit.algorithms import (
    UNLIMITED,
    Algorithm,
    SlidingWindow,
    TokenBucket,
)
from guardrail._rate_limit.calendar import CalendarWindow
from guardrail._rate_limit.check import BoundRate
from guardrail._rate_limit.settings import Rate, RateLimit
from guardrail._routing.modes import NAMED, BoundRule


class Rates(NamedTuple):
    """One `RateLimit`: its limits under each plan. Without plans, there is one with no name."""

    config: RateLimit
    by_plan: dict[str, list[BoundRate]]

    def of_plan(self, plan: object) -> list[BoundRate]:
        """An unknown plan gets the first."""
        plan = getattr(plan, "value", plan)  # an enum's
        return self.by_plan.get(str(plan)) or next(iter(self.by_plan.values()))


def rates_of(budget: BoundRule, mode: Mode, tables: RateTables) -> Iterator[Rates]:
    names: set[str] = set()
    # The enforced are named first, so that one that is being tried never takes their counts.
    enforced = budget.rate_limits("enforce")
    for number, config in enumerate([*enforced, *budget.rate_limits("shadow")]):
        plans = _with_every_period(config.plans) if config.plans else {"": config.rate}
        kind = type(_algorithm(config, Rate(1, 1), tables.unix_time)).__name__
        per = "function" if is_a_function(config.per) else config.per
        owner = budget.key if budget.key.startswith(NAMED) else f"{per} {budget.key}"
        own_names = []
        for _, period in next(iter(plans.values())):
            # Keys in Redis are made from this name, so it is part of a stored format. The number
            # is left out, so that changing it or the plan keeps what clients have spent.
            name = f"{kind} {period!r} {owner}"
            while name in names:
                name += "+"
            names.add(name)
            own_names.append(name)
        if (number < len(enforced)) == (mode == "enforce"):
            by_plan = {
                plan: [
                    _limit(*each, config, budget, tables)
                    for each in zip(own_names, rates, strict=True)
                ]
                for plan, rates in plans.items()
            }
            yield Rates(config, by_plan)


def _with_every_period(plans: dict[str, tuple[Rate, ...]]) -> dict[str, tuple[Rate, ...]]:
    """A plan counts in the others' periods too, so that changing it never starts afresh."""
    periods = sorted({rate.period for rates in plans.values() for rate in rates})
    return {
        plan: tuple(
            Rate(min((n for n, own in rates if own == period), default=UNLIMITED), period)
            for period in periods
        )
        for plan, rates in plans.items()
    }


def _limit(
    name: str, rate: Rate, config: RateLimit, budget: BoundRule, tables: RateTables
) -> BoundRate:
    algorithm = _algorithm(config, rate, tables.unix_time)
    return BoundRate(
        name, config, rate.period, algorithm, tables.get(name, budget.name, rate.period)
    )


def _algorithm(config: RateLimit, rate: Rate, unix_time: Callable[[], float]) -> Algorithm:
    if config.window == "calendar":
        return CalendarWindow(*rate, config.zone, unix_time)
    if config.burst or config.max_wait:
        return TokenBucket(*rate, config.burst, config.max_wait)
    return SlidingWindow(*rate)
