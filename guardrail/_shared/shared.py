"""The store that a server's workers share, and that the command attaches to."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from guardrail._config.owner import DEPENDENCY, NAMED
from guardrail._shared import file
from guardrail._shared.counts_file import CountsFile, link_counts, remove_expired
from guardrail._shared.discovery import Membership
from guardrail._shared.file import StateFile
from guardrail._shared.folder import LAYOUT, Folder, close, folder_names, root_path, sweep
from guardrail._shared.lock import (
    HAS_ROBUST_MUTEXES,
    FileMutex,
    Mutex,
    ProcessLock,
    RobustMutex,
    nap,
)
from guardrail._shared.parts import Parts, RecordParts
from guardrail._shared.pipes import WakeUpPipes
from guardrail._shared.processes import is_stopped
from guardrail._shared.store import Store
from guardrail._shared.workers import MOST_WORKERS, Workers, WorkerTable

_STATE = "state"
_OBSERVER = -1
# For a worker that is making the file or adding to it. It may be waiting for a core.
_LONGEST_WAIT = 2.0
_WAIT_OF_A_RETRY = 0.01  # under gevent, the background thread holds up requests
_LIVENESS_EVERY = 0.25
_STOPPED = "another worker seems to have been stopped while it was changing the state file"


class SharedStore(Store):
    """Made by `join` in a worker, and by `running_servers` in an observer.

    A record for which the file has no room is kept in this process, and `trouble` says why.
    """

    shared = True
    lock: ProcessLock

    def __init__(
        self, folder: Folder, state: StateFile, resources: ExitStack, earlier: Store | None = None
    ) -> None:
        super().__init__(earlier)
        self.identity, self._identity_of_tasks = folder.name.partition("-")[2], ""
        header = state.header
        self.folder, self._file, self._resources = folder, state, resources
        self.secret = bytes(header.secret)
        self.workers = Workers(header.workers, _OBSERVER, lambda index: None)
        self.is_first = False  # of this run of the server
        self.trouble: OSError | None = None
        self._pipes = WakeUpPipes(folder)
        self._held_files = [state.descriptor]
        self._counts: dict[str, CountsFile] = {}
        self.lock = ProcessLock(
            self.thread_lock,
            header.lock,
            partial(RobustMutex, header.lock)
            if HAS_ROBUST_MUTEXES
            else partial(_file_mutex, folder, resources),
            partial(_is_any_stopped, header.workers),
        )
        weakref.finalize(self, resources.close).atexit = False

    @classmethod
    def join(
        cls, *membership: Any, is_retry: bool = False, earlier: Store | None = None
    ) -> "SharedStore":
        """Becomes one of the workers of a `Membership`. Raises OSError if it cannot."""
        member = Membership(*membership)
        name = f"{LAYOUT}-{member.identity}"
        sweep(but=name)
        remove_expired()
        for _ in _tries(_WAIT_OF_A_RETRY if is_retry else _LONGEST_WAIT):
            if store := cls._try_to_join(name, member, earlier):
                return store
        raise TimeoutError(_STOPPED)

    @classmethod
    def running_servers(cls) -> Iterator["SharedStore"]:
        """This user's servers. Close each one after use."""
        for name in folder_names():
            store = None
            with suppress(OSError), ExitStack() as resources:
                folder = Folder(name)
                resources.callback(folder.close)
                if name.startswith(f"{LAYOUT}-") and not folder.is_abandoned():
                    store = cls(folder, _open_state(folder, resources), resources.pop_all())
            if store:
                yield store

    def buffer(self, kind: str, name: str, size: int) -> memoryview:
        if (kind, name) not in self._private:
            try:
                return self._find_or_add(kind, name, size)
            except OSError as error:
                self.trouble = self.trouble or error
        return super().buffer(kind, name, size)

    def parts(self, name: str, first_size: int, is_lasting: bool) -> Parts:
        if (name, first_size, is_lasting) not in self._private_parts:
            try:
                return self._shared_parts(name, first_size, is_lasting)
            except OSError as error:
                self.trouble = self.trouble or error
        return super().parts(name, first_size, is_lasting)

    def share_private_records(self) -> None:
        """Makes asking for them again give shared ones. Raises OSError, and then keeps them."""
        for (kind, name), buffer in self._private.copy().items():
            self._find_or_add(kind, name, len(buffer))
        for each in list(self._private_parts):
            self._shared_parts(*each)
        self._private, self._private_parts, self.trouble = {}, {}, None

    @property
    def run_id(self) -> str:
        """It changes when the server is restarted."""
        return str(self._file.header.run_id.decode(errors="replace"))

    def living_workers(self) -> list[int]:
        return [index for index in self.workers.table.taken() if self.folder.is_alive(index)]

    def has_a_server(self) -> bool:
        """Whether any worker takes requests, or could be started to."""
        serving = self.workers.table.serving()
        return any(map(self.folder.is_alive, serving)) or self.folder.is_supervised()

    def reap(self) -> None:
        """Frees the indexes of dead workers."""
        table = self.workers.table
        for index in table.taken():
            if index != self.workers.index:
                with self.folder.vacant(index) as is_vacant:
                    if is_vacant:
                        with self.lock:
                            table.assign(index, 0)

    def remove_expired_counts(self) -> None:
        remove_expired()

    def reap_if_due(self) -> None:
        """Reaps for the whole server, unless another worker has lately done so."""
        table, now = self.workers.table, time.monotonic()
        if not now < table.next_liveness_check <= now + _LIVENESS_EVERY:
            table.next_liveness_check = now + _LIVENESS_EVERY
            self.reap()

    def wait_until_notified(self, seconds: float) -> None:
        self._pipes.wait(self.workers.index, seconds)

    def check(self) -> None:
        """Raises OSError if the file is no longer fit to share. A damaged one is left at once."""
        try:
            self._file.check()
        except OSError:
            self.close()
            raise
        held = [*self._held_files, *(each.descriptor for each in list(self._counts.values()))]
        if not all(os.fstat(descriptor).st_nlink for descriptor in held):
            raise FileNotFoundError("the state file, or one of counts, was removed")

    def close(self) -> None:
        """Leaves the server. Requests still in flight finish on private memory."""
        with self.thread_lock:  # so that no thread is inside the mutex
            self.lock.detach()
            self._file.detach()  # first, since its index may be another worker's a moment later
            self.workers.table.size = self.workers.index + 1  # so that its own slots still count
            for counts in self._counts.values():
                counts.close()
        self._resources.close()

    def after_fork(self) -> None:
        super().after_fork()
        self.close()  # closing the child's copies leaves the parent's file locks in place

    def _shared_parts(self, name: str, first_size: int, is_lasting: bool) -> Parts:
        if not is_lasting:
            return RecordParts(
                self.secret,
                first_size,
                lambda part, size: self._find_or_add("Parts", f"{part} {name}", size),
                lambda part, size: self._file.find("Parts", f"{part} {name}", size),
            )
        if name not in self._counts:
            # Read once for a run of the server, so that setting the date moves no count.
            offset = self._find_or_add("ClockOffset", "", 8).cast("d")
            with self.lock:
                offset[0] = offset[0] or time.time() - time.monotonic()
            if self._identity_of_tasks and (f" {NAMED}" in name or f" {DEPENDENCY}" in name):
                link_counts(self.identity, self._identity_of_tasks, name)
            counts = CountsFile(self.identity, name, first_size, offset[0])
            self._resources.callback(counts.close)
            self._counts.setdefault(name, counts)
        return self._counts[name]

    def _find_or_add(self, kind: str, name: str, size: int) -> memoryview:
        """Adding has a lock with no spare, as a stopped worker that went on would ruin the file."""
        for _ in _tries(_WAIT_OF_A_RETRY if self.trouble else _LONGEST_WAIT):
            with self.lock:
                found = self._file.find(kind, name, size)
            if found is not None:
                return found
            with self.folder.locked_file("adding") as is_locked:
                with self.lock:
                    is_missing = self._file.find(kind, name, size) is None
                if is_locked and is_missing:
                    self._file.add(kind, name, size, self.lock)
                    return self._find_or_add(kind, name, size)
        raise TimeoutError(_STOPPED)

    def _buffers(self, kind: str) -> dict[str, memoryview]:
        found: dict[str, memoryview] = {}
        with suppress(OSError):  # the next `check` reports it
            for name, buffer in self._file.records(kind, self.lock):
                found.setdefault(name, buffer)
        return dict(reversed(found.items())) | super()._buffers(kind)

    @classmethod
    def _try_to_join(
        cls, name: str, member: Membership, earlier: Store | None
    ) -> "SharedStore | None":
        """Returns None while another process is making, replacing or removing the file.

        Joining shares the folder's lock, so workers that start together never wait for each other.
        """
        run_id = member.run_id
        with ExitStack() as resources:
            try:
                folder = Folder(name, create=True)
            except FileNotFoundError:
                if root_path().is_dir():  # another server swept the new, empty folder
                    return None
                raise
            resources.callback(folder.close)
            with folder.locked(exclusively=True) as is_locked:
                if is_locked and not folder.is_removed() and _is_outdated(folder, run_id):
                    _make_state(folder, run_id)
            with folder.locked(exclusively=False) as is_locked:
                if not is_locked or folder.is_removed() or _is_outdated(folder, run_id):
                    return None
                store = cls(folder, _open_state(folder, resources), resources.pop_all(), earlier)
                resources.callback(store.close)
                store._take_index(member)
            resources.pop_all()
        return store

    def _take_index(self, member: Membership) -> None:
        self.reap()
        run_id, self._identity_of_tasks = member.run_id, member.identity_of_tasks
        header, deferred, pipes = self._file.header, self.deferred, self._pipes
        table = header.workers
        for index in range(MOST_WORKERS):
            if not table.pids[index] and (claim := self.folder.claim(index)) is not None:
                break
        else:
            raise OSError(f"more than {MOST_WORKERS} workers")
        self._resources.callback(close, claim)
        self._held_files.append(claim)
        pipes.open(index)
        self.workers = Workers(table, index, lambda i: deferred.append(partial(pipes.notify, i)))
        with self.lock:
            self.is_first = not table.version or header.run_id != run_id.encode()
            header.run_id = run_id.encode()
            table.assign(index, os.getpid(), member.is_a_task_worker)
        if self.is_first:
            self.folder.set_supervisor(member.supervisor)


def _tries(seconds: float) -> Iterator[None]:
    """Yields for so long, and then once more, in case it is this process that stood still."""
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up:
        yield
        nap()
    yield


def _is_outdated(folder: Folder, run_id: str) -> bool:
    """Whether the file is missing, damaged or from an earlier run, and no worker is using it."""
    with suppress(OSError), ExitStack() as resources:
        if _open_state(folder, resources).header.run_id == run_id.encode():
            return False
    return not folder.has_workers()


def _make_state(folder: Folder, run_id: str) -> None:
    folder.unlink(_STATE)
    descriptor = folder.open(_STATE, os.O_CREAT | os.O_EXCL | os.O_APPEND)
    try:
        file.initialise(descriptor, run_id)
    finally:
        close(descriptor)


def _open_state(folder: Folder, resources: ExitStack) -> StateFile:
    descriptor = folder.open(_STATE, os.O_APPEND)
    resources.callback(close, descriptor)
    return StateFile(descriptor)


def _file_mutex(folder: Folder, resources: ExitStack, number: int) -> Mutex:
    descriptor = folder.open(f"lock-{number}", os.O_CREAT)
    resources.callback(close, descriptor)
    return FileMutex(descriptor)


def _is_any_stopped(table: WorkerTable) -> bool:
    return any(is_stopped(table.pids[index]) for index in table.taken())
