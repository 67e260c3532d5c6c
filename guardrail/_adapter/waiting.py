"""Waiting for a slot: in a thread, a greenlet, or a task of asyncio or trio."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

from guardrail._admission.steps import Pause
from guardrail._state.store import Store

T = TypeVar("T")

_LOOK_UP_EVERY = 0.1
_MOST_THREADS = 32
_threads = RunVar[anyio.CapacityLimiter]("guardrail threads")


def pause_thread(pause: Pause, store: Store) -> None:
    if (waiter := pause.waiter) is None:
        time.sleep(pause.seconds)
        return
    # Made now, not at import, so that it is gevent's own if gevent is in use.
    signal = threading.Lock()
    signal.acquire()
    waiter.wake = signal.release
    give_up = time.monotonic() + pause.seconds
    while waiter.granted is None and (left := give_up - time.monotonic()) > 0:
        if not signal.acquire(timeout=min(left, _LOOK_UP_EVERY)):
            store.run_effects()  # the collector may have queued an abandoned response's release


async def pause_task(pause: Pause, woken: anyio.Event) -> None:
    """Ends early if somebody else sets `woken`."""
    if waiter := pause.waiter:
        waiter.wake = _from_any_thread(woken.set)
        if waiter.granted is not None:
            return
    with anyio.move_on_after(pause.seconds):
        await woken.wait()


async def in_thread(function: Callable[[], T]) -> T:
    """Not in the app's own thread pool, which may be what is overloaded."""
    if (limiter := _threads.get(None)) is None:
        _threads.set(limiter := anyio.CapacityLimiter(_MOST_THREADS))
    return await anyio.to_thread.run_sync(function, limiter=limiter)


def _from_any_thread(function: Callable[[], None]) -> Callable[[], None]:
    """anyio's own way would block the calling thread until the loop has run the function."""
    schedule: Callable[[Callable[[], None]], object]
    try:
        schedule = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        schedule = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has ended, and the waiter with it
            schedule(function)

    return wake
