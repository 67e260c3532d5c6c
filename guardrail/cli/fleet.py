"""Reads what the servers of one name have published in their Redis."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean

from guardrail._redis.connection import RedisConnection
from guardrail._routing.overrides import Override
from guardrail._runtime.broadcast_log import read_log
from guardrail._runtime.summaries import GONE_AFTER, Published, read_servers
from guardrail._runtime.totals import total_of_servers
from guardrail.cli.formatting import counted, describe_health, describe_override, format_duration
from guardrail.cli.server_discovery import ServerError
from guardrail.snapshot import Snapshot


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

    def has(self, override: Override) -> bool:
        return any(each.id == override.id for each in self.snapshot.overrides)

    def describe(self) -> str:
        return describe_absence(self) if self.is_gone else ", ".join(describe_health(self.snapshot))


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

    def total(self, instead: Mapping[str, Snapshot] | None = None) -> Snapshot:
        """The sum of the running servers, or of their snapshots in `instead` where it has one."""
        snapshots = [(instead or {}).get(each.id, each.snapshot) for each in self.running]
        return total_of_servers(
            self.name, snapshots, fmean([each.now for each in snapshots] or [0])
        )

    def describe(self, override: Override) -> str:
        """Says what an override does, and which servers have applied it."""
        missing = [each.label for each in self.running if not each.has(override)]
        servers = counted(len(self.running), "server")
        applied = f"applied by {len(self.running) - len(missing)} of {servers}"
        rest = f", not by {', '.join(missing)}" if missing else ""
        return f"{describe_override(override, self.now)}; {applied}{rest}"

    def own_overrides(self) -> list[tuple[Override, str]]:
        """Those that were made on one server, each with a description."""
        for_all = {each.id for each in self.overrides}
        return [
            (own, f"{describe_override(own, each.snapshot.now)}; on {each.label}")
            for each in self.running
            for own in each.snapshot.overrides
            if own.id not in for_all
        ]

    def problem(self) -> str | None:
        if self.servers or self.unreadable:
            return None
        return (
            f"no server named {self.name!r} has used this Redis in the last 10 minutes; "
            "one appears with its first request"
        )


@contextmanager
def connect(url: str, name: str) -> Iterator[RedisConnection]:
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(RedisConnection(url, name))
        except OSError as error:
            raise ServerError(f"Redis cannot be used: {error}") from None
        yield connection


def read_fleet(connection: RedisConnection, name: str) -> Fleet:
    try:
        published, log = connection.call(read_servers()), connection.call(read_log(0))
    except OSError as error:
        raise ServerError(f"Redis cannot be used: {error}") from None
    servers = sorted(_readable(published), key=lambda each: (each.is_gone, each.label, each.id))
    overrides = [each.override for each in log.entries if not each.has_ended(log.now)]
    unreadable = sum(not each.summary and each.silent_for <= GONE_AFTER for each in published)
    return Fleet(name, servers, unreadable, overrides, log.now)


def describe_absence(server: FleetServer) -> str:
    return f"gone; last heard of {format_duration(server.silent_for)} ago"


def _readable(published: list[Published]) -> Iterator[FleetServer]:
    for id, silent_for, summary in published:
        if summary:
            yield FleetServer(id, summary.host, silent_for, summary.snapshot)
