"""Sends operations to Redis in batches: those that come during a round trip share the next.

A busy worker reads its replies late, which is no fault of Redis's. So a time-out is not measured on
the clock. It is a number of short waits in which nothing came, and a late look is only one of them.
"""

import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from guardrail._redis.primary import Primary, in_thread
from guardrail._redis.script import Operation, Script

# Called with a round trip's error, if any, and the seconds for which Redis kept it waiting.
Observer = Callable[[str | None, float], None]
_Batch = list[Operation[Any]]

_WAITS = 10  # in one time-out
_MOST_KEYS = 128  # so that one batch keeps Redis from its other clients for about a millisecond
_TRIES = 4  # a new node, its empty script cache and another secret may each cost one


class Batcher:
    """A queue of operations, and the thread that sends them over one connection."""

    def __init__(self, primary: Primary, script: Script, observe: Observer) -> None:
        self._primary, self._script, self._observe = primary, script, observe
        self._wait = primary.timeout / _WAITS
        self._silences = self._started = 0  # waits in which nothing came: now, and before the batch
        self._queue = deque[Operation[Any]]()
        self._connection: Future[Any] | None = None
        # Unlike an Event, a SimpleQueue is safe in code that the garbage collector runs.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_keep_sending,
            args=[weakref.ref(self), self._wakeups],
            name="guardrail round trips",
            daemon=True,
        )
        self._thread.start()

    def submit(self, operations: Sequence[Operation[Any]]) -> None:
        """Queues the operations and returns. The thread finishes them, in order.

        Raises RuntimeError in that thread itself, where the collector may run an app's code.
        """
        if threading.get_ident() == self._thread.ident:
            raise RuntimeError("this thread is waiting for Redis already")
        for operation in operations:
            operation.queued_at = self._silences
        self._queue.extend(operations)
        if self._wakeups.empty():
            self._wakeups.put(None)

    def connect(self) -> Future[Any]:
        """Returns the connection, which another thread opens, as a name server may hang."""
        connection = self._connection = self._connection or in_thread(self._primary.connect)
        return connection

    def disconnect(self) -> None:
        """Drops the connection, so that the next batch finds the primary anew."""
        connection, self._connection = self._connection, None
        if connection:
            connection.add_done_callback(lambda it: it.exception() or it.result().disconnect())

    def send_queued(self) -> None:
        """Makes round trips until the queue is empty."""
        while self._queue:
            batch, keys, self._started = [], 0, self._silences
            while self._queue and keys < _MOST_KEYS:
                batch.append(self._queue.popleft())
                keys += len(batch[-1].keys)
            try:
                self._send(batch)
            except Exception as error:
                self.disconnect()
                self._fail(batch, self._primary.describe(error))

    def _send(self, batch: _Batch) -> None:
        """Sends the batch until it is finished, but again only if it has surely not run."""
        errors, with_source = self._primary.errors, False
        for _ in range(_TRIES):
            if self._primary.has_moved:
                self._primary.has_moved = False
                self.disconnect()
            opening = self.connect()
            while batch and not (opening.done() or wait([opening], self._wait).done):
                self._count_silence(batch, "no connection was made")
            if not batch:
                return
            try:
                replies = self._script.replies(self._ask(opening.result(), batch, with_source))
            except errors.NoScriptError:
                with_source = True
            except errors.MovedError:
                self.disconnect()
            else:
                if replies:
                    if not all(has_run for has_run, _ in replies):  # it may be a replica now
                        self.disconnect()
                    self._finish(batch, replies)
                    return
        raise OSError("Redis keeps sending the guard elsewhere, or changing its secret")

    def _ask(self, connection: Any, batch: _Batch, with_source: bool) -> Any:
        """Makes one round trip, which gets a whole time-out even if the batch's ends sooner.

        Otherwise a distant Redis would lose each new connection over the time it took to open.
        """
        connection.send_command(*self._script.command(batch, with_source), check_health=False)
        for _ in range(_WAITS):
            if connection.can_read(self._wait):
                return connection.read_response(disable_decoding=True)
            self._count_silence(batch, "no reply came")
        raise TimeoutError  # the batch has failed by now

    def _count_silence(self, batch: _Batch, problem: str) -> None:
        """Records a wait in which nothing came, and fails the batch if its time is up."""
        self._silences += 1
        if batch and self._silences - batch[0].queued_at >= _WAITS:
            self._fail(batch, f"{problem} within {self._primary.timeout * 1000:g} ms")

    def _fail(self, batch: _Batch, problem: str) -> None:
        """Fails the batch, and the queue too, which has waited for the same Redis."""
        while batch and self._queue:
            batch.append(self._queue.popleft())
        self._finish(batch, [(False, problem)] * len(batch))

    def _finish(self, batch: _Batch, replies: list[tuple[bool, Any]]) -> None:
        """Gives each operation its reply or error, and empties the batch."""
        if not batch:
            return
        hide, seconds = (
            self._primary.without_passwords,
            (self._silences - self._started) * self._wait,
        )
        errors = [None if has_run else hide(str(reply)) for has_run, reply in replies]
        _succeeds(self._observe, next(filter(None, errors), None), seconds)
        for operation, (_, reply), error in zip(batch, replies, errors, strict=True):
            while not _succeeds(operation.finish, reply, error):  # until its caller is woken
                error = "its reply could not be used"
        batch.clear()


def _succeeds(function: Callable[..., object], *arguments: object) -> bool:
    """Calls the function, and logs what it raises: all requests depend on this thread."""
    try:
        function(*arguments)
    except Exception:
        logging.getLogger("guardrail").exception("a reply from Redis could not be used")
        return False
    return True


def _keep_sending(batcher: "weakref.ref[Batcher]", wakeups: "queue.SimpleQueue[None]") -> None:
    """Runs until the batcher is collected, so it holds the batcher only while at work."""
    while alive := batcher():
        alive.send_queued()
        del alive
        with suppress(queue.Empty):
            wakeups.get(timeout=1)
