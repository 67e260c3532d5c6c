"""The policy for a CORS preflight, which a browser sends before the request that it is for."""

from dataclasses import replace

from guardrail._cap.settings import Cap
from guardrail._config.values import LARGEST_COUNT
from guardrail._rate_limit.settings import Rate, RateLimit
from guardrail._routing.modes import BoundRule
from guardrail._routing.rulebook import ResolvedRules
from guardrail._rules.rule import Limits

# Any client can send one, and a view that runs for every method would then have no limit.
_TIMES_THE_BUDGET = 4
_NEED_NO_KEY = "all", "client"


def for_preflights(policy: ResolvedRules, has_cors: bool) -> ResolvedRules:
    """A preflight has rate limits of its own, and says nothing of the handler's health.

    With `cors_origins` nothing else refuses it, or the page could not read the refusal that its
    real request gets.
    """
    caps = [
        each._replace(limits=_with(each, rate_limit=(), max_concurrency=_total(each)))
        for each in policy.budgets
    ]
    with_keyed = is_counted_by_a_stand_in(policy)
    rates = [
        BoundRule(each.name, f"preflights {each.key}", _only_rates(each, with_keyed), each.mode)
        for each in policy.budgets
        if each.limits.rate_limit
    ]
    adaptive = policy.settings.adaptive and not has_cors
    return replace(
        policy,
        budgets=(*([] if has_cors else caps), *rates),
        settings=policy.settings.model_copy(update={"breaker": None, "adaptive": adaptive}),
        shadow=policy.shadow and for_preflights(policy.shadow, has_cors),
    )


def is_counted_by_a_stand_in(policy: ResolvedRules) -> bool:
    """Whether preflights are counted by address in place of a key, which they do not carry.

    Many users may share that address, so this is done only where a view may run for a preflight,
    and no other limit bounds them.
    """
    pers = {limit.per for budget in policy.budgets for limit in budget.rate_limits("enforce")}
    return bool(pers) and pers.isdisjoint(_NEED_NO_KEY) and policy.has_handler is not False


def _total(budget: BoundRule) -> tuple[Cap, ...]:
    return tuple(cap for cap in budget.limits.caps if cap.is_total)


def _only_rates(budget: BoundRule, with_keyed: bool) -> Limits:
    limits = (each for each in budget.limits.rate_limit if with_keyed or each.per in _NEED_NO_KEY)
    return _with(budget, max_concurrency=None, rate_limit=tuple(map(_bound, limits)))


def _bound(limit: RateLimit) -> RateLimit:
    def more(count: int) -> int:
        return min(LARGEST_COUNT, _TIMES_THE_BUDGET * count)

    return RateLimit.model_construct(
        rate=tuple(Rate(more(count), period) for count, period in limit.rate or _roomiest(limit)),
        per="all" if limit.per == "all" else "client",
        burst=limit.burst and more(limit.burst),
        exempt=limit.exempt if isinstance(limit.exempt, tuple) else (),
        mode=limit.mode,
        headers=limit.headers,
    )


def _roomiest(limit: RateLimit) -> tuple[Rate, ...]:
    """A preflight does not show its plan."""
    plans = filter(None, limit.plans.values())
    return max(plans, key=lambda rates: min(count / period for count, period in rates))


def _with(budget: BoundRule, **changes: object) -> Limits:
    return budget.limits.model_copy(update=changes)
