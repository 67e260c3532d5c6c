"""The store that a server's workers share, and that the command line attaches to."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

from guardrail._policies.breaker.circuit import CircuitRecord
from guardrail._policies.breaker.slow_calls import UnansweredRecord
from guardrail._policies.cap import SlotRecord
from guardrail._state.counters import Tally
from guardrail._state.file import Arena, Damaged, format_arena
from guardrail._state.folder import LAYOUT, Folder, close, folder_names, sweep
from guardrail._state.lock import HAS_SPIN_LOCKS, FileLock, SpinLock
from guardrail._state.pipes import Bells
from guardrail._state.store import R, Store
from guardrail._state.workers import MOST_WORKERS, Crew, Roster

_STATE = "state"
_OBSERVER = -1
_JOIN_TRIES = 3
_LONGEST_WAIT = 0.25  # for the folder's lock, whose holders need a millisecond
_WAIT_OF_A_RETRY = 0.01  # under gevent, the background thread holds up requests


class SharedStore(Store):
    """Made by `join` in a worker, and by `running_servers` in an observer."""

    shared = True

    def __init__(self, folder: Folder, arena: Arena, resources: ExitStack) -> None:
        super().__init__()
        self.folder, self._arena = folder, arena
        self.lock = self._shared_lock = self._open_lock(resources)
        self.secret = bytes(arena.header.secret)
        self._bells = Bells(folder)
        self.crew = Crew(arena.header.roster, _OBSERVER, lambda row: None)
        self.is_first = False  # of this run of the server
        self.trouble: OSError | None = None  # why a record had to be kept in this process
        self._in_file: dict[tuple[str, str], memoryview] = {}
        self._private: dict[tuple[str, str], int] = {}
        self._held_files = [arena.descriptor]
        self._directory_lock = threading.RLock()
        self._catch_up()

    @classmethod
    def join(
        cls, identity: str, run_id: str, supervisor: int, is_retry: bool = False
    ) -> "SharedStore":
        """Takes a row among the workers with this identity. Raises OSError if it cannot."""
        name = f"{LAYOUT}-{identity}"
        patience = _WAIT_OF_A_RETRY if is_retry else _LONGEST_WAIT
        sweep(but=name)
        for _ in range(_JOIN_TRIES - 1):
            with suppress(FileNotFoundError):  # another server swept the new, empty folder
                return cls._join(name, run_id, supervisor, patience)
        return cls._join(name, run_id, supervisor, patience)

    @classmethod
    def _join(cls, name: str, run_id: str, supervisor: int, patience: float) -> "SharedStore":
        with ExitStack() as resources:
            folder = Folder(name, create=True)
            resources.callback(folder.close)
            with folder.locked(patience):
                if not folder.has_workers() and _lineage(folder) != run_id:
                    _make_state(folder)
                arena = _open_arena(folder, resources)
                store = cls(folder, arena, resources)
                store._take_seat(resources)
                if arena.header.run_id != run_id.encode():
                    folder.set_supervisor(supervisor)
                    arena.header.run_id, store.is_first = run_id.encode(), True
            store._own(resources)
        return store

    @classmethod
    def running_servers(cls) -> Iterator["SharedStore"]:
        """This user's servers. Close each one after use."""
        for name in folder_names():
            store = None
            with suppress(OSError), ExitStack() as resources:
                folder = Folder(name)
                resources.callback(folder.close)
                if name.startswith(f"{LAYOUT}-") and not folder.is_abandoned():
                    store = cls(folder, _open_arena(folder, resources), resources)
                    store._own(resources)
            if store:
                yield store

    def close(self) -> None:
        """Gives up the row. Requests still in flight finish on private memory."""
        with self._directory_lock:
            self.trouble = OSError("the store is closed")
            self._arena.detach()  # first, since the row may be another worker's a moment later
            self._shared_lock.close()
            self._resources.close()

    def disown(self) -> None:
        super().disown()
        self._directory_lock = threading.RLock()
        self.close()  # closing the child's copies leaves the parent's locks in place

    def check(self) -> None:
        """Raises OSError if the file is no longer fit to share."""
        if not all(os.fstat(descriptor).st_nlink for descriptor in self._held_files):
            raise FileNotFoundError("the state file was removed")
        with self._directory_lock:
            self._arena.check()
            self._catch_up()

    def share_private_records(self) -> None:
        """Makes asking for them again give shared ones. Raises OSError, and then keeps them."""
        with self._directory_lock:
            wanted = self._private.items()
            shared = {key: self._share(key, size, _WAIT_OF_A_RETRY) for key, size in wanted}
            self._buffers.update(shared)
            self._private, self.trouble = {}, None

    def find(self, kind: str, name: str) -> memoryview | None:
        self._catch_up()
        return super().find(kind, name)

    def records(self, kind: type[R]) -> Iterator[tuple[str, R]]:
        self._catch_up()
        return super().records(kind)

    def living_rows(self) -> list[int]:
        return [row for row in self._seated_rows() if self.folder.is_alive(row)]

    def reap(self) -> bool:
        """Takes back what dead workers held. Says whether there were any."""
        found = False
        for row in self._seated_rows():
            if row != self.crew.row:
                with self.folder.vacant(row) as is_vacant:
                    if is_vacant:
                        self._forget(row)
                        found = True
        return found

    def wait_for_bell(self, seconds: float) -> None:
        self._bells.wait(self.crew.row, seconds)

    def _open_lock(self, resources: ExitStack) -> SpinLock | FileLock:
        if HAS_SPIN_LOCKS:
            return SpinLock(self.thread_lock, self._arena.header.lock)
        # The mapping keeps a twin of the arena's descriptor, and a twin would keep a lock alive.
        descriptor = self.folder.open(_STATE)
        resources.callback(close, descriptor)
        return FileLock(self.thread_lock, descriptor)

    def _own(self, resources: ExitStack) -> None:
        """Until `close`, or until the guard is gone."""
        self._resources = resources.pop_all()
        weakref.finalize(self, self._resources.close).atexit = False

    def _seated_rows(self) -> list[int]:
        roster = self.crew.roster
        return [row for row, pid in enumerate(roster.pids[: roster.rows]) if pid]

    def _take_seat(self, resources: ExitStack) -> None:
        # First, or a dead worker's requests would seem alive again until this one has cleared them.
        self.reap()
        roster, effects, bells = self.crew.roster, self.effects, self._bells
        row, claim = _claim_row(self.folder, roster, resources)
        self._held_files.append(claim)
        self.crew = Crew(roster, row, lambda other: effects.append(partial(bells.ring, other)))
        bells.pipe(row)
        self._forget(row)  # a worker whose lock file was removed may have written on
        roster.rows = max(roster.rows, row + 1)
        roster.pids[row] = os.getpid()

    def _forget(self, row: int) -> None:
        forgetters: list[Callable[[int], None]] = [
            *(record.forget for _, record in self.records(SlotRecord)),
            *(record.forget for _, record in self.records(CircuitRecord)),
            *(record.forget for _, record in self.records(UnansweredRecord)),
        ]
        for forget in forgetters:
            with self.lock:
                forget(row)
        for name, tally in self.records(Tally):
            if name.startswith(f"{row} "):
                tally.abandon()
        self.crew.roster.busy[row] = self.crew.roster.pids[row] = 0

    def _catch_up(self) -> None:
        with self._directory_lock:
            for key, buffer in self._arena.new_records():
                self._in_file.setdefault(key, buffer)
                self._buffers.setdefault(key, buffer)

    def _allocate(self, kind: str, name: str, size: int) -> memoryview:
        with self._directory_lock:
            self._private[kind, name] = size
            try:
                # After one failure, each further record must not cost another wait.
                found = self._share((kind, name), size, None if self.trouble else _LONGEST_WAIT)
            except OSError as error:
                self.trouble = self.trouble or error
                return super()._allocate(kind, name, size)
            del self._private[kind, name]
            return found

    def _share(self, key: tuple[str, str], size: int, patience: float | None) -> memoryview:
        """With no patience at all, it only looks for the record."""
        self._catch_up()
        if key not in self._in_file and patience is not None:
            with self.folder.locked(patience):
                self._catch_up()
                if key not in self._in_file:
                    self._arena.add(*key, size)
            self._catch_up()
        if (found := self._in_file.get(key)) is None or len(found) != size:
            raise Damaged
        return found


def _make_state(folder: Folder) -> None:
    folder.unlink(_STATE)
    descriptor = folder.open(_STATE, os.O_CREAT | os.O_EXCL)
    try:
        format_arena(descriptor)
    finally:
        close(descriptor)


def _open_arena(folder: Folder, resources: ExitStack) -> Arena:
    descriptor = folder.open(_STATE)
    resources.callback(close, descriptor)
    return Arena(descriptor)


def _lineage(folder: Folder) -> str | None:
    with suppress(OSError, ValueError), ExitStack() as resources:
        arena = _open_arena(folder, resources)
        for _ in arena.new_records():  # raises if they are damaged
            pass
        return str(arena.header.run_id.decode())
    return None


def _claim_row(folder: Folder, roster: Roster, resources: ExitStack) -> tuple[int, int]:
    for row in range(MOST_WORKERS):
        if not roster.pids[row] and (descriptor := folder.claim(row)) is not None:
            resources.callback(close, descriptor)
            return row, descriptor
    raise OSError(f"more than {MOST_WORKERS} workers")
