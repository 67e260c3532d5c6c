"""Applies the overrides that were sent to every server, through Redis, to this one."""

import time
from ctypes import Structure, c_double, c_int64
from dataclasses import replace

from guardrail._config.errors import ConfigError
from guardrail._routing.overrides import Override, make_override
from guardrail._runtime.broadcast_log import Log
from guardrail._runtime.live_rules import LiveRules

_TURN = 2.0  # seconds after which a worker that was applying entries is taken for dead


class BroadcastProgress(Structure):
    """How far a server has come. Its workers share it, and take turns."""

    _fields_ = [("applied", c_int64), ("busy_until", c_double)]


class BroadcastFollower:
    """Applies the log to one server."""

    def __init__(self, rules: LiveRules) -> None:
        self._rules, self._born = rules, time.monotonic()

    def applied(self) -> int:
        """The version of the log that this server has applied."""
        return int(self._rules.store.record(BroadcastProgress, "").applied)

    def follow(self, log: Log) -> bool:
        """Applies the new entries. Returns False if another worker or thread is at it."""
        store, now = self._rules.store, time.monotonic()
        progress = store.record(BroadcastProgress, "")
        if log.version <= progress.applied:
            return True
        with store.lock:
            if now < progress.busy_until:
                return False
            progress.busy_until = now + _TURN
        try:
            # What was over before a new server began must not undo that server's own overrides.
            born = 0.0 if progress.applied else log.now - (now - self._born)
            for entry in log.entries:
                if entry.number > progress.applied:
                    if not (entry.number / 1e6 < born and entry.has_ended(born)):
                        self._apply(entry.override, log.now)
                    progress.applied = entry.number
        finally:
            progress.busy_until = 0.0
        return True

    def _apply(self, sent: Override, redis_now: float) -> None:
        rules = self._rules
        try:
            # It may come from another version of guardrail, so it is checked again.
            override = make_override(0.0, sent.route, sent.action, None, sent.settings)
            until = None if sent.until is None else rules.clock() + sent.until - redis_now
            rules.override(replace(override, until=until))
        except ConfigError as error:
            rules.reporter.once(f"an override from Redis cannot be applied on this server: {error}")
