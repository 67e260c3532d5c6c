"""What a request claims under one `RateLimit`: as whom, on what plan, and at what cost."""

from guardrail._clients.functions import Function, function_of, result_of
from guardrail._clients.keys import KeyResolver, KeySources
from guardrail._core.gate import Passage
from guardrail._core.request import Request
from guardrail._rate_limit.rates import BoundRate, Plans
from guardrail._rate_limit.settings import RateLimit, whole_cost
from guardrail._rate_limit.spending import Claim


class BoundLimit:
    """One `RateLimit`, with its rates under each plan and the functions that it names."""

    def __init__(self, config: RateLimit, plans: Plans, sources: KeySources) -> None:
        self.config, self._plans, self._log = config, plans, sources.reporter.once
        self._resolver = resolver = KeyResolver(config.per, config.exempt, sources)
        self._plan_function = function_of(config.plan, sources.functions)
        self._cost_function = function_of(config.cost, sources.functions)
        self.first_plan = next(iter(plans.values()))
        self.fixed_cost = config.cost if isinstance(config.cost, int) else 1
        has_own_functions = bool(self._plan_function or self._cost_function)
        self.has_functions = has_own_functions or resolver.has_functions
        self.is_same_for_all = resolver.is_same_for_all and not (
            has_own_functions or config.max_wait
        )

    def functions(self, request: Request) -> list[Function | None]:
        """Returns the functions whose results `add_claims` needs."""
        plan = self._plan_function if request.plan is None else None
        cost = self._cost_function if request.cost is None else None
        return [*self._resolver.functions(request), plan, cost]

    def add_claims(self, permit: Passage, claims: list[Claim]) -> None:
        """Adds the request's claims. It has none if it is exempt, or costs nothing."""
        request = permit.request
        if (cost := request.cost) is None:
            cost = self._cost(permit) if self._cost_function else self.fixed_cost
        if cost:
            has_a_plan = self._plan_function or request.plan is not None
            rates = self._rates(permit) if has_a_plan else self.first_plan
            for key in self._resolver.keys(permit):
                for rate in rates:
                    claims.append(Claim(rate, key, cost))

    def _rates(self, permit: Passage) -> list[BoundRate]:
        try:
            if (plan := permit.request.plan) is None:
                plan = result_of(permit, self._plan_function)
            return self._plans.get(str(getattr(plan, "value", plan))) or self.first_plan  # an enum
        except Exception as error:
            self._log("a rate limit's plan= function failed; the first plan applies", error)
            return self.first_plan

    def _cost(self, permit: Passage) -> int:
        if permit.request.raw is None:  # outside a request, the function has nothing to go by
            return self.fixed_cost
        try:
            cost = result_of(permit, self._cost_function)
            return whole_cost(int(cost) if isinstance(cost, bool) else cost)
        except Exception as error:
            self._log(
                "a rate limit's cost= function gave no number of 0 or more; counting 1", error
            )
            return 1
