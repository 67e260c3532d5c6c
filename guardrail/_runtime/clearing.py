"""Forgetting all that guards and dependencies have counted, between tests."""

import gc
import logging
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation
from guardrail._reporter import log
from guardrail._runtime.forks import instances_of
from guardrail._runtime.runtime import Runtime
from guardrail._runtime.summaries import GONE_AFTER, read_servers

_THREADS_END_WITHIN = 5.0


class _Dependency(Protocol):
    def reset(self) -> None: ...


dependencies: "weakref.WeakSet[_Dependency]" = weakref.WeakSet()
# The Redis URLs and names that the latest `clear_everything` stands for, if there has been one.
_cleared: set[tuple[str, str]] | None = None


def clear_everything() -> None:
    """Clears every guard and every dependency of this process."""
    global _cleared
    if any(map(_is_real, instances_of(Runtime))):
        gc.collect()  # it may be left over from a test of a server
    clear(runtimes := instances_of(Runtime))
    _cleared = _places(runtimes)
    for dependency in list(dependencies):
        dependency.reset()


def catch_up(runtime: Runtime) -> None:
    """Clears the keys of a guard that was built after `clear_everything`, as by an app factory."""
    if _cleared is not None and (new := _places([runtime]) - _cleared):
        _cleared.update(new)
        with suppress(RuntimeError):  # a real server counts there
            clear([runtime])


def clear(runtimes: Sequence[Runtime]) -> None:
    """Raises RuntimeError, and then clears nothing, if real clients' counts would be lost."""
    if any(map(_is_real, runtimes)):
        raise RuntimeError(
            "clearing is for tests, and this guard is on a real server; "
            "use guard.reset(route), or a named limit's reset(key)"
        )
    connections = [RedisConnection(url, name) for url, name in _places(runtimes)]
    try:
        reachable = [each for each in connections if _may_clear(each)]
        with ExitStack() as restarts:
            for runtime in runtimes:
                restarts.callback(runtime.start_afresh)
                _end_redis_client(runtime)
            for connection in reachable:
                _delete_keys(connection)
    finally:
        for connection in connections:
            connection.close()


def _places(runtimes: Sequence[Runtime]) -> set[tuple[str, str]]:
    return {(str(x.settings.redis), str(x.settings.name)) for x in runtimes if x.redis}


def _is_real(runtime: Runtime) -> bool:
    return bool(runtime.server or runtime.sharing.is_a_member)


def _may_clear(connection: RedisConnection) -> bool:
    """Returns whether Redis answers. Raises RuntimeError if a real server counts there."""
    try:
        servers = connection.__enter__().call(read_servers())
    except OSError as error:  # the guard then counts alone, as in tests that have no Redis
        log(logging.WARNING, f"the counts in Redis could not be cleared: {error}")
        return False
    for server in servers:
        summary = server.summary
        if server.silent_for < GONE_AFTER and summary and summary.snapshot.address:
            raise RuntimeError(
                f"clearing is for tests, and a real server on {summary.host} counts under this "
                "guard's name in its Redis; give the tests another name, or another Redis"
            )
    return True


def _end_redis_client(runtime: Runtime) -> None:
    """Waits for its threads, which might else bring back an override or a breaker's state."""
    if not runtime.redis:
        return
    store, client = runtime.redis.store, weakref.ref(runtime.redis)
    runtime.use_redis(None)
    give_up = time.monotonic() + _THREADS_END_WITHIN
    while client() and time.monotonic() < give_up:
        time.sleep(0.001)
    store.send_if_usable()
    store.connection.close()


def _delete_keys(connection: RedisConnection) -> None:
    cursor, pattern = "0", f"{connection.script.prefix}*"
    while (cursor := connection.call(Operation(["clearing.delete", pattern, cursor], []))) != "0":
        pass
