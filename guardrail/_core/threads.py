"""Work that blocks, off the event loop."""

from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")

_MOST_THREADS = 32
_threads = RunVar[anyio.CapacityLimiter]("guardrail threads")


async def in_thread(function: Callable[[], T]) -> T:
    """Runs a function in a thread, but not in the app's pool, which may be what is overloaded."""
    if (limiter := _threads.get(None)) is None:
        _threads.set(limiter := anyio.CapacityLimiter(_MOST_THREADS))
    return await anyio.to_thread.run_sync(function, limiter=limiter)
