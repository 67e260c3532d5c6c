"""Reads what the servers of one name have published in their Redis."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean

from guardrail._durations import format_duration
from guardrail._redis.connection import RedisConnection
from guardrail._routing.overrides import Override
from guardrail._runtime.broadcast_log import read_log
from guardrail._runtime.summaries import GONE_AFTER, read_servers
from guardrail._runtime.totals import total_of_servers
from guardrail.cli.formatting import (
    counted,
    describe_health,
    describe_override,
    described_overrides,
)
from guardrail.cli.server_discovery import ServerError, as_server_error
from guardrail.snapshot import Snapshot

_UNUSABLE = "Redis cannot be used"


@dataclass(frozen=True, slots=True)
class FleetServer:
    """One server, as it last described itself."""

    id: str
    host: str
    silent_for: float
    snapshot: Snapshot

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.host, self.snapshot.address)))

    @property
    def is_gone(self) -> bool:
        return self.silent_for > GONE_AFTER

    @property
    def absence(self) -> str | None:
        """A description of how long the server has been gone, or None if it is running."""
        silence = format_duration(self.silent_for)
        return f"gone; last heard of {silence} ago" if self.is_gone else None

    def has(self, override: Override) -> bool:
        return any(each.id == override.id for each in self.snapshot.overrides)

    def describe(self) -> str:
        return self.absence or ", ".join(describe_health(self.snapshot))


@dataclass(frozen=True, slots=True)
class Fleet:
    """All servers of one name, and the overrides in force for them all."""

    name: str
    servers: list[FleetServer]
    unreadable: int  # servers of another version
    overrides: list[Override]
    now: float  # on Redis's clock, like the overrides' ends

    @property
    def running(self) -> list[FleetServer]:
        return [each for each in self.servers if not each.is_gone]

    @property
    def label(self) -> str:
        return f"{self.name} on {counted(len(self.running), 'server')}"

    def total(self, instead: Mapping[str, Snapshot] | None = None) -> Snapshot:
        """Adds up the running servers, taking a server's snapshot from `instead` if it is there."""
        snapshots = [(instead or {}).get(each.id, each.snapshot) for each in self.running]
        return total_of_servers(
            self.name, snapshots, fmean([each.now for each in snapshots] or [0])
        )

    def shared_overrides(self) -> list[tuple[Override, str]]:
        """Returns the overrides for every server, each described with who has applied it."""
        return [(each, self._describe(each)) for each in self.overrides]

    def _describe(self, override: Override) -> str:
        missing = [each.label for each in self.running if not each.has(override)]
        servers = counted(len(self.running), "server")
        applied = f"applied by {len(self.running) - len(missing)} of {servers}"
        rest = f", not by {', '.join(missing)}" if missing else ""
        return f"{describe_override(override, self.now)}; {applied}{rest}"

    def own_overrides(self) -> list[tuple[Override, str]]:
        """Returns the overrides that were made on one server only, each with its description."""
        for_all = {each.id for each in self.overrides}
        return [
            (own, f"{description}; on {each.label}")
            for each in self.running
            for own, description in described_overrides(each.snapshot)
            if own.id not in for_all
        ]

    def problem(self) -> str | None:
        """Returns the message to show if no server has been heard of, or else None."""
        if self.servers or self.unreadable:
            return None
        return (
            f"no server named {self.name!r} has used this Redis in the last 10 minutes; "
            "one appears with its first request"
        )


@contextmanager
def connect(url: str, name: str, failure: str = _UNUSABLE) -> Iterator[RedisConnection]:
    """Connects to a fleet's Redis, or raises a ServerError that begins with `failure`."""
    with ExitStack() as stack:
        with as_server_error(failure):
            connection = stack.enter_context(RedisConnection(url, name))
        yield connection


def read_fleet(connection: RedisConnection, name: str) -> Fleet:
    """Reads the servers' summaries and their overrides in one round trip. Raises ServerError."""
    summaries, broadcasts = read_servers(), read_log(0)
    connection.run(summaries, broadcasts)
    published, log = summaries.result, broadcasts.result
    if published is None or log is None:
        raise ServerError(f"{_UNUSABLE}: {summaries.error or broadcasts.error}")
    servers = [
        FleetServer(id, summary.host, silent_for, summary.snapshot)
        for id, silent_for, summary in published
        if summary
    ]
    servers.sort(key=lambda each: (each.is_gone, each.label, each.id))
    overrides = [each.override for each in log.entries if not each.has_ended(log.now)]
    unreadable = sum(1 for each in published if not each.summary and each.silent_for <= GONE_AFTER)
    return Fleet(name, servers, unreadable, overrides, log.now)
