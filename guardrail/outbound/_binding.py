"""Where a dependency's state lies: beside that of the guard being served, or on its own."""

import threading
from contextvars import ContextVar
from typing import NamedTuple

from guardrail._breaker.gate import BreakerGate
from guardrail._config.owner import DEPENDENCY
from guardrail._config.values import Mode
from guardrail._core.context import GuardContext
from guardrail._core.counters import Counters
from guardrail._core.gate import Gate
from guardrail._core.route import Route
from guardrail._redis.script import Operation
from guardrail._routing.modes import BoundRule
from guardrail._routing.overrides import changes_to, make_override
from guardrail._routing.rulebook import ResolvedRules
from guardrail._rules.rule import Rule
from guardrail._rules.settings import Settings
from guardrail._runtime.bind import Binder
from guardrail._runtime.forks import notice_fork, watch_forks
from guardrail._runtime.route_status import RouteStatus
from guardrail._runtime.runtime import Runtime
from guardrail._runtime.serving import serving
from guardrail._shared.status import Holdoff, hold_off, holdoff_name
from guardrail.outbound._deadline import CallDeadlineGate
from guardrail.outbound._holdoff import HoldoffGate
from guardrail.outbound._judge import Judge
from guardrail.outbound._pool import ThreadPool
from guardrail.outbound._retry_budget import RetryBudget, RetryRecord
from guardrail.outbound._settings import LIMITS, DependencySettings

# The dependency whose health check is running. The check's own calls must not be taken for probes.
checking: "ContextVar[Binding | None]" = ContextVar("guardrail health check", default=None)


class Bound(NamedTuple):
    """A dependency under one version of the rules. `unguarded` is for its health check."""

    route: Route
    unguarded: Route
    breaker: BreakerGate | None
    retries: RetryBudget | None
    mode: Mode


class Binding:
    """Ties one dependency to a guard's state, and again whenever that or its rules change."""

    def __init__(self, settings: DependencySettings) -> None:
        self.settings, self.key = settings, DEPENDENCY + settings.name
        self.judge = Judge(settings)
        self._rule = rule = settings.rule()
        self.spans_servers = bool(rule.rate_limit) or any(
            each and each.scope == "cluster" for each in (*rule.caps, rule.breaker)
        )
        self.after_fork()
        watch_forks(self)

    def __deepcopy__(self, memo: object) -> "Binding":
        """Returns itself, so that a copied client calls the same dependency."""
        return self

    def after_fork(self) -> None:
        self._rebinding = threading.RLock()
        self.pool = ThreadPool(f"guardrail {self.settings.name}")
        self._detach()

    def _detach(self) -> None:
        self._runtime: Runtime | None = None
        self._own: Runtime | None = None
        self._bound: tuple[object, Bound] | None = None  # with the rules that it was bound under
        self._requests_seen = serving.look()
        self.healthy_in: tuple[GuardContext, int] | None = (
            None  # the round whose health check passed
        )

    def runtime(self) -> Runtime:
        if (runtime := self._runtime) is None or self._requests_seen != serving.requests:
            with self._rebinding:
                requests = serving.look()
                self._runtime = runtime = self._choose_runtime()
                self._requests_seen = requests
        return runtime

    def bound(self) -> Bound:
        if not serving.on_a_server:
            notice_fork()
        runtime = self.runtime()
        if not (serving.on_a_server or runtime.is_resting):
            runtime.keep_up()  # no thread does so under a test client
        binder = runtime.binder
        if (known := self._bound) is None or known[0] is not binder.rules:
            with self._rebinding:
                self._bound = known = binder.rules, self._bind(binder)
            binder.store.run_deferred()  # the cap may have grown
        return known[1]

    def for_http(self) -> "Binding":
        """Records that an HTTP client uses it, whose Retry-After all servers must hear of."""
        self.spans_servers |= bool(self.settings.max_retry_after)
        return self

    def hold_off(self, account: int, seconds: float) -> None:
        """Keeps all workers and servers from calling it with that account for so long."""
        context, name = self.runtime().context, holdoff_name(self.key, account)
        hold_off(context.store, name, context.clock() + seconds)
        if context.redis and context.redis.is_usable():
            context.redis.later(Operation(["fleet.holdoffs", name, seconds], ["holdoffs"]))
            context.flush_redis_unless_serving()
            context.store.run_deferred()

    def reset(self) -> None:
        # The guard that it last used, and one that has served a request since.
        for runtime in {self._runtime, self.runtime()}:
            if runtime:
                runtime.store.record(RetryRecord, self.key).debt = 0
                runtime.store.record(Holdoff, self.key).clear()
                runtime.override(make_override(runtime.clock(), self.key, "reset"))
        self._detach()

    def _choose_runtime(self) -> Runtime:
        """Returns the guard being served, unless an earlier test left it, or else its own.

        Limits that are meant for all servers prefer any guard that has Redis or a name to that.
        """
        runtime = None if self.settings.clock else serving.runtime
        if runtime and (
            serving.on_a_server or self._requests_seen != serving.requests or _is_busy(runtime)
        ):
            return runtime
        if self.spans_servers and not self.settings.clock and (runtime := serving.shared):
            runtime.share_outside_a_request()
            return runtime
        if self._runtime is not self._own or self._own is None:
            self._own = Runtime(Settings(clock=self.settings.clock))
        return self._own

    def _bind(self, binder: Binder) -> Bound:
        context, key, rule = binder.context, self.key, self._overridden(binder)
        bound = BoundRule(key, key, rule, rule.mode)
        binder.caps.resize(key, next(iter(bound.caps()), None))  # an override's cap goes with it
        own: list[Gate] = [CallDeadlineGate()] if self.settings.use_deadline else []
        own.append(HoldoffGate(context.store.record(Holdoff, key)))
        route = binder.route(ResolvedRules.of(key, (bound,)), "GET", {rule.mode: own})
        if not route.is_counted:
            RouteStatus().publish(context.store, key)
        if rule.total_cap and rule.total_cap.scope == "cluster" and not context.redis:
            context.reporter.once(f"the cap of {key!r} counts per server, as no guard has redis=")
        breaker = next((each for each in route.gates if isinstance(each, BreakerGate)), None)
        retry = self.settings.retry
        retries = RetryBudget(retry, context.store.record(RetryRecord, key)) if retry else None
        return Bound(route, Route(context, key, is_counted=True), breaker, retries, rule.mode)

    def _overridden(self, binder: Binder) -> Rule:
        rule = self._rule
        for override in binder.overrides:
            if override.key == self.key and override.action == "set":
                changes = changes_to(rule, Rule.read(override.settings))
                rule = rule.model_copy(update={k: v for k, v in changes.items() if k in LIMITS})
                for name in changes.keys() - LIMITS:
                    binder.context.reporter.once(
                        f"an override of {name} does not apply to {self.key!r}"
                    )
        if self.settings.isolation != "thread" or rule.mode == "enforce":
            return rule
        # Only its cap bounds a pool, so a mode covers the breaker alone.
        breaker = rule.breaker and rule.breaker.model_copy(
            update={"mode": rule.breaker.mode or rule.mode}
        )
        return rule.model_copy(update={"mode": "enforce", "breaker": breaker})


def _is_busy(runtime: Runtime) -> bool:
    return any(each.in_flight() for _, each in runtime.store.records(Counters))
