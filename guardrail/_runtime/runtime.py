"""One guard in one process: its rules, and the parts that keep them up to date."""

import weakref

from guardrail._introspection import is_on_an_event_loop
from guardrail._rules.settings import Settings
from guardrail._runtime.background import Background
from guardrail._runtime.forks import watch_forks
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
        self.reference = weakref.ref(self)
        self.sharing, self.watchdog = Sharing(self, label), StallWatchdog(self)
        self.redis = RedisClient(self) if settings.redis else None
        self.background = Background(self, self.sharing, self.watchdog, self.redis, file)
        self.follow_overrides()
        watch_forks(self)

    def keep_up(self) -> None:
        """Does a server's upkeep where there is none, as under a test client or in a script."""
        if not self.is_resting:
            self.background.attempt(self.follow_overrides)
            self.background.start()
            self.is_resting = self.can_rest()

    def wait_for_redis(self) -> None:
        """Waits for the first contact with Redis, in a script or a task worker that may block."""
        if self.redis and not (self.server or is_on_an_event_loop()):
            self.redis.wait_for_first_poll()

    def after_fork(self) -> None:
        super().after_fork()
        self.sharing.after_fork()
        self.watchdog.after_fork()
        if self.redis:
            self.redis.after_fork()
