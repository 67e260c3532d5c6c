"""The lock between workers, which a killed or stopped holder cannot turn into a stall.

It is a robust process-shared mutex on Linux, and a file lock elsewhere. The kernel frees either
when its holder dies. Nothing can free one whose holder is stopped, so there are spares: the others
move on to the next, and go on excluding each other there. When the holder resumes, it finishes its
one update unprotected. Caps stay exact even so, but a breaker or a rate limit may miss counts.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

HAS_ROBUST_MUTEXES = sys.platform == "linux"

_MUTEXES = 32
_SPINS = 20
_NAP_MICROSECONDS = 50
# A holder needs microseconds, but may be waiting for a core or for its GIL. So after each round a
# waiter asks whether any worker is stopped, and otherwise waits on. It counts rounds, not time,
# since a throttled container stands still as a whole.
_ROUND = 0.02
_MOST_ROUNDS = 50
_PROCESS_SHARED = _ROBUST = 1
_BUSY = (errno.EBUSY, -1)  # from a mutex and from `flock`; any other code means a damaged mutex

# PyDLL keeps the GIL. Otherwise a holder would wait milliseconds to get it back from a busy
# thread, with every other worker waiting for the holder.
_libc = ctypes.PyDLL(None)
# gevent patches time.sleep into a switch to another greenlet, which must not happen under a lock.
_usleep = ctypes.CDLL(None).usleep

_MutexMemory = ctypes.c_int64 * 8  # room for a pthread_mutex_t, or its attributes, in any libc


def nap() -> None:
    """Sleeps for a moment, without letting another greenlet run."""
    _usleep(_NAP_MICROSECONDS)


class LockRecord(ctypes.Structure):
    """The mutexes in the shared file, and the number of the one in use."""

    _fields_ = [("mutexes", _MutexMemory * _MUTEXES), ("current", ctypes.c_uint32)]

    def initialise(self) -> None:
        if HAS_ROBUST_MUTEXES:
            attributes = _MutexMemory()
            _libc.pthread_mutexattr_init(attributes)
            _libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
            if code := _libc.pthread_mutexattr_setrobust(attributes, _ROBUST) or max(
                _libc.pthread_mutex_init(mutex, attributes) for mutex in self.mutexes
            ):
                raise OSError(code, "this system has no robust mutexes")


class Mutex:
    """One lock of the operating system's. `try_lock` returns 0 or an error code."""

    try_lock: Callable[[], int]
    unlock: Callable[[], object]

    def is_ours(self, code: int) -> bool:
        """Whether the attempt that returned this code got the lock."""
        return not code


class RobustMutex(Mutex):
    """A POSIX mutex in shared memory. Taking a free one needs no system call."""

    def __init__(self, record: LockRecord, number: int) -> None:
        self._pointer = ctypes.byref(record.mutexes[number])
        self.try_lock = partial(_libc.pthread_mutex_trylock, self._pointer)
        self.unlock = partial(_libc.pthread_mutex_unlock, self._pointer)

    def is_ours(self, code: int) -> bool:
        if code == errno.EOWNERDEAD:  # every update is ordered so that half of it does no harm
            code = _libc.pthread_mutex_consistent(self._pointer)
        return not code


class FileMutex(Mutex):
    """A lock on an open file."""

    def __init__(self, descriptor: int, kind: int = fcntl.LOCK_EX) -> None:
        self.try_lock = partial(_libc.flock, descriptor, kind | fcntl.LOCK_NB)
        self.unlock = partial(_libc.flock, descriptor, fcntl.LOCK_UN)


class ProcessLock:
    """Takes this worker's thread lock, and then the mutex that all workers use."""

    def __init__(
        self,
        thread_lock: threading.Lock,
        record: LockRecord,
        open_mutex: Callable[[int], Mutex],
        is_a_worker_stopped: Callable[[], bool],
    ) -> None:
        self._thread_lock, self._record = thread_lock, record
        self._open_mutex, self._is_a_worker_stopped = open_mutex, is_a_worker_stopped
        self._follow_current()

    def __enter__(self) -> None:
        self._thread_lock.acquire()
        try:
            code = self._mutex.try_lock()
            if code or self._record.current != self._number:
                self._acquire_slowly(code)
        except BaseException:  # a signal handler raised
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._mutex.unlock()  # it does nothing if this thread is not the holder
        finally:
            self._thread_lock.release()

    def detach(self) -> None:
        """Leaves only the thread lock in use. Call it under that lock."""
        self._record = LockRecord()
        self._open_mutex = lambda number: _NoMutex()
        self._follow_current()

    def _acquire_slowly(self, code: int) -> None:
        for _ in range(_MUTEXES):
            has_it = self._mutex.is_ours(code) or (code in _BUSY and self._wait())
            if self._record.current == self._number:
                if has_it:
                    return
                self._record.current = self._number + 1
            self._mutex.unlock()
            self._follow_current()
            code = self._mutex.try_lock()
        self._mutex.is_ours(code)

    def _wait(self) -> bool:
        """Returns False once the mutex has been, or should be, given up for the next."""
        mutex = self._mutex
        if any(mutex.is_ours(mutex.try_lock()) for _ in range(_SPINS)):
            return True
        for _ in range(_MOST_ROUNDS):
            round_ends = time.monotonic() + _ROUND
            while time.monotonic() < round_ends:
                if self._record.current != self._number:
                    return False
                nap()
                if mutex.is_ours(mutex.try_lock()):
                    return True
            if self._is_a_worker_stopped():
                break
        return mutex.is_ours(mutex.try_lock())

    def _follow_current(self) -> None:
        number = self._record.current
        self._mutex, self._number = self._open_mutex(number % _MUTEXES), number


class _NoMutex(Mutex):
    def __init__(self) -> None:
        self.try_lock = self.unlock = lambda: 0
