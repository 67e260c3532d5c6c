"""Notices a worker that has stalled: it runs nothing new, though it should.

The background thread notes each time that it finds the worker well. So a worker that is stopped, or
whose thread cannot run, needs no check of its own.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from guardrail._runtime.runtime import Runtime

_RECENT = 1.0


class StallWatchdog:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_has_answered = True
        self.queued: Callable[[], int] = int  # requests that wait for one of its threads

    def watch_running_loop(self) -> None:
        with suppress(RuntimeError):  # trio
            self._loop = asyncio.get_running_loop()

    def check(self) -> None:
        runtime = self._runtime
        state, now = runtime.state, runtime.clock()
        if not runtime.sharing.server:
            return
        is_first_look = not state.status.well_at  # a stall that is under way counts from here
        if is_first_look or now - state.last_arrival < _RECENT or self._is_free():
            state.status.well_at = now

    def _is_free(self) -> bool:
        workers, loop = self._runtime.state.store.workers, self._loop
        if loop and loop.is_running():
            if has_answered := self._loop_has_answered:
                self._loop_has_answered = False
                with suppress(RuntimeError):  # it has just been closed
                    loop.call_soon_threadsafe(setattr, self, "_loop_has_answered", True)
            return has_answered
        return not (workers.table.busy[workers.index] or self.queued())
