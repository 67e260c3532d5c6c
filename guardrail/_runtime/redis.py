"""Redis as one worker uses it: behind a breaker, with a thread for all that no request waits for.

That thread also makes the breaker's probes, so no request pays for finding out that Redis is back.
It is not the housekeeper's, whose waiters would starve behind a Redis that hangs.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from guardrail._config.breaker import Breaker
from guardrail._policies.breaker.circuit import CLOSED, Change, Circuit, CircuitRecord
from guardrail._policies.breaker.window import FAILED, SLOW, CountWindow, WindowRecord
from guardrail._policies.rate_limit.check import Charge, Standing
from guardrail._runtime.runtime import Gate
from guardrail.cluster._broadcasts import Follower, read_log
from guardrail.cluster._connection import Link
from guardrail.cluster._rates import Receipt, RedisRates
from guardrail.events import StoreFailed, StoreRecovered
from guardrail.snapshot import RedisNotice

T = TypeVar("T")

_POLL_EVERY = 0.25
_MOST_REFUNDS = 10_000
_WINDOW = 20
_remotes: "weakref.WeakSet[RedisRemote]" = weakref.WeakSet()


class RedisRemote:
    def __init__(self, gate: Gate) -> None:
        self._gate, self._follower = gate, Follower(gate)
        self._start_afresh()
        _remotes.add(self)

    def _start_afresh(self) -> None:
        """At first, and in a forked child: its parent's sockets, locks and thread are not its."""
        settings = self._gate.settings
        self._link = Link(str(settings.redis), str(settings.name))
        self._rates = RedisRates(self._link, settings)
        self._refunds = deque[Receipt](maxlen=_MOST_REFUNDS)
        self._changes = deque[Change]()
        self._problem = ""
        self._lock = threading.Lock()  # never held across I/O
        self._wake: threading.Event | None = None
        self._next_poll = 0.0
        self._slow_after = self._link.timeout / 2
        breaker = Breaker(
            error_count=3,
            slow_call_duration=self._slow_after,
            min_calls=_WINDOW // 2,
            window_calls=_WINDOW,
            open_for=1,
            probes=2,
        )
        window = CountWindow(WindowRecord(), memoryview(bytearray(_WINDOW)))
        self._circuit = Circuit(
            breaker, CircuitRecord(), window, None, 0, None, self._changes.append
        )

    def is_usable(self) -> bool:
        return bool(self._circuit.record.state == CLOSED)

    def charge(self, charges: Sequence[Charge], may_wait: bool) -> tuple[Standing, Receipt] | None:
        # It may have failed while this request waited for a thread.
        if not self.is_usable():
            return None
        return self._call(partial(self._rates.charge, charges, may_wait))

    def refund(self, receipt: Receipt) -> None:
        self._refunds.append(receipt)
        if self._wake:
            self._wake.set()

    def start(self) -> None:
        """Starts the thread, unless it runs. Only the housekeeper calls it."""
        if not self._wake:
            wake = threading.Event()  # made now, so that it is gevent's own if gevent is in use
            arguments = weakref.ref(self), wake
            threading.Thread(
                target=_run, args=arguments, name="guardrail redis", daemon=True
            ).start()
            self._wake = wake

    def catch_up(self) -> None:
        """Returns once this host has applied all that was broadcast."""
        with suppress(OSError):  # the thread will see to it
            log = read_log(self._link, self._follower.applied())
            while not self._follower.follow(log):
                time.sleep(0.005)

    def _tend(self) -> None:
        try:
            if time.monotonic() >= self._next_poll:
                self._next_poll = time.monotonic() + _POLL_EVERY
                if log := self._call(partial(read_log, self._link, self._follower.applied())):
                    self._follower.follow(log)
                store = self._gate.ledger.store  # each time, as the worker may have changed stores
                store.record(RedisNotice, str(store.crew.row)).down = not self.is_usable()
            while self._refunds and self.is_usable() and time.monotonic() < self._next_poll:
                self._call(partial(self._rates.refund, self._refunds.popleft()))
        except Exception as error:
            self._gate.reporter.once("a background task for Redis failed", error)

    def _call(self, operation: Callable[[], T]) -> T | None:
        """None if the breaker is open, or the operation fails."""
        with self._lock:
            ticket = self._circuit.admit(started := time.monotonic())
        if ticket is None:
            return None
        try:
            result = operation()
        except Exception as error:
            result, verdict, self._problem = None, FAILED, str(error)
        else:
            verdict = SLOW if time.monotonic() - started > self._slow_after else 0
        with self._lock:
            self._circuit.report(time.monotonic(), ticket, verdict)
            changes = list(self._changes)
            self._changes.clear()
        for change in changes:
            self._announce(change)
        return result

    def _announce(self, change: Change) -> None:
        if change.new == "closed":
            self._gate.reporter.emit(StoreRecovered("redis"))
        elif change.old == "closed":
            slow = f"it takes more than {self._slow_after * 1000:g} ms to answer"
            problem = slow if change.cause == "slow_call_rate" else self._problem
            self._gate.reporter.emit(StoreFailed("redis", problem))


def _run(remote: "weakref.ref[RedisRemote]", wake: threading.Event) -> None:
    """Ends when the guard is gone."""
    while alive := remote():
        wake.clear()
        alive._tend()
        pause = alive._next_poll - time.monotonic()
        del alive
        wake.wait(pause)


def _after_fork() -> None:
    for remote in list(_remotes):
        remote._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
