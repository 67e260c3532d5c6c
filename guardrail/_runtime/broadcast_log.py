"""Overrides for every server: a short log in Redis, whose entries each server applies once."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple, get_args

from guardrail._config.errors import ConfigError, shown
from guardrail._config.values import DurationLike
from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation
from guardrail._routing.overrides import Action, Override, make_override, replaces
from guardrail._rules.settings import Settings
from guardrail._shared import shared_json

_MOST_ENDED = 100
_TRIES = 50


class Entry(NamedTuple):
    """One override in the log."""

    number: int  # Redis's time in microseconds, so that numbers go on rising after a flush
    override: Override  # `until` is on Redis's clock

    def has_ended(self, now: float) -> bool:
        """Whether it is over, and so matters only to a server that still holds what it replaced."""
        until = self.override.until
        return self.override.action == "reset" or (until is not None and until <= now)


class Log(NamedTuple):
    """The log as it was read, with Redis's time."""

    now: float
    version: int
    entries: list[Entry]  # none if the reader knew this version


def broadcast(
    url: str,
    name: str,
    route: str,
    action: Action,
    lasting: DurationLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Sends an override to every server whose guard has this Redis and this name.

    Raises ConfigError for one that servers could not apply, and OSError if Redis cannot be used.
    """
    if action not in get_args(Action):
        raise ConfigError(f"{shown(action)} is no action; use {', '.join(get_args(Action))}")
    where = Settings.read({"redis": url, "name": name})
    override = make_override(0.0, route, action, lasting, settings)
    with RedisConnection(str(where.redis), str(where.name)) as connection:
        for _ in range(_TRIES):
            log = connection.call(read_log(0))
            entries = _with(log, override)
            text = json.dumps([(number, asdict(each)) for number, each in entries])
            found = connection.call(read_log(log.version, str(entries[-1].number), text))
            if found.version == log.version:
                return
    raise OSError("others keep changing the overrides; try again")


def read_log(known: int, *replacement: str) -> Operation[Log]:
    """Reads the log. Given a new version and text, it also writes, if `known` is still current."""
    return Operation(["fleet.broadcasts", str(known), *replacement], ["overrides"], _parsed)


def _parsed(reply: list[str]) -> Log:
    now, version, text = reply
    try:
        entries = [Entry(int(number), Override(**each)) for number, each in json.loads(text)]
        return Log(float(now), int(version), entries)
    except (TypeError, ValueError):
        raise OSError("the overrides in Redis cannot be read; delete their key") from None


def _with(log: Log, new: Override) -> list[Entry]:
    """The entries with a new one added. Only a reset replaces a reset, as it drops settings too."""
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
    if len(json.dumps(in_force)) > shared_json.SIZE:
        raise ConfigError("too many overrides for a server to hold; reset some")
    return kept
