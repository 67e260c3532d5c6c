"""`Guard`: one app's limits, and their live state."""

import os
from typing import Any, Self

from guardrail._config.errors import ConfigError
from guardrail._config.settings import Settings
from guardrail._config.signatures import also_takes, takes
from guardrail._config.values import DurationLike
from guardrail._runtime.background import Housekeeper
from guardrail._runtime.overrides import Action, make_override
from guardrail._runtime.redis import RedisRemote
from guardrail._runtime.rules_file import RulesFile
from guardrail._runtime.runtime import Gate
from guardrail._runtime.sharing import Membership
from guardrail.cluster import broadcast
from guardrail.snapshot import Snapshot, take_snapshot


class Guard:
    """The limits of one app, which hold across the workers of its server.

        guard = Guard(max_concurrency=100, rules={"GET /reports/{id}": Rule(max_concurrency=8)})
        app.add_middleware(Guardrail, guard=guard)

    With no arguments it sheds overload, and nothing else. It acts as the outermost `Rule`.
    """

    @takes(Settings)
    def __init__(self, **options: Any) -> None:
        self._set_up(Settings.read(options))

    @classmethod
    @also_takes(Settings)
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Reads a TOML file, and follows its changes. `options` add what a file cannot hold."""
        guard, file = cls.__new__(cls), RulesFile(path, options)
        guard._set_up(file.settings, file)
        return guard

    def snapshot(self) -> Snapshot:
        """The live figures of the whole server."""
        gate = self._gate
        gate.follow_overrides()
        gate.ledger.review_breakers()
        gate.ledger.publish_limits()
        return take_snapshot(gate.ledger.store, gate.clock())

    def open(
        self, route: str, *, for_: DurationLike | None = None, everywhere: bool = False
    ) -> None:
        """Refuses a route as an open breaker would, on all workers.

        `route` is a pattern, "*" for the whole app, or "dependency:NAME". Without `for_`, an
        override lasts until `reset` or a restart. `everywhere` sends it to every host through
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
        gate = self._gate
        if not everywhere:
            gate.override(make_override(gate.clock(), route, action, lasting, settings))
        elif self._redis:
            url, name = str(gate.settings.redis), str(gate.settings.name)
            broadcast(url, name, route, action, lasting, settings)
            self._redis.catch_up()
        else:
            raise ConfigError("everywhere: other hosts are reached through Redis; set redis=")

    def _set_up(
        self, settings: Settings, file: RulesFile | None = None, made_by_framework: bool = False
    ) -> None:
        # The adapters reach these three; users do not.
        self._gate = gate = Gate(settings)
        self._membership = Membership(gate, made_by_framework)
        self._housekeeper = Housekeeper(gate, self._membership, file)
        self._redis = RedisRemote(gate) if settings.redis else None
        if self._redis:
            gate.remote = gate.ledger.remote = self._redis
            self._housekeeper.add_chore(self._redis.start, every=0)
