"""How far behind its timers an asyncio loop is: the wait of last resort."""

import asyncio
import time
from contextvars import Context

from guardrail._core.request import QueueWait

_BEAT = 0.005
_BEATS_WHEN_IDLE = 400  # then the timer stops, and an idle server sleeps


class LoopLag:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._due = 0.0
        self._beats_left = 0

    def wait(self) -> QueueWait | None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # trio
            return None
        self._beats_left = _BEATS_WHEN_IDLE
        if loop is not self._loop:
            self._loop = loop
            self._beat(loop)
        return QueueWait(max(0.0, time.monotonic() - self._due))

    def _beat(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self._loop:
            return
        self._beats_left -= 1
        if self._beats_left > 0:
            self._due = time.monotonic() + _BEAT
            loop.call_later(_BEAT, self._beat, loop, context=Context())
        else:
            self._loop = None
