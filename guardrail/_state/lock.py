"""Locks between processes that a killed or stopped holder cannot turn into a stall."""

from __future__ import annotations

import ctypes
import fcntl
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

# Elsewhere POSIX spin locks are missing (macOS), or are more than the one word (FreeBSD).
HAS_SPIN_LOCKS = sys.platform == "linux"

_LONGEST_WAIT = 0.02  # holders need microseconds, so this one is dead, stopped or throttled
_SPINS = 20
_NAP_MICROSECONDS = 50
_LAST_CHANCES = 3  # a throttled container stands still as a whole, and its holder needs a moment
_TRY = fcntl.LOCK_EX | fcntl.LOCK_NB
_BETWEEN_PROCESSES = 1  # PTHREAD_PROCESS_SHARED

# PyDLL keeps the GIL. Otherwise a holder would wait milliseconds to get it back from a busy
# thread, with every other worker waiting for the holder.
_libc = ctypes.PyDLL(None)
# gevent patches time.sleep into a switch to another greenlet, which must not happen under a lock.
_usleep = ctypes.CDLL(None).usleep


class LockWord(ctypes.Structure):
    """It has a cache line to itself, since every worker writes it."""

    _fields_ = [("_before", ctypes.c_char * 64), ("_word", ctypes.c_int * 16)]

    def address(self) -> object:
        return ctypes.byref(self, LockWord._word.offset)

    def format(self) -> None:
        if HAS_SPIN_LOCKS:  # zero means "locked" on some processors
            _libc.pthread_spin_init(self.address(), _BETWEEN_PROCESSES)


def lock_file(descriptor: int, seconds: float) -> bool:
    if not _libc.flock(descriptor, _TRY):
        return True
    return seconds > 0 and _gets(partial(_libc.flock, descriptor, _TRY), seconds)


def unlock_file(descriptor: int) -> None:
    _libc.flock(descriptor, fcntl.LOCK_UN)


def _gets(is_taken: Callable[[], object], seconds: float) -> bool:
    if not all(is_taken() for _ in range(_SPINS)):
        return True
    give_up, last_chances = time.monotonic() + seconds, _LAST_CHANCES
    while last_chances:
        _usleep(_NAP_MICROSECONDS)
        if not is_taken():
            return True
        last_chances -= time.monotonic() >= give_up
    return False


class SpinLock:
    """Takes the thread lock, then a word in shared memory, with no system call.

    A holder that keeps it too long loses it. If it was only stopped, its late release lets updates
    overlap until the lock is next idle. Caps stay exact; a breaker or a rate may miss a count.
    """

    __slots__ = ("_threads", "_word", "_try", "_unlock")

    def __init__(self, thread_lock: threading.Lock, word: LockWord) -> None:
        self._threads, self._word = thread_lock, word.address()
        self._try, self._unlock = _libc.pthread_spin_trylock, _libc.pthread_spin_unlock
        self._unlock.restype = None

    def acquire(self) -> None:
        is_taken = self._try
        self._threads.acquire()
        try:
            if is_taken(self._word):
                self._wait()
        except BaseException:  # a signal handler raised
            self._threads.release()
            raise

    def release(self) -> None:
        unlock = self._unlock
        try:
            unlock(self._word)
        finally:
            self._threads.release()

    def close(self) -> None:
        """Call it once the word is private memory."""
        self._unlock(self._word)

    def _wait(self) -> None:
        while not _gets(partial(self._try, self._word), _LONGEST_WAIT):
            self._unlock(self._word)

    __enter__ = acquire

    def __exit__(self, *details: object) -> None:
        self.release()


class FileLock:
    """Takes the thread lock, then a file lock, which the kernel frees when a holder dies.

    A stopped holder cannot be made to let go. So the worker decides without the lock, and does not
    wait again until it has had it once.
    """

    def __init__(self, thread_lock: threading.Lock, descriptor: int) -> None:
        self._threads, self._descriptor, self._patience = thread_lock, descriptor, _LONGEST_WAIT

    def acquire(self) -> None:
        self._threads.acquire()
        try:
            has_it = self._descriptor >= 0 and lock_file(self._descriptor, self._patience)
            self._patience = _LONGEST_WAIT if has_it else 0.0
        except BaseException:  # a signal handler raised
            self.release()
            raise

    def release(self) -> None:
        try:
            unlock_file(self._descriptor)
        finally:
            self._threads.release()

    def close(self) -> None:
        """Call it before the descriptor is closed."""
        self._descriptor = -1

    __enter__ = acquire

    def __exit__(self, *details: object) -> None:
        self.release()
