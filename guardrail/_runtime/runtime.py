"""One guard in one process: its rules, and the parts that keep them up to date."""

import weakref
from math import inf

from guardrail._config.errors import ConfigError
from guardrail._introspection import calling_file, is_on_an_event_loop
from guardrail._routing.decorated import HandlerRule
from guardrail._rules.settings import Settings
from guardrail._runtime.background import Background
from guardrail._runtime.checks import Check, UsedLimit, run_checks
from guardrail._runtime.forks import notice_fork, watch_forks
from guardrail._runtime.last_rules import keep_use
from guardrail._runtime.live_rules import LiveRules
from guardrail._runtime.redis import RedisClient
from guardrail._runtime.rules_file import RulesFile
from guardrail._runtime.sharing import Sharing
from guardrail._runtime.watchdog import StallWatchdog


class Runtime(LiveRules):
    """What the public `Guard` and the adapters work through.

    It starts on a store of its own, and `sharing` moves it to the server's on the first request.
    """

    def __init__(self, settings: Settings, label: str = "", file: RulesFile | None = None) -> None:
        """`label` tells this guard from the others in a worker, in the same way in every worker."""
        super().__init__(settings)
        self._file = file
        self.reference = weakref.ref(self)
        self.sharing, self.watchdog = Sharing(self, label), StallWatchdog(self)
        self.redis = RedisClient(self) if settings.redis else None
        self.background = Background(self, self.sharing, self.watchdog, self.redis, file)
        self.follow_overrides()
        watch_forks(self)

    def require(self, key: object, check: Check) -> None:
        """Makes the rules pass a check from now on. Raises ConfigError if no version does."""
        if key in self.checks:
            return
        with self._changing:
            self.checks[key] = check
            try:
                run_checks([check], self.settings, self.every_rule())
            except ConfigError:
                if not (self._file and self._file.fall_back(self.reconfigure)):
                    del self.checks[key]
                    raise

    def use_limit(self, used: UsedLimit) -> None:
        """Like `require`, and also for the server's later workers, before they get as far."""
        if used not in self.checks:
            self.require(used, used)
            if self._file:
                keep_use(self._file.path, (used.name, used.kind), calling_file())

    def add_handler(self, new: HandlerRule) -> None:
        """Adopts a decorator's rule, which reloads must suit from now on. Raises ConfigError."""
        with self._changing:
            self.handlers.append(new)
            try:
                self._check_rules(self.settings, {new.name: new.rule})
            except ConfigError:
                if not (self._file and self._file.fall_back(self.reconfigure)):
                    self.handlers.pop()
                    raise
            new.attach()
            # One rebuild serves all the handlers of a module that is imported late.
            self._rebuild_at, self.is_resting = -inf, False
            for app in self.apps():
                app.version += 1

    def use_redis(self, client: RedisClient | None) -> None:
        """Replaces the Redis client. The old one's threads end once they are idle."""
        self.redis = client
        self.background.use_redis(client)

    def start_afresh(self) -> None:
        client = RedisClient(self) if self.settings.redis else None
        super().start_afresh()
        self.use_redis(client)

    def keep_up(self) -> None:
        """Does a server's upkeep where there is none, as under a test client or in a script."""
        notice_fork()
        if not self.is_resting:
            self.background.attempt(self.follow_overrides)
            self.background.start()
            self.is_resting = self.can_rest()

    def share_outside_a_request(self) -> None:
        """Gets ready to count together with others, in a script or a task queue's worker."""
        self.keep_up()
        if not self.sharing.has_decided:
            self.sharing.join_as_a_task_worker()
            self.keep_up()
        if self.redis and not (self.server or is_on_an_event_loop()):
            self.redis.wait_for_first_poll()

    def after_fork(self) -> None:
        super().after_fork()
        self.sharing.after_fork()
        self.watchdog.after_fork()
        if self.redis:
            self.redis.after_fork()
