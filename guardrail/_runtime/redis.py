"""Redis as one worker uses it: behind a breaker, with a thread for all that no request waits for.

That thread also makes the breaker's probes, so no request pays for finding out that Redis is back.
It is not the guard's background thread, whose waiters would starve behind a Redis that hangs.
"""

import json
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from guardrail._config.breaker import Breaker
from guardrail._policies.breaker.circuit import CLOSED, Circuit, CircuitRecord, Transition
from guardrail._policies.breaker.window import CountWindow, WindowRecord
from guardrail._policies.rate_limit.check import Left, RateCheck, RateDecision
from guardrail._runtime.broadcasts import BroadcastFollower
from guardrail._state.counters import FAILURE, SUCCESS
from guardrail._state.store import Store
from guardrail.cluster._broadcasts import read_log
from guardrail.cluster._connection import RedisConnection
from guardrail.cluster._rates import Receipt, RedisRates
from guardrail.events import StoreFailed, StoreRecovered

if TYPE_CHECKING:
    from guardrail._runtime.runtime import Runtime

T = TypeVar("T")

_POLL_EVERY = 0.25
_DESCRIBE_EVERY = 60.0  # as Redis may have been flushed
_MOST_REFUNDS = 10_000
_WINDOW = 20


class RedisClient:
    """Rate limits and overrides across hosts. While Redis fails, requests do not ask it."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._follower = runtime, BroadcastFollower(runtime)
        self.after_fork()

    def after_fork(self) -> None:
        """Starts afresh, with no connection and no thread."""
        settings = self._runtime.settings
        self._connection = RedisConnection(str(settings.redis), str(settings.name))
        self._rates = RedisRates(self._connection, settings)
        self._refunds = deque[Receipt](maxlen=_MOST_REFUNDS)
        self._transitions = deque[Transition]()
        self._problem = ""
        self._lock = threading.Lock()  # never held across I/O
        self._wake: threading.Event | None = None
        self._next_poll = self._describe_at = 0.0
        self._description = ""
        breaker = Breaker(
            error_count=3,
            slow_call_duration=self._connection.timeout / 2,
            min_calls=_WINDOW // 2,
            window_calls=_WINDOW,
            open_for=1,
            probes=2,
        )
        window = CountWindow(WindowRecord(), memoryview(bytearray(_WINDOW)))
        self._circuit = Circuit(
            breaker, CircuitRecord(), window, self._transitions.append, Store().workers
        )

    def is_usable(self) -> bool:
        return bool(self._circuit.record.state == CLOSED)

    def spend(
        self, check: RateCheck, may_wait: bool, is_charge: bool
    ) -> tuple[RateDecision, object] | None:
        # It may have failed while this request waited for a thread.
        if not self.is_usable():
            return None
        return self._call(partial(self._rates.spend, check, may_wait, is_charge))

    def refund(self, receipts: Sequence[Receipt]) -> None:
        self._refunds.extend(receipts)
        if self._wake:
            self._wake.set()

    def refund_now(self, receipts: Sequence[Receipt]) -> None:
        for receipt in receipts if self.is_usable() else ():
            self._call(partial(self._rates.refund, receipt))

    def left(self, check: RateCheck) -> list[Left] | None:
        return self._call(partial(self._rates.left, check))

    def reset(self, check: RateCheck) -> None:
        self._call(partial(self._rates.reset, check))

    def describe(self, limits: object) -> None:
        """Keeps that description of the rate limits in Redis."""
        self._description, self._describe_at = json.dumps(limits), 0.0

    def start(self) -> None:
        """Starts the thread, unless it runs. Only the background thread calls it."""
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
            log = read_log(self._connection, self._follower.applied())
            while not self._follower.follow(log):
                time.sleep(0.005)

    def _tend(self) -> None:
        try:
            if time.monotonic() >= self._next_poll:
                self._next_poll = time.monotonic() + _POLL_EVERY
                if log := self._call(partial(read_log, self._connection, self._follower.applied())):
                    self._follower.follow(log)
                self._runtime.state.status.redis_down = not self.is_usable()
            if self._description and time.monotonic() >= self._describe_at and self.is_usable():
                self._describe_at = time.monotonic() + _DESCRIBE_EVERY
                self._call(
                    partial(self._connection.run, "descriptions", ["limits"], self._description)
                )
            while self._refunds and self.is_usable() and time.monotonic() < self._next_poll:
                self._call(partial(self._rates.refund, self._refunds.popleft()))
        except Exception as error:
            self._runtime.reporter.once("a background task for Redis failed", error)

    def _call(self, operation: Callable[[], T]) -> T | None:
        """The operation's result, or None if the breaker is open or the operation fails."""
        with self._lock:
            ticket = self._circuit.admit(started := time.monotonic())
        if ticket is None:
            return None
        try:
            result, outcome = operation(), SUCCESS
        except Exception as error:
            result, outcome, self._problem = None, FAILURE, str(error)
        with self._lock:
            self._circuit.report(now := time.monotonic(), ticket, outcome, now - started)
            transitions = list(self._transitions)
            self._transitions.clear()
        for transition in transitions:
            self._announce(transition)
        return result

    def _announce(self, transition: Transition) -> None:
        if transition.new == "closed":
            self._runtime.reporter.emit(StoreRecovered("redis"))
        elif transition.old == "closed":
            milliseconds = (self._circuit.config.slow_call_duration or 0) * 1000
            slow = f"it takes more than {milliseconds:g} ms to answer"
            problem = slow if transition.cause == "slow_call_rate" else self._problem
            self._runtime.reporter.emit(StoreFailed("redis", problem))


def _run(client: "weakref.ref[RedisClient]", wake: threading.Event) -> None:
    """Ends when the guard is gone."""
    while alive := client():
        wake.clear()
        alive._tend()
        pause = alive._next_poll - time.monotonic()
        del alive
        wake.wait(pause)
