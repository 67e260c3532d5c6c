"""One worker's isolation of slow routes: its pools, its gates and its upkeep."""

import time
from collections.abc import Callable
from functools import partial
from itertools import islice

from guardrail._config.values import Mode
from guardrail._core.context import Feature, GuardContext
from guardrail._core.refusal import Refusals
from guardrail._core.request import CLIENT_TIMEOUT, SAFE_METHODS, Request
from guardrail._isolation.cap import Isolations
from guardrail._isolation.checkouts import watched
from guardrail._isolation.figures import ALL_WORKERS
from guardrail._isolation.gate import (
    HealthCheckGate,
    IsolationGate,
    IsolationUse,
    SparingGate,
    UsageGate,
)
from guardrail._isolation.isolator import Isolator
from guardrail._isolation.pools import AnyioPool, Occupancy, Pool, WorkerPool
from guardrail._shared.processes import count_workers
from guardrail.events import Event

_UPDATE_EVERY = 0.5
_LEAST_HUNG = 3  # requests whose clients have left
_MOST_LOOKED_AT = 32


class RouteIsolation(Feature):
    """Has one isolator for each mode, or shadow routes would get enforced ones isolated."""

    def __init__(self, context: GuardContext, read_wait: Callable[[Request], float]) -> None:
        self._context, self._read_wait = context, read_wait
        self._isolators: dict[Mode, Isolator] = {}
        self._pools: dict[tuple[Mode, bool], Pool | None] = {}
        self._update_at = time.monotonic() + _UPDATE_EVERY
        context.store.record(Isolations, f"enforce {context.store.workers.index}").size = 0

    def gate(
        self,
        route: str,
        mode: Mode,
        refusals: Refusals,
        *,
        method: str,
        client_timeout: float | None,
        is_catch_all: bool,
        uses_threads: bool,
        is_adaptive: bool,
        is_health_check: bool,
    ) -> UsageGate | None:
        """Returns a route's gate. One that is not adaptive only counts against its pool."""
        isolator, pool = self._isolator(mode), self._pool(mode, uses_threads)
        usage_at, timeout = (
            isolator.usages.of(route, is_catch_all),
            client_timeout or CLIENT_TIMEOUT,
        )
        use = IsolationUse(route, refusals, usage_at, pool, timeout, method not in SAFE_METHODS)
        if is_adaptive:
            return IsolationGate(self._context, isolator, use)
        if is_health_check and self._context.is_serving:
            gate = HealthCheckGate(self._context, isolator, use)
            gate.read_wait = self._read_wait
            return gate
        return UsageGate(self._context, isolator, use) if pool else None

    def first_gate(self, mode: Mode) -> SparingGate | None:
        return SparingGate(self._isolator(mode)) if mode == "shadow" else None

    def update(self) -> None:
        self._judge_connections()
        if (now := time.monotonic()) < self._update_at:
            return
        self._update_at = now + _UPDATE_EVERY
        self.before_snapshot()
        for isolator in list(self._isolators.values()):
            self._count_workers(isolator)
            self._find_hung_routes(isolator)
        self._context.store.run_deferred()

    def before_snapshot(self) -> None:
        self._judge_connections()
        with self._context.store.thread_lock:
            for isolator in list(self._isolators.values()):
                isolator.update(self._context.clock())
        self._context.store.run_deferred()

    def _judge_connections(self) -> None:
        for checkouts in list(watched):
            checkouts.update(self._context)

    def _find_hung_routes(self, isolator: Isolator) -> None:
        """Isolates a route that had been responding, has long not, and is losing its clients."""
        lock, now = self._context.store.thread_lock, self._context.clock()
        with lock:
            silent = {
                usage: list(islice(usage.running, _MOST_LOOKED_AT))
                for usage in isolator.active
                if len(usage.running) >= _LEAST_HUNG
                and usage.ends
                and now - max(usage.ends[-1], next(iter(usage.running.values())))
                > max(CLIENT_TIMEOUT / 2, usage.due())
            }
        for usage, oldest in silent.items():
            left = sum(not each.is_impatient and each.request.has_left() for each in oldest)
            if left >= max(_LEAST_HUNG, len(oldest) / 2):
                with lock:
                    isolator.isolate_hung(now, usage)

    def _count_workers(self, isolator: Isolator) -> None:
        if self._context.store.shared:
            isolator.workers.started = count_workers()

    def _isolator(self, mode: Mode) -> Isolator:
        """Returns a mode's isolator, made on first use so that shadow mode takes no memory."""
        if mode not in self._isolators:
            store = self._context.store
            own = store.record(Isolations, f"{mode} {store.workers.index}")
            of_server = store.record(Isolations, f"{mode} {ALL_WORKERS}")
            workers = WorkerPool(
                store.record(Occupancy, mode), store.workers, self._context.pool.has_a_queue
            )
            new = Isolator(own, of_server, workers, self._emit, mode == "shadow")
            self._count_workers(self._isolators.setdefault(mode, new))
        return self._isolators[mode]

    def _pool(self, mode: Mode, uses_threads: bool) -> Pool | None:
        context, server = self._context, self._context.pool
        pool: Pool | None = None
        if server.unit == "workers":
            pool = self._isolator(mode).workers
        elif server.unit:
            pool, uses_threads = Pool(server.unit, server.size, server.has_a_queue), False
        elif uses_threads:
            pool = AnyioPool(context.threads)
        return self._pools.setdefault((mode, uses_threads), pool)

    def _emit(self, event: Event) -> None:
        self._context.store.deferred.append(partial(self._context.reporter.emit, event))
