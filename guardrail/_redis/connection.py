"""The way to one guard's keys in Redis, from a thread or from an event loop."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from guardrail._redis.batching import Batcher, Observer
from guardrail._redis.primary import Primary
from guardrail._redis.script import Operation, Script

T = TypeVar("T")
_Waiter = tuple[Sequence[Operation[Any]], asyncio.Future[None]]


class RedisConnection:
    """Runs operations in the Redis that a URL names. It connects when it is first used.

    `timeout` is the seconds for which an operation waits for a silent Redis.
    """

    def __init__(
        self, url: str, name: str, secret: str | None = None, observe: Observer = lambda *_: None
    ) -> None:
        self.script = Script(name, secret)
        self._primary, self._observe = Primary(url, self.script.prefix), observe
        self.timeout = self._primary.timeout
        self._batchers: dict[int, Batcher] = {}  # by process, as no thread survives a fork
        self._waiters: dict[asyncio.AbstractEventLoop, list[_Waiter]] = {}  # of its current turn

    def __enter__(self) -> Self:
        """Connects, however slow the name server is, as suits a command. Raises OSError."""
        if error := self._batcher().connect().exception():
            raise OSError(self._primary.describe(error))
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def has_failed(self) -> bool:
        """True if an attempt to connect has ever failed. One that is still going on has not."""
        return self._primary.has_failed

    @property
    def round_trip(self) -> float:
        """The seconds that a round trip has taken of late, or 0 before the first."""
        batcher = self._batchers.get(os.getpid())
        return batcher.round_trip if batcher else 0.0

    def is_in_a_round_trip(self) -> bool:
        """Returns whether this is the thread that sends, which must never wait for itself."""
        batcher = self._batchers.get(os.getpid())
        return batcher is not None and batcher.is_this_thread()

    def run(self, *operations: Operation[Any]) -> None:
        """Blocks until each operation has its result or its error, which holds no password."""
        done = threading.Lock()
        done.acquire()
        self.submit(operations, done.release)
        done.acquire()

    def call(self, operation: Operation[T]) -> T:
        """Runs one operation and returns its result. Raises OSError."""
        self.run(operation)
        if operation.error:
            raise OSError(operation.error)
        return cast(T, operation.result)

    def submit(self, operations: Sequence[Operation[Any]], on_done: Callable[[], object]) -> None:
        """Like `run`, but returns at once. `on_done` must be quick."""
        operations[-1].on_done.append(on_done)
        try:
            if sys.is_finalizing():
                raise RuntimeError("Python is shutting down")
            self._batcher().submit(operations)
        except RuntimeError as error:  # no thread can send them
            for operation in operations:
                operation.finish(error=str(error))

    def start(self, *operations: Operation[Any]) -> asyncio.Future[None]:
        """Like `run`, for the running asyncio loop. Cancelling the future stops no operation."""
        loop = asyncio.get_running_loop()
        if loop not in self._waiters:
            self._waiters[loop] = []
            loop.call_soon(self._submit_turn, loop)  # after the other requests that are ready now
        self._waiters[loop].append((operations, done := loop.create_future()))
        return done

    def listen(self, channels: Sequence[str], seconds: float) -> Iterator[list[Any] | None]:
        """Yields the channels' messages, and None whenever none has come for `seconds`.

        It ends once the primary has been found anew, and keeps no guard alive. Raises OSError,
        which is a PermissionError if Redis declines.
        """
        return self._primary.listen(channels, seconds)

    def follow_sentinels(self) -> None:
        """Asks the sentinels, if any, in the background whether they have replaced the primary."""
        self._primary.follow_sentinels()

    def close(self) -> None:
        """Disconnects for good. Later operations get an error."""
        self._primary.close()
        for batcher in self._batchers.values():
            batcher.disconnect()

    def _batcher(self) -> Batcher:
        """Returns this process's batcher, made late so that gevent can patch its thread first."""
        return self._batchers.get(os.getpid()) or self._batchers.setdefault(
            os.getpid(), Batcher(self._primary, self.script, self._observe)
        )

    def _submit_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        """Submits all that one turn of the loop has started, and wakes the loop once for them."""
        waiters = self._waiters.pop(loop)

        def wake_waiters() -> None:
            for _, done in waiters:
                if not done.cancelled():
                    done.set_result(None)

        def wake_loop() -> None:
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(wake_waiters)

        self.submit([each for operations, _ in waiters for each in operations], wake_loop)
