"""Overrides for every host: a short log in Redis, of which each host applies each entry once."""

import json
import time
from collections.abc import Mapping
from contextlib import closing
from ctypes import Structure, c_double, c_int64
from dataclasses import asdict, replace
from typing import Any, NamedTuple, get_args

from guardrail._config.errors import ConfigError, shown
from guardrail._config.settings import Settings
from guardrail._config.values import DurationLike
from guardrail._runtime.overrides import Action, Override, make_override, replaces
from guardrail._runtime.runtime import Gate
from guardrail._state.status import Board
from guardrail.cluster._connection import Link

_KEPT_FOR = 86_400  # seconds after the last host has looked
_MOST_ENDED = 100
_TRIES = 50
_TURN = 2.0  # seconds after which a worker that was applying entries is taken for dead


class Entry(NamedTuple):
    number: int  # Redis's time in microseconds, so that numbers go on rising after a flush
    override: Override  # `until` is on Redis's clock

    def has_ended(self, now: float) -> bool:
        """If so, it only matters to a host that still holds what it replaced."""
        until = self.override.until
        return self.override.action == "reset" or (until is not None and until <= now)


class Log(NamedTuple):
    now: float
    version: int
    entries: list[Entry]  # none if the reader knew this version


class BroadcastMark(Structure):
    """How far a host has come. Its workers share it, and take turns."""

    _fields_ = [("applied", c_int64), ("busy_until", c_double)]


def broadcast(
    url: str,
    name: str,
    route: str,
    action: Action,
    lasting: DurationLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Sends an override to every host whose guard has this Redis and this name.

    Raises ConfigError for one that hosts could not apply, and OSError if Redis cannot be used.
    """
    if action not in get_args(Action):
        raise ConfigError(f"{shown(action)} is no action; use {', '.join(get_args(Action))}")
    where = Settings.read({"redis": url, "name": name})
    override = make_override(0.0, route, action, lasting, settings)
    with closing(Link(str(where.redis), str(where.name))) as link:
        for _ in range(_TRIES):
            log = read_log(link, 0)
            entries = _with(log, override)
            text = json.dumps([(number, asdict(each)) for number, each in entries])
            if read_log(link, log.version, entries[-1].number, text).version == log.version:
                return
    raise OSError("others keep changing the overrides; try again")


def read_log(link: Link, known: int, *replacement: int | str) -> Log:
    reply = link.run("broadcasts", ["overrides"], known, _KEPT_FOR, *replacement)
    seconds, microseconds, version, text = reply
    try:
        entries = [Entry(int(number), Override(**each)) for number, each in json.loads(text)]
        return Log(int(seconds) + int(microseconds) / 1e6, int(version), entries)
    except (TypeError, ValueError):
        raise OSError("the overrides in Redis cannot be read; delete their key") from None


def _with(log: Log, new: Override) -> list[Entry]:
    """Only a reset stands in for a reset: nothing else drops a route's settings too."""
    kept = [
        old
        for old in log.entries
        if not replaces(new, old.override) or (old.override.action == "reset" != new.action)
    ]
    ended = [old.number for old in kept if old.has_ended(log.now)]
    kept = [old for old in kept if old.number not in ended[:-_MOST_ENDED]]
    until = None if new.until is None else log.now + new.until
    kept.append(Entry(max(log.version + 1, int(log.now * 1e6)), replace(new, until=until)))
    in_force = [asdict(each.override) for each in kept if not each.has_ended(log.now)]
    if len(json.dumps(in_force)) > Board.SIZE:
        raise ConfigError("too many overrides for a host to hold; reset some")
    return kept


class Follower:
    """Applies the log to one host."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._born = gate, time.monotonic()

    def applied(self) -> int:
        return int(self._gate.ledger.store.record(BroadcastMark, "").applied)

    def follow(self, log: Log) -> bool:
        """False if another worker or thread is at it."""
        store, now = self._gate.ledger.store, time.monotonic()
        mark = store.record(BroadcastMark, "")
        if log.version <= mark.applied:
            return True
        with store.lock:
            if now < mark.busy_until:
                return False
            mark.busy_until = now + _TURN
        try:
            # What was over before a new host began must not undo that host's own overrides.
            born = 0.0 if mark.applied else log.now - (now - self._born)
            for entry in log.entries:
                if entry.number > mark.applied:
                    if not (entry.number / 1e6 < born and entry.has_ended(born)):
                        self._apply(entry.override, log.now)
                    mark.applied = entry.number
        finally:
            mark.busy_until = 0.0
        return True

    def _apply(self, sent: Override, redis_now: float) -> None:
        gate = self._gate
        try:
            # It may come from another version of guardrail, so it is checked again.
            override = make_override(0.0, sent.route, sent.action, None, sent.settings)
            until = None if sent.until is None else gate.clock() + sent.until - redis_now
            gate.override(replace(override, until=until))
        except ConfigError as error:
            gate.reporter.once(f"an override from Redis cannot be applied on this host: {error}")
