"""Reads servers for `status` and the dashboard, on this host or through a fleet's Redis."""

from typing import NamedTuple, Protocol

from guardrail._redis.connection import RedisConnection
from guardrail.cli.fleet import Fleet, read_fleet
from guardrail.cli.overrides import Change, OverrideResult, apply_override, broadcast_override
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
    run_id: str = ""  # changes when the server restarts
    absence: str | None = None  # how long the server has been gone, if it is known to be


class Sample(NamedTuple):
    """The servers that a source saw at one moment, or why it saw none."""

    servers: list[Seen]
    problem: str | None = None
    fleet: Fleet | None = None


class Source(Protocol):
    """A way to read servers and override their routes. Its methods block, and raise ServerError."""

    def read(self) -> Sample: ...

    def override(self, server: str, change: Change) -> OverrideResult: ...


class ThisHost:
    """The servers on this host. Each read finds them afresh, as they start and stop."""

    def __init__(self, selector: str | None) -> None:
        self._selector = selector

    def read(self) -> Sample:
        with attach_to_servers(self._selector) as servers:
            seen = [Seen(each.id, each.label, each.snapshot, each.run_id) for each in servers]
        return Sample(seen, None if seen else str(not_found_error(self._selector)))

    def override(self, server: str, change: Change) -> OverrideResult:
        with attach_to_one(server) as found:
            if self._selector is not None and not found.matches(self._selector):
                raise ServerError("this dashboard was started for another server")
            return apply_override(found, change)


class ThroughRedis:
    """The servers of one name in a Redis. An override goes to all, whichever `server` is given."""

    def __init__(self, url: str, name: str) -> None:
        self._url, self._name, self._connection = url, name, RedisConnection(url, name)

    def read(self) -> Sample:
        return sample_fleet(self._connection, self._name)

    def override(self, server: str, change: Change) -> OverrideResult:
        return broadcast_override(self._url, self._name, change)


def sample_fleet(connection: RedisConnection, name: str) -> Sample:
    fleet = read_fleet(connection, name)
    seen = [Seen(s.id, s.label, s.snapshot, absence=s.absence) for s in fleet.servers]
    return Sample(seen, fleet.problem(), fleet)
