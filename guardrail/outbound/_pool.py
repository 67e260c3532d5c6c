"""Threads for blocking calls, so that their callers can walk away.

The standard executor joins its threads at exit, and a call that hangs would keep the process from
stopping. There is no limit here, since each job holds a slot of its dependency's cap.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, Queue
from typing import Any

_IDLE_FOR = 60.0

_Job = tuple[Callable[[], Any], "Future[Any]"]


class ThreadPool:
    """Daemon threads that start on demand, and end after a minute of idleness."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: list[Queue[_Job]] = []  # an inbox for each thread that waits

    def submit(self, function: Callable[[], Any]) -> "Future[Any]":
        """Runs the function with a copy of the caller's context variables."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = Queue()
            threading.Thread(target=self._work, args=[inbox], name=self._name, daemon=True).start()
        future = Future[Any]()
        inbox.put((partial(contextvars.copy_context().run, function), future))
        return future

    def _work(self, inbox: "Queue[_Job]") -> None:
        while True:
            try:
                self._run(inbox, *inbox.get(timeout=_IDLE_FOR))
            except Empty:
                try:
                    self._idle.remove(inbox)
                except ValueError:  # a job is on its way
                    continue
                return

    def _run(
        self, inbox: "Queue[_Job]", function: Callable[[], Any], future: "Future[Any]"
    ) -> None:
        try:
            tell = partial(future.set_result, function())
        except BaseException as error:
            tell = partial(future.set_exception, error)
        self._idle.append(inbox)  # first: telling frees the slot, whose next holder needs a thread
        tell()
