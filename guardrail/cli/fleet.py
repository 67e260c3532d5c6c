"""Reads what the servers of one name have published in their Redis."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from guardrail._durations import format_duration
from guardrail._redis.connection import RedisConnection
from guardrail._routing.overrides import Override
from guardrail._runtime.broadcast_log import read_log
from guardrail._runtime.summaries import GONE_AFTER, KEPT_FOR, Summary, read_servers
from guardrail._runtime.totals import total_of_servers, with_ended
from guardrail.cli.formatting import (
    counted,
    describe_health,
    describe_override,
    described_overrides,
)
from guardrail.cli.server_discovery import ServerError, as_server_error
from guardrail.snapshot import CapSnapshot, Snapshot

_UNUSABLE = "Redis cannot be used"
_OVERLAP = 2.0  # seconds by which a run may seem to outlast the start of the next


@dataclass(frozen=True, slots=True)
class FleetServer:
    """One run of a server, as it last described itself."""

    id: str
    silent_for: float
    summary: Summary

    @property
    def snapshot(self) -> Snapshot:
        return self.summary.snapshot

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.summary.host, self.snapshot.address)))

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

    def own_time(self, unix_time: float) -> float:
        """Returns a moment on the guard's clock, as an unchanged summary is not sent again."""
        offset = self.summary.clock_offset
        return self.snapshot.now if offset is None else unix_time - offset

    def is_replaced_by(self, other: "FleetServer", now: float) -> bool:
        """Returns whether `other` is a later run of this server, on its host and its address."""
        started_at = other.snapshot.started_at or 0.0
        if not self.snapshot.address or other.label != self.label:
            return False
        has_ended = self.is_gone or now - self.silent_for < started_at + _OVERLAP
        return has_ended and started_at > (self.snapshot.started_at or 0.0)

    def describe(self) -> str:
        return self.absence or ", ".join(describe_health(self.snapshot))


@dataclass(frozen=True, slots=True)
class Fleet:
    """All servers of one name, and the overrides in force for them all."""

    name: str
    servers: list[FleetServer]
    replaced: list[FleetServer]  # the earlier runs of those that have restarted
    unreadable: int  # servers of another version
    overrides: list[Override]
    now: float  # on Redis's clock, like the overrides' ends

    @property
    def running(self) -> list[FleetServer]:
        return [each for each in self.servers if not each.is_gone]

    @property
    def label(self) -> str:
        return f"{self.name} on {counted(len(self.running), 'server')}"

    def total(self) -> Snapshot:
        """Adds up the state of the running servers, and the counts of all."""
        running = total_of_servers(self.name, [each.snapshot for each in self.running], self.now)
        ended = [*self.replaced, *(each for each in self.servers if each.is_gone)]
        return with_ended(running, [each.snapshot for each in ended])

    def caps(self, rule: str) -> list[CapSnapshot]:
        """Returns a rule's cap on each running server that has used it."""
        return [cap for each in self.running if (cap := each.snapshot.caps.get(rule))]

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
            for own, description in described_overrides(each.snapshot, each.own_time(self.now))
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


def read_fleet(connection: RedisConnection, name: str, before: Fleet | None = None) -> Fleet:
    """Reads the servers' summaries and their overrides in one round trip. Raises ServerError.

    The servers in `before` that Redis has lost, as in a restart, are kept as they were.
    """
    summaries, broadcasts = read_servers(), read_log(0)
    connection.run(summaries, broadcasts)
    published, log = summaries.result, broadcasts.result
    if published is None or log is None:
        raise ServerError(f"{_UNUSABLE}: {summaries.error or broadcasts.error}")
    runs = {
        id: FleetServer(id, silent_for, summary) for id, silent_for, summary in published if summary
    }
    for old in [*before.servers, *before.replaced] if before else ():
        if before and (silent_for := old.silent_for + log.now - before.now) < KEPT_FOR:
            runs.setdefault(old.id, replace(old, silent_for=silent_for))
    overrides = [each.override for each in log.entries if not each.has_ended(log.now)]
    unreadable = sum(1 for x in published if x.id not in runs and x.silent_for <= GONE_AFTER)
    return Fleet(name, *_latest_runs([*runs.values()], log.now), unreadable, overrides, log.now)


def _latest_runs(
    runs: Sequence[FleetServer], now: float
) -> tuple[list[FleetServer], list[FleetServer]]:
    """Returns the latest run of each server, the running ones first; and the earlier runs."""
    by_label = defaultdict[str, list[FleetServer]](list)
    for each in runs:
        by_label[each.label].append(each)
    latest, replaced = list[FleetServer](), list[FleetServer]()
    for each in sorted(runs, key=lambda each: (each.is_gone, each.label, each.id)):
        is_replaced = any(each.is_replaced_by(other, now) for other in by_label[each.label])
        (replaced if is_replaced else latest).append(each)
    return latest, replaced
