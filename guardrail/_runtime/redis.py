"""The threads that do, for one worker, all that no request waits for in Redis.

They also find out that Redis is back, so no request pays for that. The guard's background thread
does none of it, as its waiters would starve behind a Redis that hangs.
"""

import atexit
import json
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from guardrail._redis.script import Operation
from guardrail._runtime.broadcast_log import read_log
from guardrail._runtime.broadcasts import BroadcastFollower
from guardrail._runtime.live_rules import LiveRules
from guardrail._runtime.redis_store import RedisStore
from guardrail._runtime.summaries import Publisher
from guardrail._shared.status import Holdoff

_POLL_EVERY = 0.25
_ASK_SENTINELS_EVERY = 1.0
_FIRST_POLL_WITHIN = 2.0
_DESCRIBE_EVERY = 60.0  # as Redis may have been flushed

_started: "weakref.WeakSet[RedisClient]" = weakref.WeakSet()


class RedisClient:
    """Sends what the store has left over, follows overrides, and tells the other servers."""

    def __init__(self, rules: LiveRules) -> None:
        self._rules, self._follower = rules, BroadcastFollower(rules)
        self._begin()

    def after_fork(self) -> None:
        """Starts afresh, with no connection and no thread."""
        self.store.is_inherited = True
        self._begin()

    def _begin(self) -> None:
        rules = self._rules
        self._signal = signal = _Signal()
        self.store = rules.redis_store = RedisStore(rules.settings, rules.reporter.emit, signal.set)
        self._publisher, self._threads = Publisher(rules), set[str]()
        self._poll_at = self._ask_sentinels_at = self._describe_at = 0.0
        self._description, self._has_polled, self._first_poll_by = "", False, 0.0

    def describe(self, limits: object) -> None:
        """Keeps that description of the rate limits in Redis."""
        self._description, self._describe_at = json.dumps(limits), 0.0

    def start(self) -> None:
        """Starts the thread, unless it runs. Only the background thread calls it."""
        _started.add(self)
        self._start_thread("guardrail redis", _keep_updating)

    def catch_up(self) -> None:
        """Returns once this server has applied all that was broadcast."""
        with suppress(OSError):  # the thread will see to it
            log = self.store.connection.call(read_log(self._follower.applied()))
            while not self._follower.follow(log):
                time.sleep(0.005)

    def wait_for_first_poll(self) -> None:
        """Waits briefly for news of the fleet, since a script may make only one call."""
        self._first_poll_by = self._first_poll_by or time.monotonic() + _FIRST_POLL_WITHIN
        connection = self.store.connection
        while (
            not (self._has_polled or connection.has_failed)
            and time.monotonic() < self._first_poll_by
        ):
            time.sleep(0.001)

    def _start_thread(self, name: str, run: Callable[["weakref.ref[RedisClient]"], None]) -> None:
        if name not in self._threads:
            threading.Thread(target=run, args=[weakref.ref(self)], name=name, daemon=True).start()
            self._threads.add(name)

    def _update(self) -> None:
        try:
            self.store.send_what_is_due()
            if time.monotonic() >= self._poll_at:
                self._poll_at = time.monotonic() + _POLL_EVERY
                self._poll()
            self._rules.context.status.redis_down = self.store.is_down()
            self.store.announce()
            if self.store.leases.has_waited:
                self._start_thread("guardrail waiters", _keep_listening)
        except Exception as error:
            self._rules.reporter.once("a background task for Redis failed", error)

    def _poll(self) -> None:
        rules, connection, now = self._rules, self.store.connection, time.monotonic()
        if now >= self._ask_sentinels_at:
            self._ask_sentinels_at = now + _ASK_SENTINELS_EVERY
            connection.follow_sentinels()
        log = read_log(self._follower.applied())
        holdoffs = Operation[list[str]](["fleet.holdoffs"], ["holdoffs"])
        others = self._publisher.due(self.store.is_settled())
        if self._description and now >= self._describe_at and self.store.is_usable():
            self._describe_at = now + _DESCRIBE_EVERY
            others.append(Operation(["fleet.descriptions", self._description], ["limits"]))
        connection.run(log, holdoffs, *others)
        if log.result:
            self._follower.follow(log.result)
        found = [*(holdoffs.result or ())]
        for dependency, seconds in zip(found[::2], found[1::2], strict=True):
            rules.store.record(Holdoff, dependency).extend(rules.clock() + float(seconds))
        self._has_polled |= not log.error


class _Signal:
    """Wakes one thread. Unlike an Event, the collector may set it wherever that thread stands."""

    _lock: "threading.Lock | None" = None

    def set(self) -> None:
        with suppress(RuntimeError):  # it is set already
            if self._lock:
                self._lock.release()

    def wait(self, seconds: float) -> None:
        self._lock = self._lock or threading.Lock()  # made now, so that it is gevent's if need be
        self._lock.acquire(timeout=max(0.0, seconds))


def _keep_updating(client: "weakref.ref[RedisClient]") -> None:
    """Runs until the guard is gone, which is why it holds the guard only while at work."""
    while alive := client():
        alive._update()
        signal, seconds = alive._signal, alive._poll_at - time.monotonic()
        del alive
        signal.wait(seconds)


def _keep_listening(client: "weakref.ref[RedisClient]") -> None:
    """Hears which of this worker's waiters have been given a slot."""
    while alive := client():
        leases = weakref.ref(alive.store.leases)
        messages = alive.store.connection.listen(alive.store.leases.channel, _POLL_EVERY)
        del alive
        with suppress(Exception):  # renewals tell the same, a second later
            for message in messages:
                if not leases():
                    break
                if message:
                    leases().hear(message)  # type: ignore[union-attr]
        time.sleep(_POLL_EVERY)


@atexit.register
def _release_leases() -> None:
    """Or the last ones of a recycled worker would be taken until they expire."""
    for client in list(_started):
        if client._threads:
            client.store.send_if_usable()
