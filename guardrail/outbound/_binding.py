"""Where a dependency's state lies: beside that of the guard being served, or on its own."""

import threading
from contextvars import ContextVar
from typing import NamedTuple

from guardrail._admission.state import GuardState
from guardrail._core.counters import Counters
from guardrail._core.route import Route
from guardrail._redis.script import Operation
from guardrail._routing.modes import BoundRule
from guardrail._routing.overrides import DEPENDENCY, changes_to, make_override
from guardrail._routing.rulebook import ResolvedRules
from guardrail._rules.rule import Rule
from guardrail._rules.settings import Settings
from guardrail._runtime.forks import watch_forks
from guardrail._runtime.runtime import Runtime
from guardrail._runtime.serving import serving
from guardrail._shared.status import Holdoff
from guardrail.outbound._pool import ThreadPool
from guardrail.outbound._retry_budget import RetryBudget, RetryRecord
from guardrail.outbound._settings import LIMITS, DependencySettings

# The dependency whose health check is running. The check's own calls must not be taken for probes.
checking: "ContextVar[Binding | None]" = ContextVar("guardrail health check", default=None)


class Bound(NamedTuple):
    """A dependency under one version of the rules. `unguarded` is for its health check."""

    config_version: int
    route: Route
    unguarded: Route
    retries: RetryBudget | None


class Binding:
    """Ties one dependency to a guard's state, and again whenever that or its rules change."""

    def __init__(self, settings: DependencySettings) -> None:
        self.settings, self.key = settings, DEPENDENCY + settings.name
        self._rule = rule = settings.rule()
        self.spans_servers = bool(rule.rate_limit) or any(c.scope == "cluster" for c in rule.caps)
        self.after_fork()
        watch_forks(self)

    def __deepcopy__(self, memo: object) -> "Binding":
        """A copied client calls the same dependency."""
        return self

    def after_fork(self) -> None:
        self._rebinding = threading.RLock()
        self.pool = ThreadPool(f"guardrail {self.settings.name}")
        self._detach()

    def _detach(self) -> None:
        self._runtime: Runtime | None = None
        self._own: Runtime | None = None
        self._bound: Bound | None = None
        self._requests_seen = serving.requests
        self.healthy_in: tuple[GuardState, int] | None = None  # the round whose health check passed

    def runtime(self) -> Runtime:
        if (runtime := self._runtime) is None or self._requests_seen != serving.requests:
            with self._rebinding:
                requests = serving.requests
                self._runtime = runtime = self._choose_runtime()
                self._requests_seen = requests
        return runtime

    def bound(self) -> Bound:
        runtime = self.runtime()
        if not serving.on_a_server:
            runtime.follow_overrides()  # no thread does so under a test client
        state, bound = runtime.state, self._bound
        if (
            bound is None
            or bound.route.state is not state
            or bound.config_version != state.config_version
        ):
            with self._rebinding:
                self._bound = bound = self._bind(state)
            state.store.run_deferred()  # the cap may have grown
        return bound

    def for_http(self) -> "Binding":
        """An HTTP client keeps to Retry-After, which all servers must hear of."""
        self.spans_servers |= bool(self.settings.max_retry_after)
        return self

    def hold_off(self, seconds: float) -> None:
        """Keeps all workers and servers from calling it for so long."""
        state = self.runtime().state
        state.store.record(Holdoff, self.key).extend(state.clock() + seconds)
        if state.redis and state.redis.is_usable():
            state.redis.later(Operation(["fleet.holdoffs", self.key, seconds], ["holdoffs"]))
            state.send_unless_serving()
            state.store.run_deferred()

    def reset(self) -> None:
        # The guard that it last used, and one that has served a request since.
        for runtime in {self._runtime, self.runtime()}:
            if runtime:
                runtime.state.store.record(RetryRecord, self.key).debt = 0
                runtime.state.store.record(Holdoff, self.key).until = 0.0
                runtime.override(make_override(runtime.clock(), self.key, "reset"))
        self._detach()

    def _choose_runtime(self) -> Runtime:
        """The guard being served, unless an earlier test left it behind; or else one of its own.

        Limits that are meant for all servers prefer any guard that has Redis to that.
        """
        runtime = None if self.settings.clock else serving.runtime
        if runtime and (
            serving.on_a_server or self._requests_seen != serving.requests or _is_busy(runtime)
        ):
            return runtime
        if self.spans_servers and not self.settings.clock and (runtime := serving.with_redis):
            runtime.start_outside_a_server(is_in_a_request=False)
            return runtime
        if self._runtime is not self._own or self._own is None:
            self._own = Runtime(Settings(clock=self.settings.clock))
        return self._own

    def _bind(self, state: GuardState) -> Bound:
        config_version, rule = state.config_version, self._overridden(state)
        budget = BoundRule(self.key, self.key, rule, rule.mode)
        if self.key in state.caps:
            state.cap(budget)  # a cap that an override brought must go with it
        route = Route(state, ResolvedRules.of(self.key, (budget,)), "GET").publish()
        if (holding_off := route.shadow if rule.mode == "shadow" else route) and rule.mode != "off":
            holding_off.holdoff = state.store.record(Holdoff, self.key)
        if rule.total_cap and rule.total_cap.scope == "cluster" and not state.redis:
            state.reporter.once(
                f"the cap of {self.key!r} counts per server, as no guard has redis="
            )
        unguarded = Route(state, ResolvedRules(self.key, (), Rule(adaptive=False)), "GET")
        retry = self.settings.retry
        retries = RetryBudget(retry, state.store.record(RetryRecord, self.key)) if retry else None
        return Bound(config_version, route, unguarded, retries)

    def _overridden(self, state: GuardState) -> Rule:
        rule = self._rule
        for override in state.overrides:
            if override.key == self.key and override.action == "set":
                changes = changes_to(rule, Rule.read(override.settings))
                rule = rule.model_copy(update={k: v for k, v in changes.items() if k in LIMITS})
                for name in changes.keys() - LIMITS:
                    state.reporter.once(f"an override of {name} does not apply to {self.key!r}")
        if self.settings.isolation != "thread" or rule.mode == "enforce":
            return rule
        # Only its cap bounds a pool, so a mode covers the breaker alone.
        breaker = rule.breaker and rule.breaker.model_copy(
            update={"mode": rule.breaker.mode or rule.mode}
        )
        return rule.model_copy(update={"mode": "enforce", "breaker": breaker})


def _is_busy(runtime: Runtime) -> bool:
    return any(each.in_flight() for _, each in runtime.state.store.records(Counters))
