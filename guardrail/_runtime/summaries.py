"""What a server tells Redis of itself, for the other servers' shares and for the command."""

import secrets
import socket
import time
import zlib
from base64 import b64decode, b64encode
from ctypes import Structure, c_double
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from guardrail._core.recent import total_of_refusals
from guardrail._redis.script import Operation
from guardrail._runtime.descriptions import read_names
from guardrail._runtime.live_rules import LiveRules
from guardrail._runtime.snapshots import take_snapshot
from guardrail._runtime.totals import REMAINING_ROUTES, total_of_routes
from guardrail._shared.status import FleetRecord
from guardrail.snapshot import RouteSnapshot, Snapshot

HEARTBEAT_EVERY = 10.0  # while nothing changes
GONE_AFTER = 5.0  # seconds without a word, and without a subscription
_ALIVE_FOR = 25.0  # with one, which a host that has lost its power keeps
KEPT_FOR = 600
_EVERY = 1.0
_MOST_TIME = 0.02  # of one worker's, that summaries may take
_MOST_ROUTES = 200
_KEYS = "servers", "summaries"


@dataclass(frozen=True, slots=True)
class Summary:
    """One server's state. Other versions read it, so a new field needs a default."""

    host: str
    snapshot: Snapshot
    names: tuple[str, ...] = ()  # of its rules and routes, used or not
    clock_offset: int | None = None  # Unix time, less the time on the guard's clock
    redis_failed_at: float = 0.0  # Unix time


class RedisFailure(Structure):
    """When a worker last found that Redis had failed lately, in Unix time."""

    _fields_ = [("at", c_double)]


class Published(NamedTuple):
    """A server, as Redis knows it. There is no summary if this version cannot read it."""

    id: str
    silent_for: float
    summary: Summary | None


class Publisher:
    """Publishes one server's summary. Its workers take turns."""

    def __init__(self, rules: LiveRules) -> None:
        self._rules = rules

    def due(self, is_settled: bool, longest_silence: float, channel: str) -> list[Operation[Any]]:
        """Returns nothing if the summary is unchanged, and the server was heard of lately."""
        store, now = self._rules.store, time.monotonic()
        record = store.record(FleetRecord, "")
        if not is_settled:
            store.record(RedisFailure, "").at = time.time()
        with store.lock:
            record.id = record.id or secrets.token_hex(8).encode()
            if must_publish := now >= record.published_at + longest_silence:
                record.published_at, record.checksum = now, 0  # Redis may have lost the summary
            is_a_heartbeat = must_publish and longest_silence > 0
            if may_summarise := is_a_heartbeat or now >= record.summarise_at:
                record.summarise_at = now + _EVERY
        text: str | bool = False
        if may_summarise:
            started = time.thread_time()
            summary = self._summary()
            if (checksum := _checksum(summary)) != record.checksum:
                text, record.checksum, record.published_at = _encoded(summary), checksum, now
            record.summarise_at = now + max(_EVERY, (time.thread_time() - started) / _MOST_TIME)
        if not (text or must_publish):
            return []

        def count_servers(alive: int) -> None:
            # After an outage, the others may not be back yet.
            record.servers = alive if is_settled else max(alive, record.servers)

        call = ["fleet.publish", record.id.decode(), text, _ALIVE_FOR, KEPT_FOR, channel]
        return [Operation(call, _KEYS, count_servers)]

    def _summary(self) -> Summary:
        store, now = self._rules.store, self._rules.clock()
        offset, failed_at = round(time.time() - now), store.record(RedisFailure, "").at
        snapshot = take_snapshot(store, now)
        return Summary(socket.gethostname(), snapshot, read_names(store), offset, failed_at)


def read_servers() -> Operation[list[Published]]:
    def read(reply: Any) -> list[Published]:
        return [Published(id, silent_for, _decoded(text)) for id, silent_for, text in reply]

    return Operation(["fleet.servers", _ALIVE_FOR], _KEYS, read)


def _checksum(summary: Summary) -> int:
    """It leaves out what changes with time alone, or an idle server would call each second."""
    timeless = replace(summary, snapshot=replace(summary.snapshot, now=0.0), clock_offset=None)
    return zlib.crc32(_adapter().dump_json(timeless, warnings=False))


def _encoded(summary: Summary) -> str:
    snapshot = summary.snapshot
    names = sorted(snapshot.routes, key=lambda name: _importance(snapshot.routes[name]))
    routes = {name: snapshot.routes[name] for name in sorted(names[-_MOST_ROUTES:])}
    if rest := [snapshot.routes[name] for name in names[:-_MOST_ROUTES]]:
        total = total_of_routes(rest)
        by_reason = (replace(each, rule=None, limit=None) for each in total.recent_refusals)
        routes[REMAINING_ROUTES] = replace(total, recent_refusals=total_of_refusals(by_reason))
    limits = sorted(snapshot.limits, key=lambda each: -each.refusals)[:_MOST_ROUTES]
    summary = replace(summary, snapshot=replace(snapshot, routes=routes, limits=tuple(limits)))
    return b64encode(zlib.compress(_adapter().dump_json(summary, warnings=False))).decode()


def _decoded(text: str) -> Summary | None:
    try:
        return _adapter().validate_json(zlib.decompress(b64decode(text)))
    except (ValueError, zlib.error):
        return None


def _importance(route: RouteSnapshot) -> tuple[bool, bool, int]:
    is_open = bool(route.forced or (route.breaker and route.breaker.state != "closed"))
    requests = route.in_flight + sum(route.outcomes.values()) + sum(route.refusals.values())
    return is_open or bool(route.isolation), bool(route.recent_refusals), requests


@cache
def _adapter() -> TypeAdapter[Summary]:
    return TypeAdapter(Summary)
