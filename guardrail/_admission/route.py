"""A policy bound to its live state: all that one request needs, worked out beforehand."""

from collections.abc import Sequence
from functools import partial

from guardrail._admission.counting import IS_ATOMIC
from guardrail._admission.rate_limiter import RateLimits, limits_of
from guardrail._admission.refusal import (
    CIRCUIT_OPEN,
    Refusal,
    after_cool_down,
    refusal_of,
    reply_for,
    soon,
)
from guardrail._admission.state import Ledger
from guardrail._config.breaker import SERVER_ERRORS
from guardrail._policies.breaker.circuit import Circuit
from guardrail._policies.cap import LEVELS
from guardrail._policies.cells import cells
from guardrail._routing.rulebook import Policy
from guardrail._runtime.overrides import Override
from guardrail._state.circuits import circuit_of
from guardrail._state.counters import REASONS
from guardrail._state.status import RouteNotice
from guardrail._state.store import Lock

_ROUNDING = 1e-9  # 0.7 + 0.1 < 0.8, yet a call that takes exactly the limit is not slow


class Route:
    __slots__ = (
        *("ledger", "name", "clock", "effects", "level", "shadow", "max_queueing_time"),
        *("releases_on_answer", "response_timeout", "replies", "preflight", "forced_open", "caps"),
        *("rates", "overload", "load", "failure_statuses", "slow_after", "notice", "circuit"),
        *("thread_lock", "entry_lock", "may_be_open", "needs_no_lock", "remote", "_overrides"),
        *("tally", "started", "outcomes", "latencies", "latency_sum", "refusals"),
    )

    def __init__(
        self, ledger: Ledger, policy: Policy, method: str, can_be_forced: bool = True
    ) -> None:
        store, settings, name = ledger.store, policy.settings, policy.route
        self.ledger, self.name = ledger, name
        self.clock, self.effects = ledger.clock, store.effects
        self.level = LEVELS[settings.priority]
        self.shadow = settings.mode == "shadow"
        self.max_queueing_time = settings.max_queueing_time
        self.releases_on_answer = settings.release == "response"
        self.response_timeout = None if self.shadow else settings.response_timeout
        self.replies = [reply_for(each, method, settings.fallback) for each in range(len(REASONS))]
        self.preflight: Route | None = None  # for OPTIONS: what a CORS preflight gets instead

        self._overrides = ledger.overrides
        forced = _forced(ledger.overrides, policy) if can_be_forced else None
        self.forced_open = forced if forced and forced.action == "open" else None
        self.caps = [ledger.cap(b) for b in policy.budgets if b.limits.max_concurrency]
        self.rates = _rates(ledger, policy, method)
        self.remote = ledger.remote
        self.overload = ledger.overload
        self.load = ledger.overload.route(name, self.level) if settings.adaptive else None

        breaker = settings.breaker
        self.failure_statuses = breaker.failure_statuses if breaker else SERVER_ERRORS
        slow = breaker.slow_call_duration if breaker else None
        self.slow_after = slow + _ROUNDING if slow else None
        self.notice = notice = RouteNotice(
            max_concurrency=min((cap.limit for cap in self.caps), default=0),
            forced=forced.action.encode() if forced else b"",
        )
        self.circuit: Circuit | None = None
        if breaker:
            notice.window, notice.window_calls = breaker.window, breaker.window_calls or 0
            notice.watches_slow_calls = bool(self.slow_after)
            circuit = circuit_of(store, name, notice, breaker, partial(ledger.announce, name))
            self.circuit = None if forced else circuit

        self.may_be_open = bool(self.circuit or self.forced_open)

        # Only what other workers read needs the lock between processes.
        has_limits = bool(self.caps or self.rates or breaker)
        self.thread_lock = store.thread_lock
        self.entry_lock: Lock = store.lock if has_limits else self.thread_lock
        self.needs_no_lock = IS_ATOMIC and not (has_limits or self.forced_open)

        self.tally = tally = ledger.tally(name)
        self.started, self.outcomes = cells(tally, "started"), cells(tally, "outcomes")
        self.latencies, self.latency_sum = cells(tally, "latency"), cells(tally, "latency_sum")
        self.refusals = cells(tally, "shadow_refusals" if self.shadow else "refusals")

    def refusal(self, reason: int) -> Refusal:
        return refusal_of(reason, self.replies[reason], soon())

    def while_open(self, now: float, forced: Override | None = None) -> Refusal:
        """What a request is told while an override, or else the breaker, lets none in."""
        if forced := forced or self.forced_open:
            seconds = forced.seconds_left(now)
        else:
            seconds = self.circuit.cool_down_left(now) if self.circuit else 0.0
        return refusal_of(CIRCUIT_OPEN, self.replies[CIRCUIT_OPEN], after_cool_down(seconds))

    def opened_since(self) -> Override | None:
        """An override binds a new route, but requests may still be waiting under this one."""
        new = (each for each in self.ledger.overrides if each not in self._overrides)
        return next(
            (each for each in new if each.action == "open" and each.covers(self.name)), None
        )

    def publish(self) -> "Route":
        """Makes it the route that snapshots describe under its name."""
        ledger = self.ledger
        memoryview(ledger.store.record(RouteNotice, self.name)).cast("B")[:] = bytes(self.notice)
        if self.circuit:
            ledger.circuits[self.name] = self.circuit
        else:
            ledger.circuits.pop(self.name, None)
        return self


def is_guarded(policy: Policy) -> bool:
    return not policy.settings.exempt and policy.settings.mode != "off"


def _forced(overrides: Sequence[Override], policy: Policy) -> Override | None:
    """The most specific one. A broad one spares health checks, or the host would be restarted."""
    by_key = {each.key: each for each in overrides if each.action in ("open", "close")}
    for budget in policy.budgets:
        if found := by_key.get(budget.key):
            is_broad = found.pattern is None or found.pattern.is_open_ended
            if not (is_broad and policy.is_health_check):
                return found
    return None


def _rates(ledger: Ledger, policy: Policy, method: str) -> RateLimits | None:
    limits = [each for budget in policy.budgets for each in limits_of(budget, method, ledger)]
    return RateLimits(limits, ledger) if limits else None
