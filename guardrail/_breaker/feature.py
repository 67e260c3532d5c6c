"""One worker's breakers, and the gates in front of them."""

from collections.abc import Callable
from functools import partial

from guardrail._breaker.circuit import FLEET, Circuit, Transition
from guardrail._breaker.cluster import ClusterBreakers
from guardrail._breaker.gate import BreakerGate
from guardrail._breaker.records import BreakerShape, breaker_name, log_transition, open_circuit
from guardrail._breaker.settings import Breaker
from guardrail._breaker.warming import WarmAt, WarmingBreakerGate
from guardrail._config.owner import DEPENDENCY
from guardrail._core.context import Feature, GuardContext
from guardrail._core.counters import Counters
from guardrail._core.refusal import Refusals
from guardrail._core.request import Request


class Breakers(Feature):
    """Makes each route's breaker, and lets time pass for those that no request reaches."""

    def __init__(self, context: GuardContext, cluster: ClusterBreakers | None = None) -> None:
        self._context, self._cluster = context, cluster
        self._circuits: dict[tuple[str, bool], Circuit] = {}  # by route, and whether in shadow

    def configure(self, client_number: Callable[[Request], int]) -> None:
        """Forgets the breakers of the rules before. Gates must then be made anew."""
        self._circuits, self._client_number = {}, client_number
        if self._cluster:  # a dependency is bound anew only by its next call
            self._cluster.leave(lambda name: not name.startswith(DEPENDENCY))

    def gate(
        self,
        route: str,
        config: Breaker,
        rule: str,
        cap: int | None,
        refusals: Refusals,
        is_shadow: bool,
        warm_at: WarmAt | None = None,
    ) -> BreakerGate:
        """`rule` is the one that sets the breaker, and `cap` the route's tightest."""
        context, shape = self._context, BreakerShape.of(config, is_shadow)
        announce = partial(self._announce, route, is_shadow, config.scope == "cluster")
        circuit = open_circuit(context.store, route, shape, config, announce, cap)
        is_outgoing = route.startswith(DEPENDENCY)
        circuit.client_of = self._client_behind if is_outgoing else self._client_number
        self._circuits[route, is_shadow] = circuit
        self._share(breaker_name(route, is_shadow), circuit)
        counters = Counters() if is_shadow else context.counters(route)
        if warm_at and config.slow_call_duration:
            return WarmingBreakerGate(circuit, rule, refusals, counters, warm_at=warm_at)
        return BreakerGate(circuit, rule, refusals, counters)

    def before_snapshot(self) -> None:
        for circuit in list(self._circuits.values()):
            with self._context.store.lock:
                circuit.review(self._context.clock())
        self._context.store.run_deferred()

    def _share(self, name: str, circuit: Circuit) -> None:
        if circuit.config.scope == "server":
            if self._cluster and name.startswith(DEPENDENCY):
                self._cluster.leave(name.__eq__)
        elif self._cluster:
            self._cluster.join(name, circuit, self._context)
        else:
            note = f"the breaker of {name!r} opens per server, as no guard has redis="
            self._context.reporter.once(note)

    def _client_behind(self, call: Request) -> int:
        return self._client_number(call.made_for or call)

    def _announce(
        self, route: str, is_shadow: bool, is_shared: bool, transition: Transition
    ) -> None:
        """Reports a transition, once the caller's lock is released."""
        store, emit = self._context.store, self._context.reporter.emit
        store.deferred.append(lambda: emit(log_transition(store, route, is_shadow, transition)))
        is_a_decision = transition.new != "half_open" and transition.cause != FLEET
        if is_shared and is_a_decision and self._cluster:
            self._cluster.wake()
            self._context.flush_redis_unless_serving()
