"""From a request to its route. Each route is bound once, on its first request."""

from guardrail._admission.state import GuardState
from guardrail._core.route import Route
from guardrail._rate_limit.free_responses import PREFLIGHT_SUCCESSES
from guardrail._routing.preflights import for_preflights, is_counted_by_a_stand_in
from guardrail._routing.rulebook import ResolvedRules


class Binder:
    def __init__(self, state: GuardState) -> None:
        self._state, self._with_a_breaker = state, set[str]()

    def route(self, policy: ResolvedRules, method: str) -> Route:
        if not policy.is_guarded:
            # It has no policies and no counts, but its handler may still meet a refusal.
            return Route(self._state, policy, method, can_be_forced=False)
        route = Route(self._state, policy, method)
        for rule in policy.by_alias:
            self._state.reporter.once(
                f"the rule {rule!r} covers {route.name!r} too, as they have the same handler; "
                "to keep them apart, give that route a limit of its own, or exempt=False"
            )
        # Requests under one name can match different rules. One with no breaker must not hide it.
        if has_a_breaker := route.settings.breaker or (route.shadow and route.shadow.circuit):
            self._with_a_breaker.add(route.name)
        if has_a_breaker or route.name not in self._with_a_breaker:
            route.publish()
        if method == "OPTIONS":
            own = for_preflights(policy, bool(self._state.cors))
            route.preflight = Route(self._state, own, method, can_be_forced=False)
            if is_counted_by_a_stand_in(policy) and policy.takes_any_method:
                route.preflight.free_statuses |= PREFLIGHT_SUCCESSES
        return route
