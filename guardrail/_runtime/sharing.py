"""Sharing a guard's state with the server's other workers: joining, failing, and trying again."""

import atexit
import importlib.util
import logging
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from guardrail._introspection import calling_module
from guardrail._reporter import log
from guardrail._runtime.live_rules import LiveRules
from guardrail._shared.discovery import Server
from guardrail._shared.processes import count_workers, supervisor
from guardrail._shared.store import Store
from guardrail.events import StoreFailed, StoreRecovered

if TYPE_CHECKING:
    from guardrail._shared.shared import SharedStore

_SIGNALS = {
    "header": "waits are read from the proxy's header",
    "socket": "waits are read from each socket's age",
    "backlog": "waits are read from the queue of connections",
    "loop_lag": "waits are read from the event loop's lag",
    "none": "waits in front of the app cannot be seen; to see them, set request_start_header",
}
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 1.0

_built = Counter[str]()
_joined = Counter[tuple[int, str]]()  # by process, as a forked child counts afresh
_sharing: "weakref.WeakSet[Sharing]" = weakref.WeakSet()


def next_label(name: str | None) -> str:
    """Returns the label of a guard that the user's code is building.

    Workers run the same code, so the order of construction tells like guards apart. That holds
    within a module only, since modules may be imported on demand.
    """
    kind = name or f"from {calling_module()}"
    _built[kind] += 1
    return f"{kind} #{_built[kind]}"


class Sharing:
    """One guard's place among a server's workers."""

    store: "SharedStore | None"  # while it shares
    _problem: Exception | None

    def __init__(self, rules: LiveRules, label: str) -> None:
        self._rules, self._label = rules, label
        self.after_fork()

    def after_fork(self) -> None:
        self.store = self._problem = None
        self._worker_count = 0  # of the server, if known: some may not have joined yet
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY
        self._changing = threading.Lock()

    def join(self, server: Server, label: str, read_signal: Callable[[], str]) -> None:
        """Joins on the first request from a real server. Other threads wait, so that they count.

        `label` serves for a guard that has none, because a framework built it on demand.
        """
        with self._changing:
            if self._rules.server:
                return
            identity = server.identity(self._label or label)
            _joined[os.getpid(), identity] += 1
            self._identity = f"{identity}-{_joined[os.getpid(), identity]}"
            problem = self._attach(server) if self._may_share(server) else None
            if not self.store:
                self._use(Store(), server)
            self._rules.server, event = server, self._note(problem)
        if event:
            self._rules.reporter.emit(event)
        signal = read_signal()
        if not self.store or self.store.is_first:  # one line for the server, not for each worker
            facts = {"address": server.address, "shared": bool(self.store), "signal": signal}
            message = f"{self._scope(server)}; {_SIGNALS[signal]}"
            log(logging.INFO, message, facts={"guardrail_event": "Started", **facts})

    def check(self) -> None:
        """Leaves a file that is no longer fit to share, and tries again after any failure."""
        with self._changing:
            if not (server := self._rules.server) or not (self.store or self._problem):
                return
            problem = self._problem
            if store := self.store:
                try:
                    store.check()
                    problem = store.trouble
                except OSError as error:
                    problem = error
                    self._fall_back(server)
            if problem and self._problem and time.monotonic() >= self._retry_at:
                problem = self._retry(server)
            event = self._note(problem)
        if event:
            self._rules.reporter.emit(event)

    def leave(self) -> None:
        """Stops sharing for good."""
        with self._changing:
            store, self.store, self._problem = self.store, None, None
            if store:
                store.close()

    def count_workers(self) -> None:
        self._worker_count = count_workers()

    def is_another_worker_free(self) -> bool:
        """Returns whether any single-threaded worker is outside a request, joined or not."""
        table = self._rules.store.workers.table
        busy: int = table.busy[: table.size].count(True)
        return busy < max(self._worker_count, len(table.taken()))

    def _may_share(self, server: Server) -> bool:
        settings = self._rules.settings
        # Without file locks it tries all the same, so that the log gives the true reason.
        can_be_told = server.listener or settings.name or not _has_file_locks()
        return bool(settings.share == "workers" and not settings.clock and can_be_told)

    def _attach(self, server: Server, is_retry: bool = False) -> Exception | None:
        if not _has_file_locks():
            self._retry_at = float("inf")
            return OSError("this platform has no fcntl, and so no file locks")
        try:
            from guardrail._shared.shared import SharedStore  # it needs fcntl

            self.store = SharedStore.join(self._identity, server.run_id(), supervisor(), is_retry)
            _sharing.add(self)
            self._use(self.store, server)
        except Exception as error:
            if self.store:
                self._fall_back(server)
            return error
        return self.store.trouble

    def _fall_back(self, server: Server) -> None:
        store, self.store = self.store, None
        assert store is not None
        try:
            self._use(Store(), server)
        finally:
            store.close()

    def _retry(self, server: Server) -> Exception | None:
        self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY)
        self._retry_at = time.monotonic() + self._retry_after
        if not (store := self.store):
            return self._attach(server, is_retry=True)
        try:
            store.share_private_records()
        except OSError as error:
            return error
        self._use(store, server)
        return store.trouble

    def _use(self, store: Store, server: Server) -> None:
        self._rules.use(store, server, self._rules.unshared_overrides())
        self.count_workers()

    def _note(self, problem: Exception | None) -> StoreFailed | StoreRecovered | None:
        """Returns any event, to be emitted once the lock is released."""
        before, self._problem = self._problem, problem
        if problem:
            return None if before else StoreFailed("workers", str(problem))
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY
        return StoreRecovered("workers") if before else None

    def _scope(self, server: Server) -> str:
        settings = self._rules.settings
        guard = f"guard {settings.name!r}" if settings.name else "this guard"
        if self.store:
            workers = f"on {server.address}" if server.listener else "with that name"
            return f"limits, breakers and counts of {guard} are shared by all workers {workers}"
        if settings.share == "workers" and not (server.listener or settings.name or self._problem):
            return f"{guard} counts per process, as the server's address is unknown; set name="
        return f"{guard} counts per process"


def _has_file_locks() -> bool:
    return importlib.util.find_spec("fcntl") is not None


@atexit.register
def _leave_all() -> None:
    if members := [each for each in _sharing if each.store]:
        from guardrail._shared.folder import sweep  # it needs fcntl

        for member in members:
            member.leave()
        sweep()
