"""Sends operations to Redis in batches: those that come during a round trip share the next.

A busy worker reads its replies late, which is no fault of Redis's. So a time-out is not measured on
the clock. It is a number of short waits in which nothing came, and a late look is only one of them.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

from guardrail._redis.pool import ErrorReply, Link, Pool, described
from guardrail._redis.script import Operation, Script

# It gets a round trip's error, if any, and the seconds for which Redis kept it waiting.
Observer = Callable[[str | None, float], None]
_Batch = list[Operation[Any]]

_WAITS = 10  # in one time-out
_MOST_KEYS = 128  # so that one batch keeps Redis from its other clients for about a millisecond
_TRIES = 4  # a new node, its empty script cache and another secret may each cost one


class _Batcher:
    def __init__(self, pool: Pool, script: Script, observe: Observer, blocks: bool) -> None:
        self._pool, self._script, self._observe = pool, script, observe
        self._wait, self._blocks = pool.primary.timeout / _WAITS, blocks
        self._queue = deque[Operation[Any]]()
        self._silences = 0  # waits in which nothing came

    def _enqueue(self, operations: Sequence[Operation[Any]]) -> None:
        for operation in operations:
            operation.queued_at = self._silences
        self._queue.extend(operations)

    def _round_trip(self, wake: Callable[[], object]) -> Generator[Link | None, None, None]:
        """Sends one batch. It yields a link to wait for its reply, or None to wait for `wake`."""
        batch, keys, started = [], 0, self._silences
        while self._queue and keys < _MOST_KEYS:
            batch.append(self._queue.popleft())
            keys += len(batch[-1].keys)
        replies, error = [], None
        try:
            replies = yield from self._exchange(batch, wake)
        except Exception as problem:
            error = described(problem)
            while self._queue:  # they have waited as long
                batch.append(self._queue.popleft())
        except BaseException:  # such as the end of the greenlet that was sending for all
            for operation in batch:
                operation.finish(error="it was interrupted")
            raise
        replies = replies or [(False, error)] * len(batch)
        hide = self._pool.primary.without_passwords
        errors = [None if has_run else hide(str(reply)) for has_run, reply in replies]
        self._observe(next(filter(None, errors), None), (self._silences - started) * self._wait)
        for operation, (_, reply), error in zip(batch, replies, errors, strict=True):
            operation.finish(reply, error)

    def _exchange(
        self, batch: _Batch, wake: Callable[[], object]
    ) -> Generator[Link | None, None, list[tuple[bool, Any]]]:
        """It sends the batch again only if it has surely not run."""
        pool, blocks, with_source = self._pool, self._blocks, False
        for _ in range(_TRIES):
            failed_before = pool.failed_attempts
            while (link := pool.take(wake)) is None:
                yield None
                if pool.failed_attempts != failed_before:
                    raise OSError(pool.problem)
                self._check_time(batch, "no connection was made")
            is_sound, replies = False, None
            try:
                link.begin(self._script.command(batch, with_source), blocks * self._wait)
                while (text := link.receive()) is None:
                    self._silences += blocks  # a loop counts with its timer
                    self._check_time(batch, "no reply came")
                    yield link
                replies = self._script.replies(text)
                is_sound = all(has_run for has_run, _ in replies or ())
            except ErrorReply as error:
                is_sound = with_source = str(error).startswith("NOSCRIPT")
                if not str(error).startswith(("NOSCRIPT", "MOVED")):
                    raise
            finally:
                (pool.give_back if is_sound else pool.discard)(link)
            if replies:
                return replies
        raise OSError("Redis keeps sending the guard elsewhere, or changing its secret")

    def _check_time(self, batch: _Batch, problem: str) -> None:
        if self._silences - batch[0].queued_at >= _WAITS:
            raise OSError(f"{problem} within {self._pool.primary.timeout * 1000:g} ms")


class ThreadBatcher(_Batcher):
    """For threads and greenlets. One of the callers sends for all, while the others wait."""

    def __init__(self, pool: Pool, script: Script, observe: Observer) -> None:
        super().__init__(pool, script, observe, blocks=True)
        self._turn, self._has_link = threading.Condition(), threading.Event()
        self._sender: int | None = None

    def run(self, operations: Sequence[Operation[Any]]) -> None:
        if self._sender == threading.get_ident():  # the collector ran the app's code in here
            for operation in operations:
                operation.finish(error="this thread is waiting for Redis already")
            return
        self._enqueue(operations)
        while True:
            with self._turn:
                while self._sender is not None and not operations[-1].is_done:
                    self._turn.wait()
                if operations[-1].is_done:
                    return
                self._sender = threading.get_ident()
            try:
                self._send_a_batch()
            finally:
                with self._turn:
                    self._sender = None
                    self._turn.notify_all()

    def _send_a_batch(self) -> None:
        with closing(self._round_trip(self._has_link.set)) as waits:
            for link in waits:
                if link is None:
                    self._silences += not self._has_link.wait(self._wait)
                    self._has_link.clear()


class LoopBatcher(_Batcher):
    """For one asyncio loop. It runs in callbacks, so no caller's cancellation disturbs the rest."""

    def __init__(
        self, pool: Pool, script: Script, observe: Observer, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__(pool, script, observe, blocks=False)
        self.loop = loop
        self._waits: Iterator[Link | None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reading: int | None = None

    def start(self, operations: Sequence[Operation[Any]]) -> "asyncio.Future[None]":
        done = self.loop.create_future()
        operations[-1].on_done.append(lambda: None if done.done() else done.set_result(None))
        self._enqueue(operations)
        if self._waits is None:
            self._waits = self._round_trips()
            self.loop.call_soon(self._go_on)  # after the other requests that are ready now
        return done

    def _round_trips(self) -> Iterator[Link | None]:
        while self._queue:
            yield from self._round_trip(self._wake)
        self._waits = None

    def _go_on(self, is_silence: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
        if self._reading is not None:  # now, as the link may be closed or given to another thread
            self.loop.remove_reader(self._reading)
        self._timer = self._reading = None
        self._silences += is_silence
        link = next(self._waits, None) if self._waits else None
        if self._waits:
            self._timer = self.loop.call_later(self._wait, self._go_on, True)
        if link:
            self._reading = link.socket.fileno()
            self.loop.add_reader(self._reading, self._go_on)

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self.loop.call_soon_threadsafe(self._go_on)
