"""A guard's membership of a server: joining the shared store, losing it, forking, and leaving."""

import atexit
import importlib.util
import logging
import os
import sys
import threading
import time
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

from guardrail._reporter import log
from guardrail._runtime.overrides import Override
from guardrail._runtime.runtime import Gate
from guardrail._state.discovery import Server
from guardrail._state.processes import count_workers, supervisor
from guardrail._state.store import Store
from guardrail.events import StoreFailed, StoreRecovered

if TYPE_CHECKING:
    from guardrail._state.shared import SharedStore

_SIGNALS = {
    "header": "waits are read from the proxy's header",
    "socket": "waits are read from each socket's age",
    "loop_lag": "waits are read from the event loop's lag",
    "none": "waits in front of the app cannot be seen; to see them, set request_start_header",
}

_FIRST_RETRY, _LONGEST_RETRY = 0.1, 1.0

_built = Counter[str]()
_joined = Counter[str]()
_members: "weakref.WeakSet[Membership]" = weakref.WeakSet()


class Membership:
    server: Server | None  # once it has joined one
    shared: "SharedStore | None"
    _problem: Exception | None
    _changing: threading.Lock

    def __init__(self, gate: Gate, made_by_framework: bool) -> None:
        self._gate = gate
        # Workers run the same code, so the order of construction tells like guards apart.
        # A framework that builds middleware on demand has no such order: `join` gets a label.
        self._label = gate.settings.name or ""
        if not made_by_framework:
            kind = self._label or f"from {_calling_module()}"
            _built[kind] += 1
            self._label = f"{kind} #{_built[kind]}"
        self.signal = "none"
        self._start_apart()
        _members.add(self)

    def join(self, server: Server, label: str, signal: str) -> None:
        """On the first request from a real server. Other threads wait, so that they count too."""
        with self._changing:
            if self.server:
                return
            identity = server.identity(self._label or label)
            _joined[identity] += 1
            self._identity = f"{identity}-{_joined[identity]}"
            self.signal = signal
            problem = self._attach(server) if self._may_share(server) else None
            if not self.shared:
                self._use(Store(), server)
            self.server, news = server, self._note(problem)
        if news:
            self._gate.reporter.emit(news)
        if not self.shared or self.shared.is_first:  # one line for the server, not for each worker
            log(logging.INFO, f"{self._scope(server)}; {_SIGNALS[signal]}")

    def check(self) -> None:
        """Leaves a file that is no longer fit to share, and tries again after any failure."""
        with self._changing:
            if not (server := self.server) or not (self.shared or self._problem):
                return
            problem = self._problem
            if shared := self.shared:
                try:
                    shared.check()
                    problem = shared.trouble
                except OSError as error:
                    problem = error
                    self._fall_back(server)
            if problem and self._problem and time.monotonic() >= self._retry_at:
                problem = self._retry(server)
            news = self._note(problem)
        if news:
            self._gate.reporter.emit(news)

    def note_signal(self, signal: str) -> None:
        self.signal = signal
        self._gate.notice.signal = signal.encode()

    def leave(self) -> None:
        """For good."""
        with self._changing:
            shared, self.shared, self._problem = self.shared, None, None
            if shared:
                shared.close()

    def _start_apart(self) -> None:
        self.server = self.shared = self._problem = None
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY
        self._changing = threading.Lock()

    def _may_share(self, server: Server) -> bool:
        settings = self._gate.settings
        # Without file locks it tries all the same, so that the log gives the true reason.
        can_be_told = server.listener or settings.name or not _has_file_locks()
        return bool(settings.share == "workers" and not settings.clock and can_be_told)

    def _attach(self, server: Server, is_retry: bool = False) -> Exception | None:
        if not _has_file_locks():
            self._retry_at = float("inf")
            return OSError("this platform has no fcntl, and so no file locks")
        try:
            from guardrail._state.shared import SharedStore  # it needs fcntl

            shared = SharedStore.join(self._identity, server.run_id(), supervisor(), is_retry)
        except Exception as error:
            return error
        self.shared = shared
        try:
            self._use(shared, server)
        except Exception as error:
            self._fall_back(server)
            return error
        return shared.trouble

    def _fall_back(self, server: Server) -> None:
        shared, self.shared = self.shared, None
        assert shared is not None
        try:
            self._use(Store(), server)
        finally:
            shared.close()

    def _retry(self, server: Server) -> Exception | None:
        self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY)
        self._retry_at = time.monotonic() + self._retry_after
        if not (shared := self.shared):
            return self._attach(server, is_retry=True)
        try:
            shared.share_private_records()
        except OSError as error:
            return error
        self._use(shared, server)
        return shared.trouble

    def _use(self, store: Store, server: Server) -> None:
        gate = self._gate
        gate.use(store, server, self._made_before_joining())
        gate.ledger.workers = count_workers()
        self.note_signal(self.signal)

    def _made_before_joining(self) -> list[Override]:
        return [] if self.server else self._gate.overrides.active(self._gate.clock())

    def _note(self, problem: Exception | None) -> StoreFailed | StoreRecovered | None:
        """Returns the news, to be told once the lock is released."""
        before, self._problem = self._problem, problem
        if problem:
            return None if before else StoreFailed("workers", str(problem))
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY
        return StoreRecovered("workers") if before else None

    def _scope(self, server: Server) -> str:
        name = self._gate.settings.name
        guard = f"guard {name!r}" if name else "this guard"
        if self.shared:
            return (
                f"limits, breakers and counts of {guard} are shared by all workers "
                f"{f'on {server.address}' if server.listener else 'with that name'}"
            )
        settings = self._gate.settings
        if settings.share == "workers" and not (server.listener or name or self._problem):
            return f"{guard} counts per process, as the server's address is unknown; set name="
        return f"{guard} counts per process"

    def _after_fork(self) -> None:
        self._gate.ledger.store.disown()
        if self.shared:
            self.shared.disown()
        self._gate.start_afresh(self._made_before_joining())
        self._start_apart()


def _has_file_locks() -> bool:
    return importlib.util.find_spec("fcntl") is not None


def _calling_module() -> str:
    """Modules that are imported on demand build their guards in any order."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("guardrail."):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _after_fork() -> None:
    _joined.clear()
    for member in list(_members):
        member._after_fork()


@atexit.register
def _leave_all() -> None:
    sharing = any(member.shared for member in _members)
    for member in list(_members):
        member.leave()
    if sharing:
        from guardrail._state.folder import sweep

        sweep()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
