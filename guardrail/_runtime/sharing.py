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

from guardrail._introspection import calling_module, is_running_tests
from guardrail._reporter import log
from guardrail._runtime.live_rules import LiveRules
from guardrail._runtime.task_workers import announce_to_tasks, identity_of_tasks, task_membership
from guardrail._shared.discovery import Membership, Server
from guardrail._shared.processes import count_workers, is_a_worker, supervisor
from guardrail._shared.store import Store
from guardrail.events import Event, StoreFailed, StoreRecovered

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
    _member: Membership | None  # once it has tried to
    _problem: Exception | None

    def __init__(self, rules: LiveRules, label: str) -> None:
        self._rules, self._label, self._built_in = rules, label, os.getpid()
        self.after_fork()

    def after_fork(self) -> None:
        self.store = self._problem = self._member = None
        self.has_decided = False  # whether to share as a task worker
        self._worker_count = 0  # of the server, if known: some may not have joined yet
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY
        self._changing = threading.Lock()

    @property
    def is_a_member(self) -> bool:
        return self._member is not None

    def join(self, server: Server, label: str, read_signal: Callable[[], str]) -> None:
        """Joins on the first request from a real server. Other threads wait, so that they count.

        `label` serves for a guard that has none, because a framework built it on demand.
        """
        with self._changing:
            if self._rules.server:
                return
            identity = server.identity(self._label or label)
            _joined[os.getpid(), identity] += 1
            identity = f"{identity}-{_joined[os.getpid(), identity]}"
            of_tasks = identity_of_tasks(self._label) if self._rules.settings.name else ""
            member = Membership(identity, server.run_id(), supervisor(), False, of_tasks)
            problem = self._move(member if self._may_share(server) else None, server)
            self._rules.server, event = server, self._note(problem)
        self._emit(event)
        signal = read_signal()
        if not self.store or self.store.is_first:  # one line for the server, not for each worker
            facts = {"address": server.address, "shared": bool(self.store), "signal": signal}
            message = f"{self._scope(server)}; {_SIGNALS[signal]}"
            log(logging.INFO, message, facts={"guardrail_event": "Started", **facts})

    def join_as_a_task_worker(self) -> None:
        """Shares with the host's others of the guard's name, in a process that serves nothing."""
        rules, settings, event = self._rules, self._rules.settings, None
        is_forked = os.getpid() != self._built_in
        with self._changing:
            if self.has_decided:
                return
            is_alone = settings.share != "workers" or settings.clock or is_running_tests()
            is_wanted = not (is_alone or settings.redis or rules.apps())
            if is_wanted and settings.name and _has_file_locks():
                # A queue that forks for each job must find the counts that the last one left.
                self._parent = os.getppid() if is_forked else 0
                event = self._note(self._move(task_membership(self._label, self._parent), None))
            self.has_decided = True
        self._emit(event)
        if is_wanted and not settings.name and (is_forked or is_a_worker()):
            rules.reporter.once(
                "this process serves no requests, so its limits count apart from all others'; "
                "give the guard a name, or Redis"
            )

    def follow_server(self) -> None:
        """Moves a task worker to a server that has started, and away from one that has ended."""
        with self._changing:
            member, store = self._member, self.store
            if not (member and member.is_a_task_worker):
                return
            if store and store.identity != identity_of_tasks(self._label) and store.has_a_server():
                return
            if (found := task_membership(self._label, self._parent)) == member:
                return
            event = self._note(self._move(found, None))
        self._emit(event)

    def check(self) -> None:
        """Leaves a file that is no longer fit to share, and tries again after any failure."""
        with self._changing:
            if not (self.store or self._problem):
                return
            problem, server = self._problem, self._rules.server
            if store := self.store:
                try:
                    store.check()
                    problem = store.trouble
                except OSError as error:
                    problem = error
                    self._use(None, server)
            if problem and self._problem and time.monotonic() >= self._retry_at:
                problem = self._retry(server)
            event = self._note(problem)
        self._emit(event)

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
        return busy < max(self._worker_count, len(table.serving()))

    def _may_share(self, server: Server) -> bool:
        settings = self._rules.settings
        # Without file locks it tries all the same, so that the log gives the true reason.
        can_be_told = server.listener or settings.name or not _has_file_locks()
        return bool(settings.share == "workers" and not settings.clock and can_be_told)

    def _move(self, member: Membership | None, server: Server | None) -> Exception | None:
        self._member, before = member, self.store
        problem = self._attach(server) if member else None
        if self.store is before:
            self._use(None, server)
        return problem

    def _attach(self, server: Server | None, is_retry: bool = False) -> Exception | None:
        if not _has_file_locks():
            self._retry_at = float("inf")
            return OSError("this platform has no fcntl, and so no file locks")
        store = None
        try:
            from guardrail._shared.shared import SharedStore  # it needs fcntl

            assert self._member
            store = SharedStore.join(*self._member, is_retry=is_retry, earlier=self._rules.store)
            _sharing.add(self)
            self._use(store, server)
            if server and self._member.identity_of_tasks:
                announce_to_tasks(store, self._label)
        except Exception as error:
            if store:
                self._use(None, server)
            return error
        return store.trouble

    def _retry(self, server: Server | None) -> Exception | None:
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

    def _use(self, store: "SharedStore | None", server: Server | None) -> None:
        """Moves the rules to that store, or to a private one, and leaves any other."""
        rules, before, self.store = self._rules, self.store, store
        try:
            rules.use(store or Store(rules.store), server, rules.unshared_overrides())
        finally:
            if before and before is not store:
                before.close()
        self.count_workers()

    def _emit(self, event: Event | None) -> None:
        if event:
            self._rules.reporter.emit(event)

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
