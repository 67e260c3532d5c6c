"""Where a dependency's state lies: beside that of the guard being served, or on its own."""

import os
import threading
import weakref
from contextvars import ContextVar
from typing import NamedTuple

from guardrail._admission.route import Route
from guardrail._admission.state import Ledger
from guardrail._config.dependency import LIMITS, DependencySettings
from guardrail._config.rule import Rule
from guardrail._config.settings import Settings
from guardrail._policies.retry import RetryBudget, RetryRecord
from guardrail._routing.rulebook import Budget, Policy
from guardrail._runtime.overrides import DEPENDENCY, make_override
from guardrail._runtime.runtime import Gate
from guardrail._runtime.serving import serving, serving_gate
from guardrail._state.counters import Tally
from guardrail.outbound._pool import Pool

# The dependency whose health check is running. The check's own calls must not be taken for probes.
checking: "ContextVar[Binding | None]" = ContextVar("guardrail health check", default=None)

_bindings: "weakref.WeakSet[Binding]" = weakref.WeakSet()


class Bound(NamedTuple):
    edition: int
    route: Route
    unguarded: Route
    retries: RetryBudget | None


class Binding:
    def __init__(self, settings: DependencySettings) -> None:
        self.settings, self.key = settings, DEPENDENCY + settings.name
        self._rule = settings.rule()
        self._start_afresh()
        _bindings.add(self)

    def _start_afresh(self) -> None:
        self._rebinding = threading.RLock()
        self.pool = Pool(f"guardrail {self.settings.name}")
        self._detach()

    def _detach(self) -> None:
        self._gate: Gate | None = None
        self._own: Gate | None = None
        self._bound: Bound | None = None
        self._visit = serving.visits
        self.healthy_in: tuple[Ledger, int] | None = None  # the round whose health check passed

    def gate(self) -> Gate:
        if (gate := self._gate) is None or self._visit != serving.visits:
            with self._rebinding:
                visit = serving.visits
                self._gate = gate = self._choose_gate()
                self._visit = visit
        return gate

    def bound(self) -> Bound:
        gate = self.gate()
        if not serving.on_a_server:
            gate.follow_overrides()  # no thread does so under a test client
        ledger, bound = gate.ledger, self._bound
        if bound is None or bound.route.ledger is not ledger or bound.edition != ledger.edition:
            with self._rebinding:
                self._bound = bound = self._bind(ledger)
            ledger.dispatch()  # the cap may have grown
        return bound

    def reset(self) -> None:
        # The guard that it last used, and one that has served a request since.
        for gate in {self._gate, self.gate()}:
            if gate:
                gate.ledger.store.record(RetryRecord, self.key).debt = 0
                gate.override(make_override(gate.clock(), self.key, "reset"))
        self._detach()

    def _choose_gate(self) -> Gate:
        """A guard that an earlier test left behind, perhaps with a stopped clock, is not chosen."""
        gate = None if self.settings.clock else serving_gate()
        if gate and (serving.on_a_server or self._visit != serving.visits or _is_busy(gate)):
            return gate
        if self._gate is not self._own or self._own is None:
            self._own = Gate(Settings(clock=self.settings.clock))
        return self._own

    def _bind(self, ledger: Ledger) -> Bound:
        edition, rule = ledger.edition, self._overridden(ledger)
        budget = Budget(self.key, self.key, rule)
        if self.key in ledger.caps:
            ledger.cap(budget)  # a cap that an override brought must go with it
        route = Route(ledger, Policy(self.key, (budget,), rule), "GET").publish()
        unguarded = Route(ledger, Policy(self.key, (), Rule(adaptive=False)), "GET")
        retry = self.settings.retry
        retries = RetryBudget(retry, ledger.store.record(RetryRecord, self.key)) if retry else None
        return Bound(edition, route, unguarded, retries)

    def _overridden(self, ledger: Ledger) -> Rule:
        # Only its cap bounds a pool, so no mode may lift that.
        usable = LIMITS if self.settings.isolation == "thread" else (*LIMITS, "mode")
        rule = self._rule
        for override in ledger.overrides:
            if override.key == self.key and override.action == "set":
                changes = Rule.read(override.settings).given()
                rule = rule.model_copy(update={k: v for k, v in changes.items() if k in usable})
                for name in changes.keys() - usable:
                    ledger.reporter.once(f"an override of {name} does not apply to {self.key!r}")
        return Rule(adaptive=False) if rule.mode == "off" else rule


def _is_busy(gate: Gate) -> bool:
    return any(tally.in_flight() for _, tally in gate.ledger.store.records(Tally))


def _after_fork() -> None:
    """The parent's threads, locks and slots are not the child's."""
    for binding in list(_bindings):
        binding._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
