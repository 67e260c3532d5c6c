"""The way to one guard's keys in Redis, from a thread or from an event loop."""

import asyncio
import threading
from functools import cached_property
from typing import Any, Self, TypeVar, cast

from guardrail._redis.batching import LoopBatcher, Observer, ThreadBatcher
from guardrail._redis.pool import Pool
from guardrail._redis.primary import Primary
from guardrail._redis.script import Operation, Script

T = TypeVar("T")


class RedisConnection:
    """It connects when it is first used. Do not use one on both sides of a fork."""

    def __init__(
        self, url: str, name: str, secret: str | None = None, observe: Observer = lambda *_: None
    ) -> None:
        self.script = Script(name, secret)
        self.pool, self._observe = Pool(Primary(url, self.script.prefix)), observe
        self._of_thread = threading.local()

    def __enter__(self) -> Self:
        """For a command, which can wait for a slow name server. Raises OSError."""
        self.pool.connect()
        if self.pool.failed_attempts:
            raise OSError(self.pool.primary.without_passwords(self.pool.problem))
        return self

    def __exit__(self, *error: object) -> None:
        self.pool.close()

    def run(self, *operations: Operation[Any]) -> None:
        """Blocks until each has its result or its error, which never holds a password."""
        self._batcher.run(operations)

    def call(self, operation: Operation[T]) -> T:
        """Blocks. Raises OSError."""
        self.run(operation)
        if operation.error:
            raise OSError(operation.error)
        return cast(T, operation.result)

    def start(self, *operations: Operation[Any]) -> "asyncio.Future[None]":
        """Like `run`, for the running asyncio loop."""
        loop, batcher = asyncio.get_running_loop(), getattr(self._of_thread, "batcher", None)
        if batcher is None or batcher.loop is not loop:
            batcher = LoopBatcher(self.pool, self.script, self._observe, loop)
            self._of_thread.batcher = batcher
        return batcher.start(operations)

    @cached_property
    def _batcher(self) -> ThreadBatcher:
        """Made late, so that its locks are gevent's own if gevent is in use."""
        return ThreadBatcher(self.pool, self.script, self._observe)
