"""One guard in one process: the rules in force, bound to the store in use."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from guardrail._admission.state import GuardState
from guardrail._config.errors import ConfigError
from guardrail._introspection import is_on_an_event_loop
from guardrail._overload.signals.backlog import Backlogs
from guardrail._overload.signals.status import WaitSignalStatus
from guardrail._reporter import Reporter, log
from guardrail._routing.modes import WHOLE_APP
from guardrail._routing.overrides import Override
from guardrail._routing.pattern import Pattern
from guardrail._routing.route_names import RouteNames
from guardrail._routing.router import Router
from guardrail._routing.rulebook import OTHER_ROUTES, Rulebook, bind_rules, parse_rules
from guardrail._routing.tables import RouteTable
from guardrail._rules.references import caps_that_need_redis, unknown_functions, unknown_limits
from guardrail._rules.rule import Limits, Rule
from guardrail._rules.settings import Settings
from guardrail._runtime.background import Background
from guardrail._runtime.bind import Binder
from guardrail._runtime.forks import watch_forks
from guardrail._runtime.overrides import Overrides
from guardrail._runtime.redis import RedisClient
from guardrail._runtime.rules_file import RulesFile
from guardrail._runtime.sharing import Sharing
from guardrail._runtime.watchdog import StallWatchdog
from guardrail._shared.discovery import Server
from guardrail._shared.status import RouteStatus, server_info
from guardrail._shared.store import Store


@dataclass(slots=True)
class GuardedApp:
    """An app that a guard is mounted on. Its router is replaced whenever anything changes."""

    table: RouteTable
    router: Router


class Runtime:
    """What the public `Guard` and the adapters work through.

    It starts on a store of its own, and `sharing` moves it to the server's on the first request.
    """

    def __init__(self, settings: Settings, label: str = "", file: RulesFile | None = None) -> None:
        """`label` tells this guard from the others in a worker, in the same way in every worker."""
        _check_names(settings)
        self._rules, self.settings = parse_rules(settings), settings
        self.clock = settings.clock or time.monotonic
        self.reporter = Reporter(settings.on_event)
        name = settings.route_name
        self.route_names = RouteNames(name, self.reporter) if name else None
        self.checks: dict[type, Callable[[Settings], None]] = {}  # the adapters' own demands
        self.sharing = Sharing(self, label)
        self.wait_signal, self.watchdog = WaitSignalStatus(self), StallWatchdog(self)
        self.background = Background(self, file)
        self.redis = RedisClient(self) if settings.redis else None
        self._apps: dict[int, GuardedApp] = {}  # by the id of the framework's object
        self._changing = threading.RLock()
        self._rebuild_at = -inf  # or else when the next override ends
        self._inherited_overrides: Sequence[Override] = ()
        self._rebuild()
        watch_forks(self)

    @cached_property
    def state(self) -> GuardState:
        """It is made on first use, so that a forked child that serves nothing pays nothing."""
        return self._new_state(Store(), None, self._inherited_overrides)

    @cached_property
    def overrides(self) -> Overrides:
        return Overrides(self.state.store)

    @cached_property
    def backlogs(self) -> Backlogs:
        return Backlogs(self.state.store)

    def app(self, table: RouteTable) -> GuardedApp:
        """The app that has these routes. It raises if they cannot be read."""
        with self._changing:
            if is_new := id(table.app) not in self._apps:
                rulebook = Rulebook(*self._overridden(self.state.overrides), table)
                self._apps[id(table.app)] = GuardedApp(
                    table, Router(rulebook, Binder(self.state).route, self.reporter)
                )
            app = self._apps[id(table.app)]
        if is_new:
            self._report_typos(app)
        return app

    def start_outside_a_server(self, is_in_a_request: bool) -> None:
        """For a script or a task worker, where no request will start the background thread."""
        self.background.start()
        if self.redis and not (self.sharing.server or is_in_a_request or is_on_an_event_loop()):
            self.redis.wait_for_first_poll()

    def apps(self) -> list[GuardedApp]:
        """Those that have had a request."""
        return list(self._apps.values())

    def use(self, store: Store, server: Server | None, overrides: Sequence[Override] = ()) -> None:
        """Moves to another store. Requests in flight finish in the one that admitted them."""
        with self._changing:
            old = self.state
            self.state, self.overrides = self._new_state(store, server, overrides), Overrides(store)
            self.backlogs = Backlogs(store)
            self.state.overloaded_since = old.overloaded_since
            self.state.status.stale_rules = self.background.has_stale_rules
            self.wait_signal.publish()
            self._rebuild()

    def reconfigure(self, settings: Settings) -> None:
        """Applies reloaded settings. Raises ConfigError, and then changes nothing."""
        self._check(settings)
        with self._changing:
            self._rules, self.settings = parse_rules(settings), settings
            self.state.use_settings(settings)
            self._rebuild()
        self.wait_signal.publish()
        self._after_change()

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
            before = self.state.overrides
            self._rebuild()
            after = self.state.overrides
        self._after_change()
        self._report_overrides(before, after)

    def after_fork(self) -> None:
        """Makes a child count alone. Routes are bound anew only if it serves a request."""
        if "state" in vars(self):
            self._inherited_overrides = self.sharing.unshared_overrides()
            vars(self).pop("state").store.after_fork()
            vars(self).pop("overrides", None)
            vars(self).pop("backlogs", None)
        self.sharing.after_fork()
        self.wait_signal, self.watchdog = WaitSignalStatus(self), StallWatchdog(self)
        if self.redis:
            self.redis.after_fork()
        self._changing = threading.RLock()
        self._rebuild_at = -inf

    def _new_state(
        self, store: Store, server: Server | None, overrides: Sequence[Override]
    ) -> GuardState:
        redis = self.redis.store if self.redis else None
        state = GuardState(store, self.settings, self.clock, self.reporter, redis)
        state.is_serving = server is not None
        info, in_store = server_info(store), Overrides(store)
        with store.lock:
            info.write([self.settings.name, server and server.address])
        for override in overrides:
            in_store.apply(self.clock(), override)
        return state

    def _rebuild(self) -> None:
        """Gives each app a new router, for the present rules, overrides and store."""
        state, overrides = self.state, self.overrides.follow(self.clock())
        outermost, rules = self._overridden(overrides)
        state.configure(bind_rules(outermost, rules), overrides)
        self._rebuild_at = min((each.until or inf for each in overrides), default=inf)
        for app in self._apps.values():
            old = app.router
            router = Router(
                old.rulebook.with_rules(outermost, rules), Binder(state).route, self.reporter
            )
            router.take_over(old)
            app.router = router
            self._retire_routes(old, app)

    def _overridden(
        self, overrides: Sequence[Override]
    ) -> tuple[Limits, list[tuple[Pattern, Rule]]]:
        """The guard's own limits and its rules, with the overrides applied."""
        outermost: Limits = self.settings
        rules = dict(self._rules)
        for override in overrides:
            if pattern := override.pattern:
                pattern, rule = rules.get(pattern.key) or (pattern, Rule())
                rules[pattern.key] = pattern, override.applied_to(rule)
            elif override.route == WHOLE_APP:
                outermost = override.applied_to(outermost)
        return outermost, list(rules.values())

    def _retire_routes(self, old: Router, app: GuardedApp) -> None:
        """A route that is gone keeps its counts, but must not show a cap or an open breaker."""
        if old.rulebook is app.router.rulebook:
            return
        named = {OTHER_ROUTES, *app.table.names()}
        named |= {pattern.name for pattern, _ in self._rules.values()}
        named |= {override.route for override in self.state.overrides}
        for example in list(old.examples):
            before, after = old.rulebook.policy(*example), app.router.rulebook.policy(*example)
            name = before.route
            is_gone = not after.is_guarded if after.route == name else name not in named
            if is_gone and before.is_guarded:
                RouteStatus().publish(self.state.store, name)
                self.state.circuits.pop(name, None)

    def _check(self, settings: Settings) -> None:
        _check_names(settings)
        for check in list(self.checks.values()):
            check(settings)

    def _check_override(self, override: Override) -> None:
        if override.action == "set" and (override.pattern or override.route == WHOLE_APP):
            rules = {override.route: Rule.read(override.settings)}
            self._check(self.settings.model_copy(update={"rules": rules}))

    def _after_change(self) -> None:
        self.state.store.run_deferred()  # a cap may have grown, and let waiters in
        for app in self.apps():
            self._report_typos(app)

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


def _check_names(settings: Settings) -> None:
    """Not part of `Settings`, since the command reads a file without its functions or Redis."""
    rules, limits = settings.rules, settings.limits
    problems = [
        *unknown_limits(rules, limits),
        *unknown_functions(settings, rules, limits, settings.functions),
        *(() if settings.redis else caps_that_need_redis(settings, rules, limits)),
    ]
    if problems:
        raise ConfigError(*problems)
