"""The threads that do, for one worker, all that no request waits for in Redis.

They also find out that Redis is back, so no request pays for that. The guard's background thread
does none of it, as its waiters would starve behind a Redis that hangs.

Hosted plans bill each call. So a worker polls only when its channel has news, when its server has
a summary or a heartbeat to send, and during and just after trouble.
"""

import atexit
import json
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from guardrail._redis.script import Operation
from guardrail._runtime.broadcast_log import Log, read_log
from guardrail._runtime.broadcasts import BroadcastFollower
from guardrail._runtime.live_rules import LiveRules
from guardrail._runtime.redis_store import RedisStore
from guardrail._runtime.summaries import HEARTBEAT_EVERY, Publisher
from guardrail._shared.status import hold_off

_POLL_EVERY = 0.25  # at most
_POLL_WITHOUT_CHANNELS_EVERY = 2.0
_LONGEST_BACKOFF = 60.0  # between attempts to subscribe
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
        self._has_news, self._sentinels_asked_after = True, -1
        self._under_way: tuple[Operation[Log], Operation[list[str]]] | None = None  # a poll

    def describe(self, limits: object) -> None:
        """Keeps that description of the rate limits in Redis."""
        self._description, self._describe_at = json.dumps(limits), 0.0
        self._has_news = True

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
            if self._under_way and self._under_way[1].is_done:
                self._follow(*self._under_way)
            self.store.breakers.follow()
            if (now := time.monotonic()) >= self._poll_at:
                self._poll_at = now + _POLL_EVERY
                self._follow_sentinels(now)
                if not self._under_way:
                    self._poll()
            self._rules.context.status.redis_down = self.store.is_down()
            self.store.announce()
            if self._has_polled:
                self._start_thread("guardrail news", _keep_listening)
        except Exception as error:
            self._rules.reporter.once("a background task for Redis failed", error)

    def _follow_sentinels(self, now: float) -> None:
        if now >= self._ask_sentinels_at and self._sentinels_asked_after != self.store.round_trips:
            self._ask_sentinels_at = now + _ASK_SENTINELS_EVERY
            self._sentinels_asked_after = self.store.round_trips
            self.store.connection.follow_sentinels()

    def _poll(self) -> None:
        """Starts a poll, if there is a reason to."""
        store, now = self.store, time.monotonic()
        is_settled, has_news, self._has_news = store.is_settled(), self._has_news, False
        silence = HEARTBEAT_EVERY if store.leases.is_listening else _POLL_WITHOUT_CHANNELS_EVERY
        silence = silence if is_settled and not has_news else 0.0
        others = self._publisher.due(is_settled, silence, store.leases.channel)
        if not others:
            return
        if self._description and now >= self._describe_at and store.is_usable():
            self._describe_at = now + _DESCRIBE_EVERY
            others.append(Operation(["fleet.descriptions", self._description], ["limits"]))
        holdoffs = Operation[list[str]](["fleet.holdoffs"], ["holdoffs"])
        self._under_way = read_log(self._follower.applied()), holdoffs
        store.connection.submit(
            [*others, store.breakers.read(), *self._under_way], self._signal.set
        )

    def _follow(self, log: Operation[Log], holdoffs: Operation[list[str]]) -> None:
        rules, self._under_way = self._rules, None
        if not (log.result and self._follower.follow(log.result)):
            self._has_news = True
        found = [*(holdoffs.result or ())]
        for dependency, seconds in zip(found[::2], found[1::2], strict=True):
            hold_off(rules.store, dependency, rules.clock() + float(seconds))
        self.store.breakers.follow()
        self._has_polled |= not log.error

    def _hear(self, message: list[Any] | None) -> None:
        """Acts on a message. None means that the subscription has ended."""
        leases = self.store.leases
        if message and message[:2] == ["message", leases.channel]:
            leases.hear(message[2])
            return
        if not message or message[0] == "subscribe":  # Redis may have restarted in between
            leases.is_listening = bool(message)
            leases.renew_soon()
        self._has_news = True
        self._signal.set()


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
        began = time.monotonic()
        alive._update()
        signal, due_at, leases_at = alive._signal, alive._poll_at, alive.store.leases.due_at()
        del alive
        if leases_at > began:  # or else a renewal has failed, and the next tick is soon enough
            due_at = min(due_at, leases_at)
        signal.wait(due_at - time.monotonic())


def _keep_listening(client: "weakref.ref[RedisClient]") -> None:
    """Hears the fleet's news, and which of this worker's waiters have been given a slot."""
    backoff = _POLL_EVERY
    while alive := client():
        store, log = alive.store, alive._rules.reporter.once
        channels = store.leases.channel, f"{store.connection.script.prefix}news"
        messages = store.connection.listen(channels, _POLL_EVERY) if store.is_usable() else None
        del alive, store
        try:
            for message in messages or ():
                if not (alive := client()):
                    return
                if message:
                    alive._hear(message)
                    backoff = _POLL_EVERY
                del alive
        except PermissionError as error:
            log(
                "Redis allows this user no channels, so overrides and free slots arrive late; "
                f"add `&guardrail:* +subscribe +publish` to its ACL: {error}"
            )
            backoff = _LONGEST_BACKOFF
        except OSError:
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
        if (alive := client()) and alive.store.leases.is_listening:
            alive._hear(None)
        del alive, log
        time.sleep(backoff if messages else _POLL_EVERY)


@atexit.register
def _release_leases() -> None:
    """Or the last ones of a recycled worker would be taken until they expire."""
    for client in list(_started):
        if client._threads:
            client.store.send_if_usable()
