"""Redis as one worker's requests use it: behind a breaker, with work left over for a thread.

A worker stops asking after 3 failures in 20 round trips, or when half of them took over half of the
time-out. After any failure a server keeps to its share of each cap for 3 s, so that the others can
report their slots first.
"""

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from guardrail._breaker.circuit import CLOSED, Circuit, CircuitRecord, Transition
from guardrail._breaker.cluster import ClusterBreakers
from guardrail._breaker.settings import Breaker
from guardrail._breaker.window import FAILED, SLOW, CountWindow, WindowRecord
from guardrail._cap.leases import Leases
from guardrail._rate_limit.in_redis import RedisRates
from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation
from guardrail._rules.settings import Settings
from guardrail._shared.store import Store
from guardrail.events import Event, StoreFailed, StoreRecovered

_WINDOW = 20  # round trips
_MOST_LEFT_OVER = 10_000
# After any trouble, Redis may lack other servers' leases until they too have found it again.
_SETTLES_IN = 3.0


class RedisStore:
    """While Redis fails, requests do not ask it. Whoever `wake` wakes calls `send_what_is_due`."""

    def __init__(
        self, settings: Settings, emit: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        self.connection = RedisConnection(
            str(settings.redis), str(settings.name), settings.secret, self._observe
        )
        self.rates = RedisRates(settings.clock)
        self.leases = Leases(self.connection.script.prefix, wake)
        self.breakers = ClusterBreakers(settings.clock or monotonic, self.is_usable, wake)
        self._emit, self._wake = emit, wake
        self._left_over = deque[Operation[Any]](maxlen=_MOST_LEFT_OVER)
        self._transitions = deque[Transition]()
        self._problem, self._settled_at, self._clean_in_a_row = "", 0.0, 0
        self._lock = threading.Lock()  # never held across I/O
        self._in_order = threading.RLock()  # so that no renewal follows its lease's release
        self._has_timed_out = False
        self._last_sent: threading.Event | None = None  # set once it is done
        self.round_trips = 0
        self.is_inherited = (
            False  # by a forked child, which must leave its sockets and leases alone
        )
        self._slow_from = self.connection.timeout / 2
        breaker = Breaker(
            error_count=3,
            slow_call_duration=self._slow_from,
            min_calls=_WINDOW // 2,
            window_calls=_WINDOW,
            open_for=1,
            probes=2,
        )
        window = CountWindow(WindowRecord(), memoryview(bytearray(_WINDOW)))
        self._circuit = Circuit(
            breaker, CircuitRecord(), window, self._transitions.append, Store().workers
        )

    def is_down(self) -> bool:
        return bool(self._circuit.record.state != CLOSED)

    def is_usable(self) -> bool:
        """After a time-out, requests leave it alone until a poll has had a reply."""
        return self._circuit.record.state == CLOSED and not (
            self._has_timed_out or self.is_inherited
        )

    def is_settled(self) -> bool:
        """Whether Redis can be trusted to know the slots of all servers."""
        return self.is_usable() and monotonic() >= self._settled_at

    def later(self, *operations: Operation[Any]) -> None:
        """Returns at once. They are sent once, when Redis is usable."""
        self._left_over.extend(operations)
        self._wake()

    def send_what_is_due(self) -> None:
        """Returns at once, so that no release waits for the reply to an earlier one."""
        with self._in_order:
            operations = self.leases.due() + self.breakers.due()
            while self._left_over and self.is_usable():
                operations.append(self._left_over.popleft())
            if operations:
                self._last_sent = threading.Event()
                self.connection.submit(operations, self._last_sent.set)

    def send_if_usable(self) -> None:
        """Blocks until all that was due has been sent."""
        if self.is_usable() and not self.connection.is_in_a_round_trip():
            self.send_what_is_due()
            if self._last_sent:
                self._last_sent.wait()

    def announce(self) -> None:
        """Reports outages. A listener may use Redis, so it must not run inside a round trip."""
        while self._transitions:
            self._announce(self._transitions.popleft())

    def _observe(self, error: str | None, seconds: float) -> None:
        self.round_trips += 1
        self._clean_in_a_row = 0 if error or seconds else self._clean_in_a_row + 1
        if self._clean_in_a_row > _WINDOW and self.is_usable():
            return  # the breaker's window holds nothing else
        self._has_timed_out = bool(error) and seconds > self._slow_from
        with self._lock:
            self._problem, now = error or self._problem, monotonic()
            if error or self.is_down():
                self._settled_at = now + _SETTLES_IN
                self.leases.renew_soon()
            if ticket := self._circuit.admit(now):
                slow = SLOW if seconds > self._slow_from else 0
                self._circuit.report(now, ticket, slow | (FAILED if error else 0))
        if self.is_down():
            self.leases.give_up_waiting()
        if self._transitions:
            self._wake()

    def _announce(self, transition: Transition) -> None:
        if transition.new == "closed":
            self._emit(StoreRecovered("redis"))
        elif transition.old == "closed":
            slow = f"it takes more than {self._slow_from * 1000:g} ms to answer"
            is_slow = transition.cause == "slow_call_rate"
            self._emit(StoreFailed("redis", slow if is_slow else self._problem))
