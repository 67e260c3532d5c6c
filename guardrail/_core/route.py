"""A route: the policies that apply to a kind of request, bound to their live state."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from time import time

from guardrail._admission.rate_limiter import RateLimiter
from guardrail._admission.state import GuardState
from guardrail._breaker.circuit import Circuit
from guardrail._breaker.records import open_circuit
from guardrail._breaker.settings import SERVER_ERRORS
from guardrail._cap.cluster import Slot, slots_of
from guardrail._cap.keyed import KeyedSlot
from guardrail._cap.settings import Cap
from guardrail._clients.keys import KeyResolver, Results
from guardrail._config.values import Mode
from guardrail._core.counters import CIRCUIT_OPEN, CLIENT_CONCURRENCY, RATE_LIMIT, Counters
from guardrail._core.refusal import Refusal, after_cool_down, refusal_of, responses_for, soon
from guardrail._core.waits import Request
from guardrail._rate_limit.check import RateDecision
from guardrail._rate_limit.free_responses import REDIRECTS
from guardrail._routing.modes import BoundRule, cluster_name, is_guarded
from guardrail._routing.overrides import Override
from guardrail._routing.rulebook import ResolvedRules
from guardrail._shared.status import MOST_CAPS, POLICIES, Holdoff, RouteStatus, cap_number

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class Route:
    """It holds only the policies that are configured for it; the others are None or empty.

    Those that are in shadow mode make up a route of their own, its `shadow`.
    """

    def __init__(
        self, state: GuardState, policy: ResolvedRules, method: str, can_be_forced: bool = True
    ) -> None:
        name, settings, breaker = policy.route, policy.settings, policy.settings.breaker
        if not policy.is_guarded:
            settings = settings.model_copy(update={"response_timeout": None})
        self.state, self.name, self.settings = state, name, settings
        self.is_shadow = settings.mode == "shadow"
        self.is_counted = policy.is_guarded and not self.is_shadow
        self.counters = state.counters(name) if self.is_counted else Counters()
        self.method, self.responses = method, responses_for(method, settings.fallback)
        self.failure_statuses = breaker.failure_statuses if breaker else SERVER_ERRORS
        self.preflight: Route | None = None  # for OPTIONS: what a CORS preflight gets instead
        self.shadow: Route | None = None
        if policy.shadow:
            self.shadow = Route(state, policy.shadow, method, can_be_forced)

        self._overrides = state.overrides
        forced = policy.forced_by(state.overrides) if can_be_forced else None
        is_open = forced and forced.action == "open" and not self.is_shadow
        self.forced_open = forced if is_open else None
        mode: Mode = "shadow" if self.is_shadow else "enforce"
        is_adaptive = settings.adaptive and policy.is_guarded
        self.holdoff: Holdoff | None = None  # a dependency's
        self.overload, loads = state.overloads[mode], state.loads[mode]
        self.load = loads.by_route[name] if is_adaptive else None
        self.load_by_path = loads.by_path if is_adaptive and policy.is_catch_all else None
        self.is_write = method not in _SAFE_METHODS

        budgets = policy.budgets if is_guarded(settings) else ()
        with_caps = [each for each in budgets if each.has_cap(mode)]
        self.budgets = policy.budgets
        self.caps = tuple(map(state.cap, with_caps))
        totals = ((each, cap) for each in with_caps if (cap := each.limits.total_cap))
        self._totals = [(cap, cluster_name(each, cap)) for each, cap in totals]
        self.cuts_stalls = bool(self.caps and settings.stall_timeout and not self.is_shadow)
        with_rates = tuple(each for each in budgets if each.rate_limits(mode))
        self.rate_limiter = _rate_limiter(state, with_rates, mode) if with_rates else None
        self.keyed_caps = [
            (KeyResolver(cap, state), state.keyed_cap(cap, budget))
            for budget in budgets
            for cap in budget.keyed_caps(mode)
        ]
        is_in_redis = any(cap.scope == "cluster" for cap, _ in self._totals)
        self.has_own_slots = bool(self.keyed_caps or is_in_redis)  # for each request
        functions = [
            f for who, _ in self.keyed_caps for f in (who.per_function, who.exempt_function)
        ]
        functions += self.rate_limiter.functions if self.rate_limiter else ()
        self.functions = list({id(each): each for each in functions if each}.values())
        self.counts_by_status = bool(self.rate_limiter and self.rate_limiter.counts_by_status)
        self.counts_by_status |= bool(self.shadow and self.shadow.counts_by_status)
        has_rates = self.rate_limiter or (self.shadow and self.shadow.rate_limiter)
        self.free_statuses = REDIRECTS if has_rates else frozenset[int]()  # `is_free` decides
        self.has_handler = policy.has_handler

        tightest = min(_caps_of(budgets, "enforce", mode), key=lambda c: c.limit, default=None)
        self._status = status = RouteStatus(
            max_concurrency=tightest.limit if tightest else 0,
            cap_is_for_all_servers=bool(tightest and tightest.scope == "cluster" and state.redis),
            forced=forced.action.encode() if forced else b"",
            breaker_is_shadow=self.is_shadow,
        )
        numbers = [cap_number(each.key) for each in with_caps[:MOST_CAPS]]
        status.caps[: len(numbers)] = numbers
        self.circuit: Circuit | None = None
        if breaker and policy.is_guarded:
            status.window, status.window_calls = breaker.window, breaker.window_calls or 0
            status.tracks_slow_calls = bool(breaker.slow_call_duration)
            if not forced:
                announce = partial(state.announce, name, self.is_shadow)
                self.circuit = open_circuit(state.store, name, status, breaker, announce)

        # Only what other workers write too needs the lock between processes.
        is_shared = self.caps or self.keyed_caps or self.rate_limiter or self.circuit
        self.lock = state.store.lock if is_shared else state.store.thread_lock

    def publish(self) -> "Route":
        """Makes it the route that snapshots describe under its name."""
        shadow = self.shadow
        shown = shadow if shadow and shadow.settings.breaker and not self.settings.breaker else self
        status = RouteStatus.from_buffer_copy(shown._status)
        status.max_concurrency, status.caps = self._status.max_concurrency, self._status.caps
        status.cap_is_for_all_servers = self._status.cap_is_for_all_servers
        status.enforced[:] = self._has_policies()
        status.in_shadow[:] = shadow._has_policies() if shadow else [False] * len(POLICIES)
        status.publish(self.state.store, self.name)
        self.state.circuits[self.name] = [r.circuit for r in (self, shadow) if r and r.circuit]
        return self

    def refusal(self, reason: int) -> Refusal:
        return refusal_of(reason, self.responses[reason], soon())

    def open_refusal(self, now: float, forced: Override | None = None) -> Refusal:
        """The refusal while an override, or else the breaker, lets no request in."""
        if forced:
            seconds = forced.seconds_left(now)
        else:
            seconds = self.circuit.cool_down_left(now) if self.circuit else 0.0
        return refusal_of(CIRCUIT_OPEN, self.responses[CIRCUIT_OPEN], after_cool_down(seconds))

    def rate_refusal(self, decision: RateDecision) -> Refusal:
        limit, wait = decision.limit, decision.resets_in
        values = limit.algorithm.capacity, 0, ceil(time() + wait)
        return refusal_of(
            RATE_LIMIT,
            responses_for(self.method, limit.config.fallback)[RATE_LIMIT],
            ceil(wait),
            values,
        )

    def held_off_refusal(self, seconds: float) -> Refusal:
        return refusal_of(RATE_LIMIT, self.responses[RATE_LIMIT], ceil(seconds))

    def keyed_refusal(self, cap: Cap) -> Refusal:
        response = responses_for(self.method, cap.fallback)[CLIENT_CONCURRENCY]
        return refusal_of(CLIENT_CONCURRENCY, response, soon())

    def slots_for(self, request: Request, results: Results) -> list[Slot]:
        """What the request must take, in order. Its client's own come first."""
        state, slots = self.state, []
        for who, cap in self.keyed_caps:
            if not (who.has_exemptions and who.is_exempt(request, results)):
                for key in who.keys(request, results):
                    own = KeyedSlot(cap, key)
                    slots += slots_of(state, cap.config, cap.name, own, key)
        for total, (config, name) in zip(self.caps, self._totals, strict=True):
            slots += slots_of(state, config, name, total)
        return slots

    def opened_since(self) -> Override | None:
        """An override that has opened this route since it was bound, for requests that waited."""
        new = (each for each in self.state.overrides if each not in self._overrides)
        return next((o for o in new if o.action == "open" and o.covers(self.name)), None)

    def _has_policies(self) -> list[bool]:
        """In the order of `POLICIES`."""
        return [
            *map(
                bool,
                (self.load, self.settings.breaker, self.caps or self.keyed_caps, self.rate_limiter),
            )
        ]


def _caps_of(budgets: Sequence[BoundRule], *modes: Mode) -> list[Cap]:
    caps = (each.limits.total_cap for each in budgets if any(map(each.has_cap, modes)))
    return [cap for cap in caps if cap]


def _rate_limiter(state: GuardState, budgets: Sequence[BoundRule], mode: Mode) -> RateLimiter:
    """Routes under the same limits share one. It keeps its rules alive, so no id is reused."""
    key = mode, *(id(each.limits) for each in budgets), *(each.key for each in budgets)
    if key not in state.rate_limiters:
        state.rate_limiters[key] = RateLimiter(budgets, mode, state), budgets
    return state.rate_limiters[key][0]
