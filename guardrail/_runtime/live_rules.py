"""One guard's rules in one process, with their overrides, bound to the store in use."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from guardrail._clients.addresses import Clients
from guardrail._config.errors import ConfigError
from guardrail._core.context import GuardContext
from guardrail._core.pools import ServerPool
from guardrail._core.route import Route
from guardrail._overload.signals.backlog import Backlogs
from guardrail._overload.signals.status import WaitSignalStatus
from guardrail._reporter import Reporter, log
from guardrail._routing.decorated import HandlerRule
from guardrail._routing.modes import WHOLE_APP
from guardrail._routing.overrides import Override
from guardrail._routing.pattern import Pattern
from guardrail._routing.route_names import RouteNames
from guardrail._routing.router import Router
from guardrail._routing.rulebook import OTHER_ROUTES, Rulebook, bind_rules, parse_rules
from guardrail._routing.tables import RouteTable
from guardrail._rules.rule import Limits, Rule
from guardrail._rules.settings import Settings
from guardrail._runtime.bind import Binder
from guardrail._runtime.checks import Check, check_references, check_rules, run_checks
from guardrail._runtime.overrides import Overrides
from guardrail._runtime.redis_store import RedisStore
from guardrail._runtime.route_status import RouteStatus
from guardrail._shared.discovery import Server
from guardrail._shared.status import server_info
from guardrail._shared.store import Store


@dataclass(slots=True)
class GuardedApp:
    """An app that a guard is mounted on. Its router is replaced whenever anything changes."""

    table: RouteTable
    router: Router[Route]
    version: int = 0  # grows with each change, so that a middleware need not look for one


class LiveRules:
    """Keeps each app's routes bound to the present settings, overrides and store."""

    def __init__(self, settings: Settings) -> None:
        check_rules(settings)
        self.clock = settings.clock or time.monotonic
        self.reporter = Reporter(settings.on_event)
        self._adopt(settings)
        name = settings.route_name
        self.route_names = RouteNames(name, self.reporter) if name else None
        self.checks: dict[object, Check] = {}  # what its middleware and its handles need
        self.handlers: list[HandlerRule] = []  # of `@guard.rule`
        self.server: Server | None = None  # once it has joined one
        self.pool = ServerPool()  # that server's
        self.redis_store: RedisStore | None = None
        self.wait_signal = WaitSignalStatus()
        self.has_stale_rules = False  # its file cannot be used
        self.is_resting = False  # see `can_rest`; any change ends it
        self._apps: dict[int, GuardedApp] = {}  # by the id of the framework's object
        self._changing = threading.RLock()
        self._rebuild_at = -inf  # or else when the next override ends
        self._inherited_overrides: Sequence[Override] = ()

    @cached_property
    def binder(self) -> Binder:
        """Made on first use, so that a forked child that serves nothing pays nothing."""
        return self._new_binder(Store(), None, self._inherited_overrides)

    @cached_property
    def overrides(self) -> Overrides:
        return Overrides(self.store)

    @cached_property
    def backlogs(self) -> Backlogs:
        return Backlogs(self.store)

    @property
    def store(self) -> Store:
        return self.binder.store

    @property
    def context(self) -> GuardContext:
        return self.binder.context

    def app(self, table: RouteTable) -> GuardedApp:
        """Returns the app that has these routes. It raises if they cannot be read."""
        if id(table.app) not in self._apps:
            _ = table.routes  # with no lock held, as it may import views, whose decorators take it
        with self._changing:
            if is_new := id(table.app) not in self._apps:
                rulebook = Rulebook(*self._overridden(self.binder.overrides), table, self.handlers)
                self._apps[id(table.app)] = GuardedApp(table, self.binder.router(rulebook))
                if rulebook.route_rules.budgets:
                    self._rebuild()
            app = self._apps[id(table.app)]
        if is_new:
            self._after_change()
        return app

    def every_rule(self) -> dict[str, Rule]:
        """Returns the rules that are written anywhere, by name, and without overrides."""
        return self.settings.every_rule() | self._handler_rules()

    def apps(self) -> list[GuardedApp]:
        """Returns the apps that have had a request."""
        return list(self._apps.values())

    def use(self, store: Store, server: Server | None, overrides: Sequence[Override] = ()) -> None:
        """Moves to another store. Slots and waiters go along; other counts start afresh."""
        with self._changing:
            new = self._new_binder(store, server, overrides, self.binder)
            self.binder, self.overrides, self.backlogs = new, Overrides(store), Backlogs(store)
            self._rebuild()
        store.run_deferred()

    def start_afresh(self) -> None:
        """Moves to an empty store of its own. Requests in flight end on the old one."""
        with self._changing:
            if name := self.settings.route_name:
                self.route_names = RouteNames(name, self.reporter)
            for app in self._apps.values():
                app.router.examples = []  # or snapshots would go on showing their routes
            store, self.wait_signal = Store(self.store), WaitSignalStatus()
            self.binder = self._new_binder(store, None, ())
            self.overrides, self.backlogs = Overrides(store), Backlogs(store)
            self._rebuild()
        store.run_deferred()

    def reconfigure(self, settings: Settings) -> None:
        """Applies reloaded settings. Raises ConfigError, and then changes nothing."""
        with self._changing:
            self._check(settings)
            self._adopt(settings)
            self._rebuild()
        self._after_change()

    def rebind(self) -> None:
        """Binds every route anew, as after an exporter has been added."""
        with self._changing:
            self._rebuild()

    def unshared_overrides(self) -> list[Override]:
        """Returns the overrides made before any server was joined, which go into the next store."""
        return [] if self.server or self.store.shared else self.overrides.active(self.clock())

    def override(self, override: Override) -> None:
        """Applies an override to all workers. Raises ConfigError if the adapter cannot obey it."""
        self._check_override(override)
        for event in self.overrides.apply(self.clock(), override):
            self.reporter.emit(event)
        self.follow_overrides()

    def follow_overrides(self) -> None:
        """Catches up with the overrides that others have made, and with those that have ended."""
        if self.clock() < self._rebuild_at and not self.overrides.has_changed():
            return
        with self._changing:
            before = self.binder.overrides
            self._rebuild()
            after = self.binder.overrides
        self._after_change()
        self._report_overrides(before, after)

    def can_rest(self) -> bool:
        """Returns whether no override can come from another process, and none is due to end."""
        return self._rebuild_at == inf and not self.store.shared

    def after_fork(self) -> None:
        """Makes a child count alone. Routes are bound anew only if it serves a request."""
        if "binder" in vars(self):
            self._inherited_overrides = self.unshared_overrides()
            vars(self).pop("binder").store.after_fork()
            vars(self).pop("overrides", None)
            vars(self).pop("backlogs", None)
        self.server, self.wait_signal, self.is_resting = None, WaitSignalStatus(), False
        self._changing, self._rebuild_at, self.pool = threading.RLock(), -inf, ServerPool()
        for app in self._apps.values():
            app.version += 1

    def _adopt(self, settings: Settings) -> None:
        self._rules, self.settings = parse_rules(settings), settings
        self.metrics_path = settings.metrics_path  # read for each request, which a model makes slow
        proxies, header = settings.trusted_proxies, settings.client_address_header
        self.clients = Clients(proxies, self.reporter.once, header)

    def _new_binder(
        self,
        store: Store,
        server: Server | None,
        overrides: Sequence[Override],
        earlier: Binder | None = None,
    ) -> Binder:
        redis, info, in_store = self.redis_store, server_info(store), Overrides(store)
        context = GuardContext(store, self.clock, self.reporter, redis, server is not None)
        context.status.stale_rules = self.has_stale_rules
        context.pool = self.pool
        with store.lock:
            if server or not info.read()[0]:  # a task worker leaves its server's
                info.write([self.settings.name, server and server.address])
        for override in overrides:
            in_store.apply(self.clock(), override)
        binder = Binder(context, self.settings, redis, earlier)
        self._configure(binder, in_store.active(self.clock()))
        return binder

    def _configure(self, binder: Binder, overrides: Sequence[Override]) -> list[Rulebook]:
        """Gives the binder the rules of all apps, and returns each app's rulebook."""
        settings, (outermost, rules) = self.settings, self._overridden(overrides)
        books = [x.router.rulebook.with_rules(outermost, rules, self.handlers) for x in self.apps()]
        bound = {} if books else bind_rules(outermost, rules)
        for key, rule in (each for book in books for each in book.budgets.items()):
            if key not in bound or rule.limits.has_budgets():  # one app's handler may have them
                bound[key] = rule
        binder.configure(settings, self.clients, bound, overrides)
        expects_a_header = bool(settings.request_start_header)
        self.wait_signal.configure(binder.context, settings.adaptive, expects_a_header)
        return books

    def _rebuild(self) -> None:
        """Gives each app a new router, for the present rules, overrides and store."""
        binder, overrides = self.binder, self.overrides.follow(self.clock())
        rulebooks = self._configure(binder, overrides)
        self._rebuild_at = min((each.until or inf for each in overrides), default=inf)
        self.is_resting = False
        for app, rulebook in zip(self.apps(), rulebooks, strict=True):
            old, router = app.router, binder.router(rulebook)
            router.take_over(old)
            app.router, app.version = router, app.version + 1
            self._retire_routes(old, app)

    def _overridden(
        self, overrides: Sequence[Override]
    ) -> tuple[Limits, list[tuple[Pattern, Rule]]]:
        """Returns the guard's own limits and its rules, with the overrides applied."""
        outermost: Limits = self.settings
        rules = dict(self._rules)
        for override in overrides:
            if pattern := override.pattern:
                pattern, rule = rules.get(pattern.key) or (pattern, Rule())
                rules[pattern.key] = pattern, override.applied_to(rule)
            elif override.route == WHOLE_APP:
                outermost = override.applied_to(outermost)
        return outermost, list(rules.values())

    def _retire_routes(self, old: Router[Route], app: GuardedApp) -> None:
        """Hides the cap and the breaker of each route that is gone. It keeps its counts."""
        if old.rulebook is app.router.rulebook:
            return
        named = {OTHER_ROUTES, *app.table.names()}
        named |= {pattern.name for pattern, _ in self._rules.values()}
        named |= {override.route for override in self.binder.overrides}
        for example in list(old.examples):
            before, after = old.rulebook.policy(*example), app.router.rulebook.policy(*example)
            name = before.route
            is_gone = not after.is_guarded if after.route == name else name not in named
            if is_gone and before.is_guarded:
                RouteStatus().publish(self.store, name)

    def _check(self, settings: Settings) -> None:
        parse_rules(settings)
        self._check_rules(settings, settings.every_rule() | self._handler_rules())

    def _check_rules(self, settings: Settings, rules: Mapping[str, Rule]) -> None:
        run_checks([check_references, *self.checks.values()], settings, rules)

    def _handler_rules(self) -> dict[str, Rule]:
        rules: dict[str, Rule] = {}
        for number, each in enumerate(self.handlers):
            rules[f"{each.name} #{number}" if each.name in rules else each.name] = each.rule
        return rules

    def _check_override(self, override: Override) -> None:
        if override.action == "set" and (override.pattern or override.route == WHOLE_APP):
            self._check_rules(self.settings, {override.route: Rule.read(override.settings)})

    def _after_change(self) -> None:
        self.store.run_deferred()  # a cap may have grown, and let waiters in
        for app in self.apps():
            self._report_typos(app)
        self._report_unrouted()

    def _report_unrouted(self) -> None:
        if not (apps := self.apps()):
            return
        found = {rule for app in apps for rule in app.router.rulebook.route_rules.found}
        for rule in (each for each in self.handlers if each not in found):
            self.reporter.once(
                f"no known route leads to {rule.name!r}, so its @guard.rule has no effect; "
                "decorate what the route calls, or write a rule for its path"
            )
        if self.settings.default_rule and not all(app.table.routes for app in apps):
            self.reporter.once(
                'default_rule has no effect, as no routes were found; write a rule for "/*"'
            )

    def _report_overrides(self, before: Sequence[Override], after: Sequence[Override]) -> None:
        for ended in (each for each in before if each not in after):
            log(logging.INFO, f"override ended: {ended}", facts=_facts("OverrideEnded", ended))
        for new in (each for each in after if each not in before):
            lasting = f" for {new.seconds_left(self.clock()):.0f} s" if new.until else ""
            log(
                logging.WARNING,
                f"override in force{lasting}: {new}",
                facts=_facts("OverrideStarted", new),
            )
            try:
                self._check_override(new)  # the command line cannot know the adapter
            except ConfigError as error:
                log(logging.WARNING, f"part of that override has no effect: {error}")

    def _report_typos(self, app: GuardedApp) -> None:
        for pattern in app.router.rulebook.bindings.likely_typos():
            self.reporter.once(f"the rule {pattern.name!r} matches no route of the app; a typo?")


def _facts(event: str, override: Override) -> dict[str, object]:
    details = {"route": override.route, "action": override.action, "settings": override.settings}
    return {"guardrail_event": event, **details}
