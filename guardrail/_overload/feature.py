"""One worker's overload control: its gates, its upkeep, and the news of overload."""

import time
from functools import partial
from math import inf
from threading import get_native_id

from guardrail._clients.addresses import Clients
from guardrail._config.values import Mode
from guardrail._core.context import Feature, GuardContext
from guardrail._core.gate import Passage
from guardrail._core.grouping import Groups
from guardrail._core.refusal import Refusals
from guardrail._core.request import SAFE_METHODS, Request
from guardrail._core.route import Route
from guardrail._overload.controller import Arrival, Overload
from guardrail._overload.estimate import RouteLoad
from guardrail._overload.gate import HoldGate, ShedGate, ThreadGate
from guardrail._overload.shedding import OverloadRecord
from guardrail._overload.signals.cpu import CpuMeter
from guardrail.events import OverloadEnded, OverloadStarted

_UPDATE_EVERY = 0.25


class OverloadControl(Feature):
    """Has one controller for each mode, or shadow routes would fill the enforced limit."""

    def __init__(self, context: GuardContext) -> None:
        self._context, store = context, context.store
        self.controllers = {
            mode: Overload(
                store.record(OverloadRecord, mode),
                context.threads,
                store.deferred.append,
                mode == "shadow",
            )
            for mode in ("enforce", "shadow")
        }
        self.overloaded_since: float | None = None
        self._loads = {mode: Groups(RouteLoad) for mode in self.controllers}
        self._held_routes: set[str] = set()
        self._shortcuts: set[Route] = set()
        self._cpu = CpuMeter()
        self._update_at = time.monotonic() + _UPDATE_EVERY

    def configure(self, clients: Clients, max_cpu: float | None) -> None:
        self._clients, self._max_cpu = clients, max_cpu

    def gates(
        self,
        route: str,
        mode: Mode,
        refusals: Refusals,
        *,
        method: str,
        level: int,
        client_timeout: float | None,
        is_catch_all: bool,
        uses_threads: bool,
    ) -> tuple[ShedGate, ThreadGate | None, HoldGate]:
        """Returns a route's first gate, and its last two."""
        clients, is_write = self._clients, method not in SAFE_METHODS
        load_at = self._loads[mode].of(route, is_catch_all)

        def describe(permit: Passage) -> Arrival:
            request, own_level = permit.request, level if permit.level is None else permit.level
            load, client = load_at(request.path), clients.identify(request, is_for_a_limit=False)
            blocks_a_thread = request.blocks_a_thread
            takes_turns = blocks_a_thread and not self._context.pool.has_a_loop
            thread = get_native_id() if takes_turns else 0
            facts = is_write, blocks_a_thread, client_timeout, thread
            return Arrival(load, own_level, client, *facts, is_impatient=permit.is_impatient)

        arguments, is_enforced = (self._context, self.controllers[mode], refusals), mode != "shadow"
        shed, hold = ShedGate(*arguments), HoldGate(*arguments)
        shed.describe, shed.report = describe, self.report
        hold.load_at, hold.shortcuts = load_at, self._shortcuts
        hold.keeps_order = not uses_threads and self._context.pool.unit != "threads"
        hold.on_hold = partial(self._held_routes.add, route) if is_enforced else None
        return shed, ThreadGate(*arguments) if uses_threads and is_enforced else None, hold

    def read_wait(self, request: Request) -> float:
        """Returns how long a request queued in front of the guard. Call it with no lock held."""
        wait = request.queue_wait()
        return self.controllers["enforce"].offset.queued(wait) if wait else 0.0

    def update(self) -> None:
        if (now := time.monotonic()) < self._update_at:
            return
        self._update_at, store = now + _UPDATE_EVERY, self._context.store
        cpu = self._cpu.sample(now) if self._max_cpu else 0.0
        with store.thread_lock:
            for controller in self.controllers.values():
                if cpu is not None:
                    controller.watermark.sample(cpu, self._max_cpu or 1.0)
                controller.update(self._context.clock())
            while self._shortcuts:  # the next sample may be due sooner now
                self._shortcuts.pop().shortcut_until = -inf
        store.run_deferred()
        self.before_snapshot()
        self.report()

    def before_snapshot(self) -> None:
        """Publishes the adaptive limit, for each route that it has held back."""
        with self._context.store.thread_lock:
            limit = self.controllers["enforce"].limiter.limit
            for route in self._held_routes:
                self._context.counters(route).adaptive_limit = limit
            if not limit:
                self._held_routes.clear()

    def report(self) -> None:
        """Reports that overload has started or ended, if it has. Call it with no lock held."""
        context, controllers = self._context, self.controllers
        with context.store.thread_lock:
            now, since = context.clock(), self.overloaded_since
            cause = controllers["enforce"].cause(now) or controllers["shadow"].cause(now)
            self.overloaded_since = (now if since is None else since) if cause else None
            context.status.overloaded = bool(cause)
        if cause and since is None:
            context.reporter.emit(OverloadStarted(cause))
        elif not cause and since is not None:
            context.reporter.emit(OverloadEnded(now - since))
