"""`Guard`: one app's limits, and their live state."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

from guardrail._config.errors import ConfigError, Problem
from guardrail._config.signatures import also_takes, takes, takes_only
from guardrail._config.values import DurationLike
from guardrail._introspection import calling_module
from guardrail._routing.decorated import HandlerRule
from guardrail._routing.overrides import Action, make_override
from guardrail._rules.environment import RULES_FILE, naming_variables, read_environment
from guardrail._rules.rule import Rule
from guardrail._rules.settings import Settings
from guardrail._runtime.clearing import catch_up, clear
from guardrail._runtime.rules_file import RulesFile
from guardrail._runtime.runtime import Runtime
from guardrail._runtime.serving import serving
from guardrail._runtime.sharing import next_label
from guardrail._runtime.snapshots import take_snapshot
from guardrail.cluster import broadcast
from guardrail.limits import Limit
from guardrail.snapshot import Snapshot

Handler = TypeVar("Handler")


class Guard:
    """The limits of one app, which hold across the workers of its server.

        guard = Guard(max_concurrency=100, rules={"GET /reports/{id}": Rule(max_concurrency=8)})
        app.add_middleware(Guardrail, guard=guard)

    With no arguments it sheds overload and isolates slow routes. It acts as the outermost `Rule`.
    """

    @takes(Settings)
    def __init__(self, **options: Any) -> None:
        settings = Settings.read(options)
        self._adopt(Runtime(settings, next_label(settings.name)))

    @classmethod
    @also_takes(Settings)
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Reads a TOML file, and follows its changes. `options` add what a file cannot hold."""
        file = RulesFile(path, options)
        return cls._around(Runtime(file.settings, next_label(file.settings.name), file))

    @classmethod
    @takes_only(Settings)
    def from_env(cls, **options: Any) -> Self:
        """Reads `GUARDRAIL_*` variables, and the rules file that `GUARDRAIL_RULES_FILE` names.

        `options` add what they cannot hold.
        """
        given = read_environment(os.environ)
        with naming_variables(given):
            for name in sorted(n for n in given.keys() & options.keys() if options[n] is not None):
                raise ConfigError(Problem((name,), "is set in code too; keep one"))
            path = os.environ.get(RULES_FILE, "").strip()
            return cls.from_file(path, **options | given) if path else cls(**options | given)

    def limit(self, name: str) -> Limit:
        """The handle of one of its named `limits`. Raises ConfigError for an unknown name."""
        return Limit(self._runtime, name)

    @takes_only(Rule)
    def rule(self, *misplaced: object, **settings: Any) -> Callable[[Handler], Handler]:
        """Decorates a handler, a view's class or one of its methods with the settings of a `Rule`.

        All routes to it share one budget. The handler is returned as it is, so the order of
        decorators does not matter.
        """
        if misplaced:
            raise ConfigError("rule takes settings by name; write @guard.rule(max_concurrency=4)")
        rule = Rule.read(settings)

        def decorate(handler: Handler) -> Handler:
            # Django's `method_decorator` decorates a stand-in once, and a partial for each request.
            if not (type(handler) is partial and calling_module() == "django.utils.decorators"):
                self._runtime.add_handler(HandlerRule.of(handler, rule))
            return handler

        return decorate

    def clear(self) -> None:
        """Forgets all counts, breakers, overrides and cached responses, in its Redis too.

        It is for tests, and raises RuntimeError on a real server.
        """
        clear([self._runtime])

    def snapshot(self) -> Snapshot:
        """The live counts and states of the whole server."""
        runtime = self._runtime
        runtime.follow_overrides()
        runtime.binder.before_snapshot()
        return take_snapshot(runtime.store, runtime.clock())

    def open(
        self, route: str, *, for_: DurationLike | None = None, everywhere: bool = False
    ) -> None:
        """Refuses a route as an open breaker would, on all workers.

        `route` is a pattern, "*" for the whole app, or "dependency:NAME". Without `for_`, an
        override lasts until `reset` or a restart. `everywhere` sends it to every server through
        Redis: that blocks, and raises OSError if Redis cannot be used.
        """
        self._override(route, "open", for_, everywhere)

    def close(
        self, route: str, *, for_: DurationLike | None = None, everywhere: bool = False
    ) -> None:
        """Closes a route's breaker, and keeps it closed."""
        self._override(route, "close", for_, everywhere)

    def set(
        self,
        route: str,
        *,
        for_: DurationLike | None = None,
        everywhere: bool = False,
        **settings: Any,
    ) -> None:
        """Changes a rule's settings, given as in a rules file: `set("/a", max_concurrency=4)`."""
        self._override(route, "set", for_, everywhere, settings)

    def reset(self, route: str, *, everywhere: bool = False) -> None:
        """Drops a route's overrides, and closes its breaker with an empty window."""
        self._override(route, "reset", None, everywhere)

    def _override(
        self,
        route: str,
        action: Action,
        lasting: DurationLike | None,
        everywhere: bool,
        settings: dict[str, Any] | None = None,
    ) -> None:
        runtime = self._runtime
        if not everywhere:
            runtime.override(make_override(runtime.clock(), route, action, lasting, settings))
        elif runtime.redis:
            url, name = str(runtime.settings.redis), str(runtime.settings.name)
            broadcast(url, name, route, action, lasting, settings)
            runtime.redis.catch_up()
        else:
            raise ConfigError("everywhere: other servers are reached through Redis; set redis=")

    @classmethod
    def _around(cls, runtime: Runtime) -> Self:
        guard = cls.__new__(cls)
        guard._adopt(runtime)
        return guard

    def _adopt(self, runtime: Runtime) -> None:
        self._runtime = runtime  # the adapters reach it
        catch_up(runtime)
        serving.note_guard(runtime)
