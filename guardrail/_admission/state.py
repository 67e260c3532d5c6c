"""The live state that the routes of one guard have in common in one worker."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from guardrail._admission.clients import Clients
from guardrail._admission.refusal import Cors
from guardrail._config.settings import Clock, Settings
from guardrail._policies.breaker.circuit import Change, Circuit
from guardrail._policies.cap import SlotRecord, Slots
from guardrail._policies.overload.controller import Overload
from guardrail._policies.rate_limit.check import Remote
from guardrail._policies.rate_limit.table import AccountTable
from guardrail._reporter import Reporter
from guardrail._routing.rulebook import Budget
from guardrail._runtime.overrides import DEPENDENCY, Override, post_transition
from guardrail._state.counters import REASONS, Tally
from guardrail._state.store import Store

_NO_CAP = 2**30


class Ledger:
    """It outlives reloads, so requests in flight and their waiters carry over."""

    def __init__(self, store: Store, clock: Clock, reporter: Reporter, settings: Settings) -> None:
        self.store, self.clock, self.reporter = store, clock, reporter
        self.overload = Overload()
        self.on_overload: Callable[[], None] = lambda: None
        self.remote: Remote | None = None
        self.overrides: Sequence[Override] = ()
        self.caps: dict[str, Slots] = {}
        self.circuits: dict[str, Circuit] = {}
        self._budgets: Mapping[str, Budget] = {}
        self._tallies: dict[str, Tally] = {}
        self._summarised = Counter[str]()
        self.edition = 0
        self.lets_requests_wait = False
        self.workers = 0  # of the server, if known: some may not have joined yet
        self._table_size = settings.rate_table_size
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.cors = Cors(settings.cors_origins) if settings.cors_origins else None
        self.clients = Clients(settings.trusted_proxies, self.reporter.once)

    @cached_property
    def accounts(self) -> AccountTable:
        return AccountTable(self.store, self._table_size)

    def cap(self, budget: Budget) -> Slots:
        if (slots := self.caps.get(budget.key)) is None:
            store = self.store
            slots = Slots(store.record(SlotRecord, budget.key), store.crew, store.effects.append)
            slots = self.caps.setdefault(budget.key, slots)
        # A request may be binding its route from the rules before the last change.
        is_dependency = budget.key.startswith(DEPENDENCY)
        self._resize(slots, budget if is_dependency else self._budgets.get(budget.key))
        return slots

    def begin_edition(self, budgets: Mapping[str, Budget]) -> None:
        """The rules have changed, and these are the budgets now. Routes must be bound anew."""
        self.edition += 1
        self._budgets = budgets
        self.lets_requests_wait = any(
            budget.limits.max_queueing_time
            or any(rate.max_wait for rate in budget.limits.rate_limit)
            for budget in budgets.values()
        )
        # Also the caps that only earlier workers used, or snapshots would go on showing them.
        for key, record in self.store.records(SlotRecord):
            if not key.startswith(DEPENDENCY):
                record.limit = _limit(budgets.get(key))
        for key, slots in list(self.caps.items()):
            if not key.startswith(DEPENDENCY):
                self._resize(slots, budgets.get(key))

    @staticmethod
    def _resize(slots: Slots, budget: Budget | None) -> None:
        """With its cap gone, whoever still waits is let through."""
        slots.record.limit = limit = _limit(budget)
        slots.limit = limit or _NO_CAP
        if budget:
            slots.queue_size = budget.limits.max_queue_size
            slots.record.rule = budget.name.encode()[:255]

    def dispatch(self) -> None:
        """Serves this worker's waiters, after something changed that they were not told of."""
        for slots in list(self.caps.values()):
            if slots.needs_dispatch():
                with self.store.lock:
                    slots.dispatch(self.clock())
        self.store.run_effects()

    def review_breakers(self) -> None:
        for circuit in list(self.circuits.values()):
            with self.store.lock:
                circuit.review(self.clock())
        self.store.run_effects()

    def tally(self, route: str) -> Tally:
        if route not in self._tallies:
            tally = self.store.record(Tally, f"{self.store.crew.row} {route}")
            # What the row's last worker refused is not this one's news.
            self._summarised.update(_refusals(route, tally))
            self._tallies.setdefault(route, tally)
        return self._tallies[route]

    def new_refusals(self) -> Counter[str]:
        """This worker's since the last call, in words."""
        total = Counter[str]()
        for route, tally in list(self._tallies.items()):
            total.update(_refusals(route, tally))
        new, self._summarised = total - self._summarised, total
        return new

    def publish_limits(self) -> None:
        for route, load in list(self.overload.routes.items()):
            self.tally(route).adaptive_limit = self.overload.limit_of(load)

    def another_worker_is_free(self) -> bool:
        roster = self.store.crew.roster
        seated = sum(map(bool, roster.pids[: roster.rows]))
        return bool(sum(roster.busy[: roster.rows]) < max(self.workers, seated))

    def announce(self, route: str, change: Change) -> None:
        def tell() -> None:
            self.reporter.emit(post_transition(self.store, route, change))

        self.store.effects.append(tell)


def _limit(budget: Budget | None) -> int:
    return (budget and budget.limits.max_concurrency) or 0


def _refusals(route: str, tally: Tally) -> dict[str, int]:
    return {
        f"{verb} on {route!r} ({reason})": count
        for verb, counts in (
            ("refused", tally.refusals),
            ("would be refused", tally.shadow_refusals),
        )
        for reason, count in zip(REASONS, counts[:], strict=True)
        if count
    }
