"""Work that passes between an event loop and other threads."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")
Schedule = Callable[[Callable[[], object]], object]

_MOST_THREADS = 32
_threads = RunVar[anyio.CapacityLimiter]("guardrail threads")


async def in_thread(function: Callable[[], T]) -> T:
    """Runs a function in a thread, but not in the app's pool, which may be what is overloaded."""
    if (limiter := _threads.get(None)) is None:
        _threads.set(limiter := anyio.CapacityLimiter(_MOST_THREADS))
    return await anyio.to_thread.run_sync(function, limiter=limiter)


def loop_scheduler() -> Schedule:
    """Returns what runs a function in this loop's next turn, when called from any thread.

    anyio's way would block the caller until the function has run.
    """
    call_soon: Schedule
    try:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        call_soon = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def schedule(function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has ended, and its tasks with it
            call_soon(function)

    return schedule
