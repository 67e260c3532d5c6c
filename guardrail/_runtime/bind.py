"""Turns rules into routes. This is the only list of features, and it gives their order."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from guardrail._breaker.feature import Breakers
from guardrail._breaker.gate import BreakerGate, OverrideGate
from guardrail._cache.feature import CacheGates, ResponseCaches
from guardrail._cap.feature import Caps
from guardrail._cap.gate import CapGate, CapUse
from guardrail._cap.settings import OwnedCap
from guardrail._clients.addresses import Clients, client_numbers
from guardrail._clients.functions import function_of
from guardrail._clients.keys import KeySources
from guardrail._clients.tables import ClientTables
from guardrail._config.owner import DEPENDENCY
from guardrail._config.values import SERVER_ERRORS, Mode
from guardrail._core.context import Feature, GuardContext
from guardrail._core.gate import Gate
from guardrail._core.queue import LEVELS
from guardrail._core.refusal import Cors, Refusals
from guardrail._core.route import Route, RouteOptions
from guardrail._deadline.gate import HeaderGate, QueueWaitGate
from guardrail._fallback.gate import ErrorFallbackGate
from guardrail._isolation.feature import RouteIsolation
from guardrail._isolation.gate import UsageGate
from guardrail._overload.feature import OverloadControl
from guardrail._overload.gate import HoldGate
from guardrail._priority.gate import PriorityGate
from guardrail._rate_limit.feature import RateLimits
from guardrail._rate_limit.free_responses import PREFLIGHT_SUCCESSES, REDIRECTS
from guardrail._routing.modes import WHOLE_APP, BoundRule, defining_rule, is_guarded, rule_in_force
from guardrail._routing.overrides import Override
from guardrail._routing.pattern import WEBSOCKET
from guardrail._routing.preflights import for_preflights, is_counted_by_a_stand_in
from guardrail._routing.router import Router
from guardrail._routing.rulebook import ResolvedRules, Rulebook
from guardrail._routing.unknown import (
    FirstTroubleGate,
    HiddenFrameworkGate,
    MissGate,
    UnknownRoutes,
)
from guardrail._rules.settings import Settings
from guardrail._runtime.redis_store import RedisStore
from guardrail._runtime.route_status import status_of
from guardrail._shadow.gate import ShadowGate
from guardrail._warm_up.route import WarmUp

Method = Literal["spend", "charge", "usage", "reset", "hold"]  # of a named limit
_MODES: tuple[Mode, ...] = "enforce", "shadow"


class _Row(NamedTuple):
    """What the gates of one route, in one mode, are built from."""

    rules: ResolvedRules
    method: str
    mode: Mode
    own: Sequence[BoundRule]  # none if the route is not guarded in that mode
    refusals: Refusals

    @classmethod
    def of(cls, rules: ResolvedRules, method: str) -> "_Row":
        settings = rules.settings
        mode: Mode = "shadow" if settings.mode == "shadow" else "enforce"
        own = rules.budgets if is_guarded(settings) else ()
        return cls(rules, method, mode, own, Refusals(method, settings.fallback))

    def level(self) -> int:
        return LEVELS.get(str(self.rules.settings.priority), LEVELS["normal"])

    def named_by(self) -> dict[str, str]:
        """Returns the rule that uses each named limit."""
        return {name: rule.name for rule in reversed(self.own) for name in rule.limits.limit_names}

    def is_a_request(self) -> bool:
        """Returns False for a WebSocket's route and for a dependency's."""
        return self.method != WEBSOCKET and not self.rules.route.startswith(DEPENDENCY)

    def answering(self) -> Sequence[BoundRule]:
        """Returns the rules that may act on the real response, and so only in the enforced row."""
        return self.own if self.mode == "enforce" and self.is_a_request() else ()


class Binder:
    """One guard's features on one store. It outlives reloads, so requests in flight carry over."""

    def __init__(
        self,
        context: GuardContext,
        settings: Settings,
        redis: RedisStore | None,
        earlier: "Binder | None" = None,
    ) -> None:
        """`earlier` is the same guard's on the store before this one."""
        self.context, self.store = context, context.store
        tables = ClientTables(self.store, context.clock, context.reporter, settings.rate_table_size)
        self.overload = OverloadControl(context)
        self.isolation = RouteIsolation(context, self.overload.read_wait)
        self.breakers = Breakers(context, redis.breakers if redis else None)
        self.rates = RateLimits(context, tables, redis.rates if redis else None, settings.clock)
        self.caps: Caps = earlier.caps if earlier else Caps(redis.leases if redis else None)
        self.caps.move_to(context, tables)
        self.caches: ResponseCaches = earlier.caches if earlier else ResponseCaches()
        if earlier:
            self.overload.overloaded_since = earlier.overload.overloaded_since
        self.unknown_routes = UnknownRoutes(context)
        self.features: list[Feature] = [
            self.unknown_routes,
            self.caps,
            self.rates,
            self.breakers,
            self.overload,
            self.isolation,
        ]

    def configure(
        self,
        settings: Settings,
        clients: Clients,
        rules: Mapping[str, BoundRule],
        overrides: Sequence[Override],
    ) -> None:
        """Adopts new rules. Routes must then be bound anew."""
        sources = KeySources(clients, settings.functions, self.context.reporter)
        self.rules, self.overrides, self._functions = rules, overrides, settings.functions
        self._cors = Cors(settings.cors_origins) if settings.cors_origins else None
        self._client_number = client_numbers(clients, self.store.secret)
        self.lets_requests_wait = any(
            rule.limits.max_queueing_time or any(rate.max_wait for rate in rule.limits.rate_limit)
            for rule in rules.values()
        )
        self._with_a_breaker: set[str] = set()
        self.overload.configure(clients, settings.max_cpu)
        self.breakers.configure(self._client_number)
        self.rates.configure(((x.owner, x.limits.rate_limit) for x in rules.values()), sources)
        self.caps.configure((cap for rule in rules.values() for cap in rule.caps()), sources)
        self.caches.configure(
            self.context, filter(None, map(BoundRule.cache, rules.values())), sources
        )
        self.bound: dict[object, Any] = {}  # what handles and dependencies have bound since

    def before_snapshot(self) -> None:
        """Applies what the passing of time has changed."""
        self.context.timeline.advance()
        for feature in self.features:
            feature.before_snapshot()

    def router(self, rulebook: Rulebook) -> Router[Route]:
        return Router(rulebook, self.route, self.context.reporter, self.unknown_routes)

    def gates(
        self, rules: ResolvedRules, method: str, forced: Override | None, extra: Sequence[Gate] = ()
    ) -> list[Gate]:
        """Returns the row of gates for the policies that are in the mode of `rules`."""
        row = _Row.of(rules, method)
        name, own, mode, refusals = rules.route, row.own, row.mode, row.refusals
        priority = function_of(rules.settings.priority, self._functions) if own else None
        shed, threads, hold = self._overload_gates(row)
        warm_up, modes_to_warm = self._warm_up(rules, own, mode)
        circuits = [] if forced else self._breaker_gates(row, warm_up)
        caps = self._cap_gates(row, warm_up, modes_to_warm)
        rates = [(rule.owner, rule.limits.rate_limit) for rule in own]
        rising = [x for each in modes_to_warm for x in self.rates.bound(rates, each)]
        warming = warm_up.gate(rising, refusals) if warm_up else None
        opening = forced if forced and forced.action == "open" and mode == "enforce" else None
        opened_since = partial(self._opened_since, self.overrides, name)
        override = OverrideGate(opening, opened_since, refusals)
        cache = self._cache_gates(row)
        look_ahead = () if cache.after_rates else caps
        rate = self.rates.gate(rates, mode, refusals, row.named_by(), look_ahead=look_ahead)
        # A cache's response is paid for, but says nothing to a breaker.
        middle = (
            [rate, override, cache.after_rates, *circuits, warming]
            if cache.after_rates
            else [override, *extra, *circuits, warming, rate]
        )
        gates = [
            self._deadline_gate(rules, refusals) if own else None,
            cache.first,
            PriorityGate(priority, self.context.reporter) if priority else None,
            self.isolation.first_gate(mode) if shed else None,
            shed,
            *middle,
            *caps,
            self._isolation_gate(row),
            threads,
            hold,
            cache.last,
            self._error_fallback(row),
        ]
        return [gate for gate in gates if gate]

    def route(
        self,
        rules: ResolvedRules,
        method: str,
        extra: Mapping[Mode, Sequence[Gate]] | None = None,
        free_preflights: frozenset[int] | None = None,
    ) -> Route:
        """Returns a route, and shows it in snapshots.

        `extra` are the caller's own gates, by mode. For a preflight's route, `free_preflights` are
        the statuses that may spend nothing.
        """
        context, name, extra = self.context, rules.route, extra or {}
        is_preflight, options = free_preflights is not None, self._options(rules, free_preflights)
        if (
            not rules.is_guarded
        ):  # it has no gates and no counts, but its handler may meet a refusal
            return Route(context, name, (), options)
        forced = None if is_preflight else rules.forced_by(self.overrides)
        gates, shadow_gates = self.gates(rules, method, forced, extra.get("enforce", ())), []
        if shadow := rules.shadow:
            shadow_gates = self.gates(shadow, method, forced, extra.get("shadow", ()))
            second = Route(context, name, shadow_gates, self._options(shadow), is_shadow=True)
            gates.append(ShadowGate(second))
        if rules.is_served_otherwise:
            gates.append(MissGate(self.unknown_routes, rules.is_served_otherwise))
        elif rules.unknown:
            self.unknown_routes.report(rules.unknown)
        route = Route(context, name, gates, options, is_counted=True)
        hold = next((each for each in gates if isinstance(each, HoldGate)), None)
        if hold and not rules.uses_threads:
            # A pool must know of every request that holds a part of it, however quick the last was.
            others = [
                each
                for each in gates
                if each.policy != hold.policy or (isinstance(each, UsageGate) and each.use.pool)
            ]
            route.shortcut = Route(context, name, others, options, is_counted=True)
            hold.route = route.shortcut.whole = route
        if not is_preflight:
            self._publish(rules, forced, gates, shadow_gates)
        if method == "OPTIONS" and not is_preflight:
            own = for_preflights(rules, has_cors=bool(self._cors))
            is_free = is_counted_by_a_stand_in(rules) and rules.takes_any_method
            route.preflight = self.route(
                own, method, None, PREFLIGHT_SUCCESSES if is_free else frozenset()
            )
        return route

    def named_route(self, rule: BoundRule, method: Method, by_key: bool) -> Route:
        """Returns the route that one of a named limit's methods takes. It has no name or counts."""
        gate: Gate | None = None
        refusals = Refusals("GET", None)
        if rule.mode != "off" and method != "hold" and rule.limits.rate_limit:
            rates = [(rule.owner, rule.limits.rate_limit)]
            gate = self.rates.gate(rates, rule.mode, refusals, {}, use=method)
        elif rule.mode != "off":
            [cap] = rule.caps()
            cap = cap.for_each_key() if by_key else cap
            make = self.caps.usage_gate if method == "usage" else self.caps.gate
            gate = make(cap, CapUse(refusals, cuts_stalls=rule.mode == "enforce"))
        options = RouteOptions(
            counts_by_status=any(x.count_statuses for x in rule.limits.rate_limit)
        )
        return Route(
            self.context, "", [gate] if gate else [], options, is_shadow=rule.mode == "shadow"
        )

    def _overload_gates(self, row: _Row) -> Sequence[Gate | None]:
        rules, settings = row.rules, row.rules.settings
        if not (settings.adaptive and is_guarded(settings)):
            return None, None, None
        return self.overload.gates(
            rules.route,
            row.mode,
            row.refusals,
            method=row.method,
            level=row.level(),
            client_timeout=settings.client_timeout,
            is_catch_all=rules.is_catch_all,
            uses_threads=rules.uses_threads,
        )

    def _isolation_gate(self, row: _Row) -> Gate | None:
        rules, settings = row.rules, row.rules.settings
        if not (row.own and (settings.adaptive or self._is_in_a_guarded_pool(row))):
            return None
        return self.isolation.gate(
            rules.route,
            row.mode,
            row.refusals,
            method=row.method,
            client_timeout=settings.client_timeout,
            is_catch_all=rules.is_catch_all,
            uses_threads=rules.uses_threads,
            is_adaptive=settings.adaptive,
            is_health_check=rules.is_health_check,
        )

    def _breaker_gates(self, row: _Row, warm_up: WarmUp | None) -> list[Gate]:
        rules, own = row.rules, row.own
        if not (own and (breaker := rules.settings.breaker)):
            return []
        caps = [*_caps(own, "enforce"), *_caps(own, row.mode)]
        tightest = min((x.config.limit for x in caps if x.config.is_total), default=None)
        rule, is_shadow = defining_rule(own, "breaker").name, row.mode == "shadow"
        warm_at = warm_up.warm_at if warm_up else None

        def breaker_of(route: str) -> BreakerGate:
            return self.breakers.gate(
                route, breaker, rule, tightest, row.refusals, is_shadow, warm_at
            )

        unknown = self.unknown_routes, breaker_of, breaker.slow_call_duration
        if rules.is_mixed and self.unknown_routes.keeps_paths_apart(rules.unknown):
            return [FirstTroubleGate(*unknown)]
        gate = breaker_of(rules.route)
        if warm_up:
            warm_up.follow_breaker(gate.circuit.recovered_at)
        may_hide = rules.is_mixed and self.unknown_routes.may_hide_a_framework()
        return [gate, HiddenFrameworkGate(*unknown)] if may_hide else [gate]

    def _cap_gates(
        self, row: _Row, warm_up: WarmUp | None, modes_to_warm: Sequence[Mode]
    ) -> list[CapGate]:
        settings = row.rules.settings
        use = CapUse(
            row.refusals,
            row.named_by(),
            row.level(),
            settings.max_queueing_time,
            frees_on_response=settings.release == "response",
            cuts_stalls=row.mode == "enforce"
            and bool(settings.stall_timeout)
            and not row.rules.route.startswith(DEPENDENCY),
            read_wait=self.overload.read_wait,
            client_number=self._client_number,
        )
        whole = [self.caps.gate(cap, use) for cap in _caps(row.own, row.mode)]
        rising = [
            self.caps.rising_gate(cap, use, ramp.name, ramp.share)
            for ramp in (warm_up.ramps if warm_up else ())
            for each in modes_to_warm
            for cap in _caps(row.own, each)
        ]
        # A client's own caps come first, so that its excess never waits for a common one.
        gates = sorted(rising + whole, key=lambda gate: gate.cap.config.is_total)
        for gate, next_cap in pairwise(gates):
            gate.next_cap = next_cap
        return gates

    def _cache_gates(self, row: _Row) -> CacheGates:
        if not (answering := row.answering()):
            return CacheGates()
        rules, rule = row.rules, rule_in_force(answering, "cache")
        cache = rule and rule.cache()
        return self.caches.gates(rules.route, row.method, cache, rules.settings.client_timeout)

    def _error_fallback(self, row: _Row) -> Gate | None:
        rule = rule_in_force(row.answering(), "fallback")
        if not (rule and (fallback := rule.limits.fallback) and fallback.on_error):
            return None
        counters = self.context.counters(row.rules.route)
        return ErrorFallbackGate(fallback, row.method, counters, is_shadow=rule.mode == "shadow")

    def _deadline_gate(self, rules: ResolvedRules, refusals: Refusals) -> Gate | None:
        settings, read_wait = rules.settings, self.overload.read_wait
        if header := settings.deadline_header:
            rule = defining_rule(rules.budgets, "deadline_header").name
            return HeaderGate(refusals, header, rule, settings.client_timeout, read_wait)
        is_unread = not (settings.adaptive or (rules.shadow and rules.shadow.settings.adaptive))
        return QueueWaitGate(read_wait) if settings.client_timeout and is_unread else None

    def _warm_up(
        self, rules: ResolvedRules, own: Sequence[BoundRule], mode: Mode
    ) -> tuple[WarmUp | None, Sequence[Mode]]:
        """Returns a route's warm-up, if it has one, and the modes of the limits that rise."""
        if not (own and (seconds := rules.settings.warm_up)) or rules.is_health_check:
            return None, ()
        rule = next(each for each in own if each.limits.warm_up == seconds)
        reached = self.rules.values() if rule.key == WHOLE_APP else own
        if not any(each.limits.has_something_to_warm() for each in reached):
            self.context.reporter.once(
                f"the warm_up of {rule.name!r} has nothing to act on; add max_concurrency, "
                'a rate for per="all" of under an hour, or a slow_call_duration'
            )
        modes = _MODES if mode == rule.mode == "shadow" else (mode,)
        return WarmUp(self.context, rules.route, rule.key, seconds, mode), modes

    def _is_in_a_guarded_pool(self, row: _Row) -> bool:
        """Returns whether a route that is never isolated itself counts in others' isolation."""
        outermost, mode = self.rules[WHOLE_APP], row.rules.settings.mode
        return row.is_a_request() and outermost.limits.adaptive and outermost.mode == mode

    def _options(self, rules: ResolvedRules, free: frozenset[int] | None = None) -> RouteOptions:
        settings = rules.settings
        own = rules.budgets if rules.is_guarded else ()
        rates = [x for rule in own for mode in _MODES for x in rule.rate_limits(mode)]
        return RouteOptions(
            is_inbound=not rules.route.startswith(DEPENDENCY),
            failure_statuses=settings.breaker.failure_statuses
            if settings.breaker
            else SERVER_ERRORS,
            times_first_chunk=settings.timed_until == "first_chunk",
            response_timeout=settings.response_timeout if rules.is_guarded else None,
            cancel_on_disconnect=settings.cancel_on_disconnect and rules.is_guarded,
            may_cancel=rules.is_guarded
            and bool(settings.response_timeout or settings.cancel_on_disconnect),
            client_timeout=settings.client_timeout,
            deadline_header=settings.deadline_header,
            stall_timeout=settings.stall_timeout,
            fallback=settings.fallback,
            cors=self._cors,
            has_handler=rules.has_handler,
            free_statuses=REDIRECTS.union(free or ()) if rates else frozenset(),
            counts_by_status=any(each.count_statuses for each in rates),
        )

    def _publish(
        self,
        rules: ResolvedRules,
        forced: Override | None,
        gates: Sequence[Gate],
        shadow_gates: Sequence[Gate],
    ) -> None:
        for rule in rules.by_alias:
            self.context.reporter.once(
                f"the rule {rule!r} covers {rules.route!r} too, as they have the same handler; "
                "to keep them apart, give that route a limit of its own, or exempt=False"
            )
        own = rules.budgets if is_guarded(rules.settings) else ()
        totals = [cap for cap in _caps(own, "enforce") if cap.config.is_total]
        status = status_of(rules, totals, forced, gates, shadow_gates)
        status.cap_is_for_all_servers &= self.context.redis is not None
        status.breaker.is_for_all_servers &= self.context.redis is not None
        # Requests under one name can match different rules. One with no breaker must not hide it.
        if status.breaker.window:
            self._with_a_breaker.add(rules.route)
        if status.breaker.window or rules.route not in self._with_a_breaker:
            status.publish(self.store, rules.route)

    def _opened_since(self, known: Sequence[Override], route: str) -> Override | None:
        new = (each for each in self.overrides if each not in known)
        return next((each for each in new if each.action == "open" and each.covers(route)), None)


def _caps(rules: Sequence[BoundRule], mode: Mode) -> list[OwnedCap]:
    return [cap for rule in rules for cap in rule.caps() if cap.mode == mode]
