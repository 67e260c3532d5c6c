"""Where the dashboard reads its servers, and sends its overrides: this host, or a fleet's Redis."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from guardrail._redis.connection import RedisConnection
from guardrail._routing.overrides import Action, Override
from guardrail.cli.fleet import Fleet, describe_absence, read_fleet
from guardrail.cli.overrides import OverrideResult, apply_override, broadcast_override
from guardrail.cli.server_discovery import (
    ServerError,
    attach_to_one,
    attach_to_servers,
    not_found_error,
)
from guardrail.snapshot import Snapshot


class Seen(NamedTuple):
    """One server in one sample."""

    id: str
    label: str
    snapshot: Snapshot
    run_id: str = ""  # it changes with a restart
    absence: str | None = None  # what to say of it, if it is known to have gone


class Sample(NamedTuple):
    servers: list[Seen]
    problem: str | None = None
    fleet: Fleet | None = None


class Source(Protocol):
    """Both methods block, and raise ServerError."""

    def read(self) -> Sample: ...

    def override(
        self,
        server: str,
        route: str,
        action: Action,
        lasting: str | None,
        settings: Mapping[str, Any],
    ) -> OverrideResult: ...


class ThisHost:
    def __init__(self, selector: str | None) -> None:
        self._selector = selector

    def read(self) -> Sample:
        with attach_to_servers(self._selector) as servers:
            seen = [Seen(each.id, each.label, each.snapshot, each.run_id) for each in servers]
        return Sample(seen, None if seen else str(not_found_error(self._selector)))

    def override(
        self,
        server: str,
        route: str,
        action: Action,
        lasting: str | None,
        settings: Mapping[str, Any],
    ) -> OverrideResult:
        with attach_to_one(server) as found:
            if self._selector is not None and not found.matches(self._selector):
                raise ServerError("this dashboard was started for another server")
            return apply_override(found, route, action, lasting, settings)


class ThroughRedis:
    """An override goes to every server, whichever one the page shows."""

    def __init__(self, url: str, name: str) -> None:
        self._url, self._name, self._connection = url, name, RedisConnection(url, name)

    def read(self) -> Sample:
        fleet = read_fleet(self._connection, self._name)
        seen = [
            Seen(s.id, s.label, s.snapshot, absence=describe_absence(s) if s.is_gone else None)
            for s in fleet.servers
        ]
        return Sample(seen, fleet.problem(), fleet)

    def override(
        self,
        server: str,
        route: str,
        action: Action,
        lasting: str | None,
        settings: Mapping[str, Any],
    ) -> OverrideResult:
        return broadcast_override(self._url, self._name, route, action, lasting, settings)


def is_for_route(override: Override, route: str) -> bool:
    """Whether it is for that route in particular, however its rule spells the pattern."""
    own = override.pattern
    try:
        wanted = Override(route, "reset").pattern
    except ValueError:
        return False
    return bool(own and wanted and not own.is_open_ended and own.includes(wanted))
