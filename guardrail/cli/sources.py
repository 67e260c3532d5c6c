"""Reads servers for `status` and the dashboard, on this host or through a fleet's Redis."""

import time
from collections import Counter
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

WHOLE_FLEET = "fleet"


class Seen(NamedTuple):
    """One server in one sample, or a fleet's total."""

    id: str  # the same after a restart
    label: str
    snapshot: Snapshot
    run_id: str = ""  # changes when the server restarts
    absence: str | None = None  # how long the server has been gone, if it is known to be
    fleet: Fleet | None = None  # if this is its total
    redis_failed_at: float = 0.0


class Sample(NamedTuple):
    """The servers that a source saw at one moment, or why it saw none."""

    servers: list[Seen]
    at: float  # Unix time; for a fleet Redis's, as this machine's clock may be far off
    problem: str | None = None
    fleet: Fleet | None = None

    def total(self) -> Seen | None:
        if not (self.fleet and (self.servers or self.fleet.unreadable)):
            return None
        return Seen(WHOLE_FLEET, self.fleet.label, self.fleet.total(), fleet=self.fleet)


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
        return Sample(seen, time.time(), None if seen else str(not_found_error(self._selector)))

    def override(self, server: str, change: Change) -> OverrideResult:
        with attach_to_one(server) as found:
            if self._selector is not None and not found.matches(self._selector):
                raise ServerError("this dashboard was started for another server")
            return apply_override(found, change)


class ThroughRedis:
    """The servers of one name in a Redis. An override goes to all, whichever `server` is given."""

    def __init__(self, url: str, name: str, connection: RedisConnection | None = None) -> None:
        self._url, self._name = url, name
        self._connection = connection or RedisConnection(url, name)
        self._fleet: Fleet | None = None

    def read(self) -> Sample:
        self._fleet = fleet = read_fleet(self._connection, self._name, self._fleet)
        labels = Counter(each.label for each in fleet.servers)
        seen = []
        for each in fleet.servers:
            id = each.label if each.snapshot.address and labels[each.label] == 1 else each.id
            facts = each.label, each.snapshot, each.id, each.absence
            seen.append(Seen(id, *facts, redis_failed_at=each.summary.redis_failed_at))
        return Sample(seen, fleet.now, fleet.problem(), fleet)

    def override(self, server: str, change: Change) -> OverrideResult:
        return broadcast_override(self._url, self._name, change)
