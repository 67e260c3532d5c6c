"""Takes a permit's `Pause`: in a thread, a greenlet, or a task of asyncio or trio."""

import asyncio
import importlib
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio

from guardrail._core.waits import Pause
from guardrail._shared.store import Store

_RUN_DEFERRED_EVERY = 0.1


def pause_thread(pause: Pause, store: Store) -> None:
    """Blocks this thread or greenlet."""
    signal = _new_lock()
    signal.acquire()
    if waiter := pause.waiter:
        waiter.wake = signal.release
    give_up = time.monotonic() + pause.seconds
    while (not waiter or waiter.granted is None) and (left := give_up - time.monotonic()) > 0:
        if not signal.acquire(timeout=min(left, _RUN_DEFERRED_EVERY)):
            store.run_deferred()  # the collector may have queued an abandoned response's release


async def pause_task(pause: Pause, woken: anyio.Event) -> None:
    """Suspends this task. It ends early if somebody else sets `woken`."""
    if waiter := pause.waiter:
        waiter.wake = _from_any_thread(woken.set)
        if waiter.granted is not None:
            return
    with anyio.move_on_after(pause.seconds):
        await woken.wait()


def is_in_gevent() -> bool:
    """Whether this runs in one of gevent's greenlets, with or without its patches."""
    gevent = sys.modules.get("gevent")
    return gevent is not None and isinstance(gevent.getcurrent(), gevent.Greenlet)


def _new_lock() -> Any:
    # Looked up now, not at import, so that it is the patched one if there is any.
    if is_in_gevent():
        return importlib.import_module("gevent.thread").allocate_lock()
    return threading.Lock()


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
