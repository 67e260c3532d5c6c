"""What a gate can ask a request to wait for. A thread calls `block`, and a task `wait`."""

import asyncio
import importlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from guardrail._core.queue import Waiter
from guardrail._core.threads import in_thread, loop_scheduler
from guardrail._introspection import is_in_gevent
from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation
from guardrail._shared.store import Store

_RUN_DEFERRED_EVERY = 0.1


class Wait:
    """Something to wait for, with no lock held. The gate that returned it is then asked again."""

    __slots__ = ()

    def block(self) -> None:
        raise NotImplementedError

    async def wait(self) -> None:
        raise NotImplementedError


@dataclass(slots=True, eq=False)
class Pause(Wait):
    """A wait of so many seconds, which ends early if its waiter is woken."""

    store: Store
    seconds: float
    waiter: Waiter | None = None
    is_queued: bool = False  # snapshots count the request as queued
    outlasts_client: bool = False  # if the client leaves, the gate decides whether to drop it
    is_brief: bool = False  # so a client that leaves may be noticed only afterwards
    must_end: bool = False  # set by the adapter: waiting on could lose part of the request's body

    def block(self) -> None:
        signal, waiter = _new_lock(), self.waiter
        signal.acquire()
        if waiter:
            waiter.wake = signal.release
        give_up = time.monotonic() + self.seconds
        while (not waiter or waiter.granted is None) and (left := give_up - time.monotonic()) > 0:
            if not signal.acquire(timeout=min(left, _RUN_DEFERRED_EVERY)):
                self.store.run_deferred()  # the collector may have queued a response's release

    async def wait(self, woken: anyio.Event | None = None) -> None:
        """Suspends this task. Setting `woken` ends the pause too."""
        woken = woken or anyio.Event()
        if waiter := self.waiter:
            waiter.wake = partial(loop_scheduler(), woken.set)
            if waiter.granted is not None:
                return
        with anyio.move_on_after(self.seconds):
            await woken.wait()


@dataclass(slots=True, eq=False)
class RunBlocking(Wait):
    """A function that does I/O, and so must run off any event loop."""

    function: Callable[[], object]

    def block(self) -> None:
        self.function()

    async def wait(self) -> None:
        await in_thread(self.function)


class SkipGates(Wait):
    """No wait at all: the request starts without meeting later gates, as it has an `answer`."""

    def block(self) -> None:
        pass

    async def wait(self) -> None:
        pass


class AskRedis(Wait):
    """Operations to run in Redis. They never raise: each gets a result or an error."""

    __slots__ = ("connection", "operations")

    def __init__(self, connection: RedisConnection, *operations: Operation[Any]) -> None:
        self.connection, self.operations = connection, operations

    def block(self) -> None:
        self.connection.run(*self.operations)

    async def wait(self) -> None:
        if _is_asyncio():
            await self.connection.start(*self.operations)
        else:
            with anyio.CancelScope(shield=True):  # as with asyncio, they are sent all the same
                await in_thread(self.block)


def _is_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def _new_lock() -> Any:
    # Looked up now, not at import, so that it is the patched one if there is any.
    if is_in_gevent():
        return importlib.import_module("gevent.thread").allocate_lock()
    return threading.Lock()
