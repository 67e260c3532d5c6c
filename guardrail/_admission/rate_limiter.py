"""One route's rate limits: who is counted under each, on what plan, and at what cost."""

from collections.abc import Sequence
from itertools import chain

from guardrail._admission.limit_status import open_status
from guardrail._admission.state import GuardState
from guardrail._clients.keys import EVERYBODY, KeyResolver, Results, function_of
from guardrail._config.values import LARGEST_COUNT, Mode
from guardrail._core.waits import Request
from guardrail._rate_limit.check import Claim, RateCheck
from guardrail._rate_limit.rates import Rates, rates_of
from guardrail._routing.modes import BoundRule


class RateRule:
    """One `RateLimit`, bound to the functions that it names."""

    def __init__(self, rates: Rates, budget: BoundRule, state: GuardState) -> None:
        config, status = rates.config, open_status(state.store, budget, rates.config)
        for limit in chain.from_iterable(rates.by_plan.values()):
            limit.rule, limit.status = budget.name, status
        self.rates, self.who, self._complain = (
            rates,
            KeyResolver(config, state),
            state.reporter.once,
        )
        self.plan_function = function_of(config.plan, state)
        self.cost_function = function_of(config.cost, state)
        self.first_plan = rates.of_plan(None)
        self.fixed_cost = config.cost if isinstance(config.cost, int) else 1
        own = (
            self.who.per_function,
            self.who.exempt_function,
            self.plan_function,
            self.cost_function,
        )
        self.functions = [each for each in own if each]

    def plan(self, results: Results) -> object:
        if isinstance(result := results.get(id(self.plan_function)), Exception):
            self._complain("a rate limit's plan= function failed; the first plan applies", result)
        return result

    def cost(self, results: Results) -> int:
        result = results[id(self.cost_function)]
        if isinstance(result, int) and result >= 0:
            return min(int(result), LARGEST_COUNT + 1)
        error = result if isinstance(result, Exception) else None
        self._complain("a rate limit's cost= function gave no whole number; counting 1", error)
        return 1


class RateLimiter:
    """Makes the `RateCheck` of each request to one route."""

    def __init__(self, budgets: Sequence[BoundRule], mode: Mode, state: GuardState) -> None:
        self._rules = rules = [
            RateRule(each, b, state)
            for b in budgets
            for each in rates_of(b, mode, state.rate_tables)
        ]
        self.functions = [function for rule in rules for function in rule.functions]
        self.counts_by_status = any(rule.rates.config.count_statuses for rule in rules)
        self.same_for_all: RateCheck | None = None
        is_plain = all(r.rates.config.per == "all" and not r.who.has_exemptions for r in rules)
        if is_plain and not self.functions:
            self.same_for_all = RateCheck(
                [
                    Claim(limit, EVERYBODY, rule.fixed_cost)
                    for rule in rules
                    for limit in rule.first_plan
                ]
            )

    def check_for(self, request: Request, results: Results) -> RateCheck | None:
        """`results` are those of `functions`. None if the request costs nothing."""
        claims = []
        for rule in self._rules:
            cost = rule.cost(results) if rule.cost_function else rule.fixed_cost
            if not cost or (rule.who.has_exemptions and rule.who.is_exempt(request, results)):
                continue
            limits = (
                rule.rates.of_plan(rule.plan(results)) if rule.plan_function else rule.first_plan
            )
            for key in rule.who.keys(request, results):
                for limit in limits:
                    claims.append(Claim(limit, key, cost))
        return RateCheck(claims) if claims else None
