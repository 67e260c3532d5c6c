"""Notices a worker that has stalled: it runs nothing new, though it should.

The background thread notes each time that it finds the worker well. So a worker that is stopped, or
whose thread cannot run, needs no check of its own.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from guardrail._runtime.live_rules import LiveRules

_RECENT = 1.0


class StallWatchdog:
    """Publishes when this worker was last found able to take a request."""

    def __init__(self, rules: LiveRules) -> None:
        self._rules = rules
        self.after_fork()

    def after_fork(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_has_answered = True
        self.queued: Callable[[], int] | None = None  # requests that wait for one of its threads

    def watch_running_loop(self) -> None:
        with suppress(RuntimeError):  # trio
            self._loop = asyncio.get_running_loop()

    def check(self) -> None:
        rules = self._rules
        context, now = rules.context, rules.clock()
        if not rules.server:
            return
        is_first_look = not context.status.well_at  # a stall that is under way counts from here
        if is_first_look or now - context.last_arrival < _RECENT or self._is_free():
            context.status.well_at = now

    def _is_free(self) -> bool:
        workers, loop = self._rules.store.workers, self._loop
        if loop and loop.is_running():
            if has_answered := self._loop_has_answered:
                self._loop_has_answered = False
                with suppress(RuntimeError):  # it has just been closed
                    loop.call_soon_threadsafe(setattr, self, "_loop_has_answered", True)
            return has_answered
        return not (workers.table.busy[workers.index] or (self.queued and self.queued()))
