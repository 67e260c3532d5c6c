"""When an asyncio loop last had no queue.

A socket's age includes the time that an outer middleware spent awaiting something. That is no
queue, and no request can have queued for longer than since the loop was last idle.
"""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context
from math import inf

_LONG = 0.02  # shorter waits are not worth a timer
_BEAT = 0.005
_ON_TIME = 0.003  # timers are rounded to a millisecond, and waking takes some more
_BEATS_IN_A_ROW = 4  # a new connection needs about as many turns of the loop to reach the app
_BEATS_AFTER_A_LONG_WAIT = 400


class LoopIdleness:
    """The loop is idle if its timers run on time and no connection waits to be accepted.

    Timers alone would not do: uvloop accepts one connection in each turn, however short.
    """

    def __init__(self, backlog_is_empty: Callable[[], bool]) -> None:
        self._backlog_is_empty = backlog_is_empty
        self._loop: asyncio.AbstractEventLoop | None = None
        self._idle_at = -inf
        self._beats_left = self._beats_on_time = 0
        self._was_no_queue = False  # of the last long wait

    def cap(self, seconds: float) -> float:
        """The part of a socket's age that may have been spent in a queue."""
        if seconds < _LONG:
            return seconds
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # trio
            return seconds
        now, self._beats_left = time.monotonic(), _BEATS_AFTER_A_LONG_WAIT
        if loop is not self._loop:
            # Nothing was watching, so the last long wait is the best guide to this one.
            self._idle_at = now if self._was_no_queue else -inf
            self._loop, self._beats_on_time = loop, 0
            self._schedule(loop)
        capped = min(seconds, now - self._idle_at)
        self._was_no_queue = capped < seconds / 2
        return capped

    def _schedule(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.call_later(_BEAT, self._beat, loop, time.monotonic() + _BEAT, context=Context())

    def _beat(self, loop: asyncio.AbstractEventLoop, due: float) -> None:
        if loop is not self._loop:
            return
        now = time.monotonic()
        self._beats_left -= 1
        if self._beats_left > 0:
            self._schedule(loop)
        else:
            self._loop = None
        is_calm = now - due <= _ON_TIME and self._backlog_is_empty()
        self._beats_on_time = self._beats_on_time + 1 if is_calm else 0
        if self._beats_on_time >= _BEATS_IN_A_ROW:
            self._idle_at = now
