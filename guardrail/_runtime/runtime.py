"""The rules in force in this process, bound to the store in use."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from guardrail._admission.route import is_guarded
from guardrail._admission.router import Router
from guardrail._admission.state import Ledger
from guardrail._config.errors import ConfigError
from guardrail._config.rule import Limits, Rule
from guardrail._config.settings import Settings
from guardrail._policies.rate_limit.check import Remote
from guardrail._reporter import Reporter, log
from guardrail._routing.pattern import Pattern
from guardrail._routing.rulebook import OTHER_ROUTES, WHOLE_APP, Rulebook, parse_rules
from guardrail._routing.tables import RouteTable
from guardrail._runtime.overrides import Override, Overrides
from guardrail._state.discovery import Server
from guardrail._state.status import ABOUT, Board, RouteNotice, WorkerNotice
from guardrail._state.store import Store
from guardrail.events import OverloadEnded, OverloadStarted
from guardrail.snapshot import RulesNotice


@dataclass(slots=True)
class Door:
    """Where one app's requests come in. Its router is replaced whenever anything changes."""

    router: Router
    is_plain: bool  # a server has been joined, and the path is all that the router needs


class Gate:
    def __init__(self, settings: Settings) -> None:
        self._set(settings)
        self.clock = settings.clock or time.monotonic
        self.reporter = Reporter(settings.on_event)
        self.checks: dict[type, Callable[[Settings], None]] = {}  # the adapters' own demands
        self.remote: Remote | None = None
        self._doors: dict[RouteTable, Door] = {}
        self._stale_rules = False
        self.start_afresh()

    def start_afresh(self, overrides: Sequence[Override] = ()) -> None:
        """At first, and in a forked child: its parent's counts and locks are not its own."""
        self._changing = threading.RLock()
        self._overloaded_since: float | None = None
        self.use(Store(), None, overrides)

    def use(self, store: Store, server: Server | None, overrides: Sequence[Override]) -> None:
        """Requests in flight finish in the store that admitted them."""
        ledger = Ledger(store, self.clock, self.reporter, self.settings)
        ledger.on_overload, ledger.remote = self.note_overload, self.remote
        notice = store.record(WorkerNotice, str(store.crew.row))
        notice.signal, notice.overloaded = b"", False
        about = Board(store, ABOUT)
        with store.lock:
            about.write([self.settings.name, server and server.address])
        with self._changing:
            self.ledger, self.notice, self.overrides = ledger, notice, Overrides(store)
            self._is_on_a_server = server is not None
            ledger.configure(self.settings)  # a reload may have come in between
            self.note_stale_rules(self._stale_rules)
            for override in overrides:
                self.overrides.apply(self.clock(), override)
            self.rebuild()

    def door(self, table: RouteTable) -> Door:
        with self._changing:
            if is_new := table not in self._doors:
                router = Router(self._rulebook(table), self.ledger)
                self._doors[table] = Door(router, self._is_plain(table))
            door = self._doors[table]
        if is_new:
            self._report_typos(door)
        return door

    def is_scrape(self, path: str) -> bool:
        """Like a rule, `metrics_path` holds whatever slashes are added to it or left out."""
        wanted = self._scrape_segments
        if wanted is None or (wanted and wanted[-1] not in path):  # spares most paths the split
            return False
        return _segments(path) == wanted

    def reconfigure(self, settings: Settings) -> None:
        self._check(settings)
        with self._changing:
            self._set(settings)
            self.ledger.configure(settings)
            self.rebuild()
        self._after_change()

    def note_stale_rules(self, stale: bool) -> None:
        store = self.ledger.store
        self._stale_rules = store.record(RulesNotice, str(store.crew.row)).stale = stale

    def override(self, override: Override) -> None:
        self._check_override(override)
        for event in self.overrides.apply(self.clock(), override):
            self.reporter.emit(event)
        self.follow_overrides()

    def follow_overrides(self) -> None:
        if self.overrides.version == self._overrides_version and self.clock() < self._next_expiry:
            return
        with self._changing:
            before = self.ledger.overrides
            self.rebuild()
            after = self.ledger.overrides
        self._after_change()
        self._report_overrides(before, after)

    def note_overload(self) -> None:
        cause, now = self.ledger.overload.cause, self.clock()
        with self.ledger.store.thread_lock:
            since = self._overloaded_since
            self._overloaded_since = (now if since is None else since) if cause else None
            self.notice.overloaded = bool(cause)
        if cause and since is None:
            self.reporter.emit(OverloadStarted(cause))
        elif not cause and since is not None:
            self.reporter.emit(OverloadEnded(now - since))

    def rebuild(self) -> None:
        with self._changing:
            ledger = self.ledger
            self._overrides_version = self.overrides.version
            ledger.overrides = self.overrides.active(self.clock())
            self._next_expiry = min((o.until or inf for o in ledger.overrides), default=inf)
            rulebooks = [self._rulebook(table) for table in self._doors or [RouteTable()]]
            ledger.begin_edition({budget.key: budget for budget in rulebooks[0].budgets()})
            for (table, door), rulebook in zip(self._doors.items(), rulebooks, strict=False):
                router = Router(rulebook, ledger)
                router.take_over(door.router)
                old, door.router, door.is_plain = door.router, router, self._is_plain(table)
                self._retire_routes(old, rulebook, table)

    def _set(self, settings: Settings) -> None:
        self._rules, self.settings = parse_rules(settings), settings
        self._scrape_segments = _segments(settings.metrics_path) if settings.metrics_path else None

    def _is_plain(self, table: RouteTable) -> bool:
        return self._is_on_a_server and not (table.root_path or self.settings.metrics_path)

    def _retire_routes(self, old: Router, rulebook: Rulebook, table: RouteTable) -> None:
        """A route that is gone keeps its counts, but must not show a cap or an open breaker."""
        named = {OTHER_ROUTES, *(route.name for route in table.routes)}
        named |= {pattern.name for pattern, _ in self._rules.values()}
        named |= {override.route for override in self.ledger.overrides}
        for method, path in list(old.examples):
            before, after = old.rulebook.policy(method, path), rulebook.policy(method, path)
            name = before.route
            is_gone = not is_guarded(after) if after.route == name else name not in named
            if is_gone and is_guarded(before):
                notice = self.ledger.store.record(RouteNotice, name)
                memoryview(notice).cast("B")[:] = bytes(RouteNotice())
                self.ledger.circuits.pop(name, None)

    def _check(self, settings: Settings) -> None:
        for check in list(self.checks.values()):
            check(settings)

    def _check_override(self, override: Override) -> None:
        if override.pattern or override.route == WHOLE_APP:
            rules = {override.route: Rule.read(override.settings)}
            self._check(self.settings.model_copy(update={"rules": rules}))

    def _report_overrides(self, before: Sequence[Override], after: Sequence[Override]) -> None:
        for ended in (each for each in before if each not in after):
            log(logging.INFO, f"override ended: {ended}")
        for new in (each for each in after if each not in before):
            lasting = f" for {max(0.0, new.until - self.clock()):.0f} s" if new.until else ""
            log(logging.WARNING, f"override in force{lasting}: {new}")
            try:
                self._check_override(new)  # the command line cannot know the adapter
            except ConfigError as error:
                log(logging.WARNING, f"part of that override has no effect: {error}")

    def _after_change(self) -> None:
        self.ledger.dispatch()
        for door in list(self._doors.values()):
            self._report_typos(door)

    def _rulebook(self, table: RouteTable) -> Rulebook:
        outermost: Limits = self.settings
        rules: dict[str, tuple[Pattern, Rule]] = dict(self._rules)
        for override in self.ledger.overrides:
            if pattern := override.pattern:
                pattern, rule = rules.get(pattern.key) or (pattern, Rule())
                rules[pattern.key] = pattern, override.applied_to(rule)
            elif override.route == WHOLE_APP:
                outermost = override.applied_to(outermost)
        return Rulebook(outermost, rules.values(), table.routes)

    def _report_typos(self, door: Door) -> None:
        for pattern in door.router.rulebook.likely_typos():
            self.reporter.once(f"the rule {pattern.name!r} matches no route of the app; a typo?")


def _segments(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]
