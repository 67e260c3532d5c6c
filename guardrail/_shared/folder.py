"""One server's private folder: its state file, and a lock file and a pipe for each worker.

A worker holds its lock file for life and the kernel frees it at death, so liveness never rests
on a process id. Everything is opened relative to a descriptor that was checked once.
"""

import fcntl
import os
import posix
import stat
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from guardrail._shared.lock import FileMutex
from guardrail._shared.processes import is_running, started_at

LAYOUT = "v8"  # change it with any shared record, so that different versions never meet
OPEN_FLAGS = os.O_NOFOLLOW | os.O_CLOEXEC

# gevent patches os.close into one that closes later, and may switch to another greenlet.
close = posix.close


def root_path() -> Path:
    """The folder that holds the folders of this user's servers."""
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    return Path(os.environ.get("GUARDRAIL_STATE_DIR") or memory, f"guardrail-{os.geteuid()}")


def _open_private(path: Path | str, create: bool, parent: int | None = None) -> int:
    if create:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700, dir_fd=parent)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | OPEN_FLAGS, dir_fd=parent)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
        close(descriptor)
        raise PermissionError(f"{path} is open to another user; remove it")
    return descriptor


@contextmanager
def open_root(create: bool = False) -> Iterator[int]:
    """A descriptor of the folder at `root_path`."""
    descriptor = _open_private(root_path(), create)
    try:
        yield descriptor
    finally:
        close(descriptor)


def folder_names() -> list[str]:
    """The names of this user's folders, of any layout."""
    try:
        with open_root() as root:
            return sorted(os.listdir(root))
    except FileNotFoundError:
        return []


class Folder:
    """An open folder that only this user can enter."""

    def __init__(self, name: str, create: bool = False) -> None:
        self.name = name
        with open_root(create) as root:
            self._descriptor = _open_private(name, create, root)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        close(descriptor)

    @contextmanager
    def locked(self, exclusively: bool) -> Iterator[bool]:
        """Tries the lock that guards replacing and removing files, and says whether it got it."""
        mutex = FileMutex(self._descriptor, fcntl.LOCK_EX if exclusively else fcntl.LOCK_SH)
        try:
            yield not mutex.try_lock()
        finally:
            mutex.unlock()

    @contextmanager
    def locked_file(self, name: str) -> Iterator[bool]:
        """Tries to lock a file against all other threads and processes, and says whether it did."""
        mutex = FileMutex(descriptor := self.open(name, os.O_CREAT))
        try:
            yield not mutex.try_lock()
        finally:
            mutex.unlock()
            close(descriptor)

    def is_removed(self) -> bool:
        """Whether it was swept away after it had been opened."""
        with suppress(FileNotFoundError), open_root() as root:
            return not os.path.samestat(os.fstat(self._descriptor), os.stat(self.name, dir_fd=root))
        return True

    def open(self, name: str, flags: int = 0) -> int:
        return os.open(name, os.O_RDWR | OPEN_FLAGS | flags, 0o600, dir_fd=self._descriptor)

    def unlink(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def open_pipe(self, index: int) -> int:
        with suppress(FileExistsError):
            os.mkfifo(f"pipe-{index}", 0o600, dir_fd=self._descriptor)
        return self.open(f"pipe-{index}", os.O_NONBLOCK)

    def claim(self, index: int) -> int | None:
        """A descriptor that holds the index until it is closed, or None if a worker has it."""
        return self._lock_index(index, fcntl.LOCK_EX, os.O_CREAT)

    @contextmanager
    def vacant(self, index: int) -> Iterator[bool]:
        """Says whether no worker has the index. If so, none can take it until the block ends."""
        try:
            descriptor = self._lock_index(index, fcntl.LOCK_SH)
            is_vacant = descriptor is not None
        except FileNotFoundError:
            descriptor, is_vacant = None, True
        try:
            yield is_vacant
        finally:
            if descriptor is not None:
                FileMutex(descriptor).unlock()  # closing is not enough, if a handler has forked
                close(descriptor)

    def is_alive(self, index: int) -> bool:
        with self.vacant(index) as is_vacant:
            return not is_vacant

    def has_workers(self) -> bool:
        return any(
            self.is_alive(int(index)) for index in self._named("worker") if index.isdecimal()
        )

    def set_supervisor(self, pid: int) -> None:
        """Names the process that may yet start workers here. 0 is none."""
        for old in self._named("supervisor"):
            self.unlink(f"supervisor-{old}")
        if pid:
            close(self.open(f"supervisor-{pid}-{started_at(pid)}", os.O_CREAT))

    def is_supervised(self) -> bool:
        """Whether the process that starts its workers still runs."""
        supervisors = (name.partition("-") for name in self._named("supervisor"))
        return any(pid.isdecimal() and is_running(int(pid), t) for pid, _, t in supervisors)

    def is_abandoned(self) -> bool:
        """Whether its server has ended: no worker is left, and nobody could start one."""
        return not self.is_supervised() and not self.has_workers()

    def remove(self) -> None:
        for name in os.listdir(self._descriptor):
            self.unlink(name)
        with open_root() as root:
            os.rmdir(self.name, dir_fd=root)

    def _named(self, kind: str) -> list[str]:
        names = (name.partition("-") for name in os.listdir(self._descriptor))
        return [rest for found, _, rest in names if found == kind]

    def _lock_index(self, index: int, kind: int, flags: int = 0) -> int | None:
        descriptor = self.open(f"worker-{index}", flags)
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except OSError as error:
            close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        return descriptor


def sweep(but: str = "") -> None:
    """Removes the folders of servers that have ended."""
    with suppress(OSError):
        for name in set(folder_names()) - {but}:
            with suppress(OSError), closing(Folder(name)) as folder:
                if folder.is_abandoned():
                    with folder.locked(exclusively=True) as is_locked:
                        if is_locked and folder.is_abandoned():
                            folder.remove()
