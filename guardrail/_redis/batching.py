"""Sends operations to Redis in batches: those that come during a round trip share the next.

A distant Redis gets the next batch without delay, or each request would wait for two round trips.

A busy worker reads its replies late, which is no fault of Redis's. So a time-out is not measured on
the clock. It is the sum of short waits in which nothing came, and a late look is only one of them.
"""

import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple

from guardrail._redis.primary import Primary, in_thread
from guardrail._redis.script import Operation, Replies, Script

# Called with a round trip's error, if any, and the seconds for which Redis kept it waiting.
Observer = Callable[[str | None, float], None]
_Batch = list[Operation[Any]]

_WAITS = 10  # in one time-out. Redis is distant if its round trip takes more than one.
_SHORT_WAIT = 0.2  # of a wait: how often the queue is looked at while a distant Redis answers
_MOST_KEYS = 128  # so that one batch keeps Redis from its other clients for about a millisecond
_TRIES = 4  # a new node, its empty script cache and another secret may each cost one
_IDLE_AFTER = 1.0  # seconds, after which Redis or a proxy may have closed the connection
_LATE_REPLY_WITHIN = 60.0


class _Trip(NamedTuple):
    batch: _Batch
    sent_at: float
    silence: float  # the batcher's, at that time


class Batcher:
    """A queue of operations, and the thread that sends them over one connection."""

    def __init__(self, primary: Primary, script: Script, observe: Observer) -> None:
        self._primary, self._script, self._observe = primary, script, observe
        self._wait = primary.timeout / _WAITS
        self._silence = 0.0  # the waits in which nothing came
        self._queue, self._sent = deque[Operation[Any]](), deque[_Trip]()
        self._declined: _Batch = []  # Redis has not run them, and wants them again
        self._lacks_script, self._answered_at = False, 0.0
        self._round_trips = deque[float](maxlen=8)
        self.round_trip = 0.0  # the least of late, in seconds: a busy worker adds to the others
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
        if self.is_this_thread():
            raise RuntimeError("this thread is waiting for Redis already")
        for operation in operations:
            operation.queued_at = self._silence
        self._queue.extend(operations)
        if self._wakeups.empty():
            self._wakeups.put(None)

    def is_this_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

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
        """Makes round trips until the queue is empty. Only what has surely not run goes again."""
        tries = 0
        while self._queue:
            try:
                if connection := self._await_connection():
                    self._exchange(connection)
                tries = tries + 1 if self._declined else 0
                if tries == _TRIES:
                    raise OSError("Redis keeps sending the guard elsewhere, or changing its secret")
            except Exception as error:
                tries = 0
                self.disconnect()
                self._give_up(self._primary.describe(error), 0.0)
                self._sent.clear()
            self._queue.extendleft(reversed(self._declined))
            self._declined.clear()

    def _await_connection(self) -> Any:
        """Returns None if the queue has run out of time."""
        if self._primary.has_moved or self._was_closed_while_idle():
            self._primary.has_moved = False
            self.disconnect()
        opening = self.connect()
        while not (opening.done() or wait([opening], self._wait).done):
            self._count_silence(1, "no connection was made")
            if not self._queue:
                return None
        return opening.result()

    def _was_closed_while_idle(self) -> bool:
        opened = self._connection
        if not (opened and opened.done()) or monotonic() - self._answered_at < _IDLE_AFTER:
            return False
        try:
            return bool(opened.result().can_read(0))
        except Exception:
            return True

    def _exchange(self, connection: Any) -> None:
        """Sends until no reply is owed. Each gets a whole time-out, even if its batch's has ended.

        Otherwise a distant Redis would lose each new connection over the time it took to open.
        """
        self._send(connection)
        while self._sent:
            is_distant, began = self.round_trip > self._wait, monotonic()
            waits = _SHORT_WAIT if is_distant else 1.0
            if connection.can_read(waits * self._wait):
                self._receive(connection)
            else:
                waits = min(1.0, max(waits, (monotonic() - began) / self._wait))
                self._count_silence(waits, "no reply came")
                if self._silence - self._sent[0].silence >= _WAITS:
                    self._abandon(connection)
                    return
            if is_distant and self._queue and not (self._declined or self._primary.has_moved):
                self._send(connection)

    def _send(self, connection: Any) -> None:
        batch, keys = _Batch(), 0
        while self._queue and (keys < _MOST_KEYS or self._queue[0].follows):
            batch.append(operation := self._queue.popleft())
            operation.may_have_run = True
            keys += len(operation.keys)
        self._sent.append(_Trip(batch, monotonic(), self._silence))
        command, self._lacks_script = self._script.command(batch, self._lacks_script), False
        connection.send_command(*command, check_health=False)

    def _receive(self, connection: Any) -> None:
        errors, replies = self._primary.errors, None
        try:
            replies = self._script.replies(connection.read_response(disable_decoding=True))
        except errors.NoScriptError:
            self._lacks_script = True
        except errors.MovedError:
            self._primary.has_moved = True
        (batch, sent_at, silence), self._answered_at = self._sent[0], monotonic()
        self._round_trips.append(self._answered_at - sent_at)
        self.round_trip = min(self._round_trips)
        if replies:
            if not all(has_run for has_run, _ in replies):  # it may be a replica now
                self._primary.has_moved = True
            self._finish(batch, replies, self._silence - silence)
        else:
            for operation in batch:
                operation.may_have_run = False
            self._declined += [each for each in batch if not each.is_done]
        self._sent.popleft()

    def _count_silence(self, waits: float, problem: str) -> None:
        """Records a wait in which nothing came, and gives up if the oldest's time is over."""
        self._silence += waits
        sent = (trip.batch[0] for trip in self._sent if not trip.batch[0].is_done)
        oldest = self._declined[0] if self._declined else next(sent, None)
        oldest = oldest or (self._queue[0] if self._queue else None)
        if oldest and self._silence - oldest.queued_at >= _WAITS:
            self._give_up(f"{problem} within {self._primary.timeout * 1000:g} ms", _WAITS)

    def _give_up(self, problem: str, waits: float) -> None:
        """Fails all that is under way or queued, which has waited for the same Redis."""
        batch = [*self._declined, *chain.from_iterable(trip.batch for trip in self._sent)]
        self._declined.clear()
        while self._queue:
            batch.append(self._queue.popleft())
        batch = [each for each in batch if not each.is_done]
        self._finish(batch, [(False, problem)] * len(batch), waits)

    def _finish(self, batch: _Batch, replies: Replies, waits: float) -> None:
        if batch and not batch[0].is_done:
            hide = self._primary.without_passwords
            errors = [None if has_run else hide(str(reply)) for has_run, reply in replies]
            _succeeds(self._observe, next(filter(None, errors), None), waits * self._wait)
            for operation, (_, reply), error in zip(batch, replies, errors, strict=True):
                while not _succeeds(operation.finish, reply, error):  # until its caller is woken
                    error = "its reply could not be used"
        else:
            _settle(batch, replies)

    def _abandon(self, connection: Any) -> None:
        """Leaves a silent connection. Redis may yet run what it got, so a thread listens on."""
        batches = [trip.batch for trip in self._sent]
        self._sent.clear()
        if any(each.is_followed_up for each in chain.from_iterable(batches)):
            in_thread(partial(_await_late_replies, connection, self._script, batches))
            self._connection = None
        self.disconnect()


def _await_late_replies(connection: Any, script: Script, batches: list[_Batch]) -> None:
    try:
        for batch in batches:
            if not connection.can_read(_LATE_REPLY_WITHIN):
                return
            _settle(batch, script.replies(connection.read_response(disable_decoding=True)) or [])
    finally:
        connection.disconnect()


def _settle(batch: _Batch, replies: Replies) -> None:
    for operation, (has_run, reply) in zip(batch, replies, strict=False):
        if has_run and operation.is_followed_up:
            _succeeds(operation.settle_late, reply)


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
