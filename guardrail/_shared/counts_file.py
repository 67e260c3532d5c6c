"""The file of a rate limit whose counts outlive a restart. It is a stored format, version 1.

    bytes 0 to 31     "guardrail counts 1", and zeros
    bytes 32 to 63    the secret that keys are hashed with
    from byte 64 on   the parts, each at its offset; see `parts.py`, and the rate limit's `table.py`

Its times are Unix times. Its users hold a shared lock on it, so that it is removed only when idle.
A `meanings-v1-*` file has the same form, and holds the list of the rate limit's `meanings.py`.
"""

import fcntl
import os
import struct
import time
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import blake2b

from guardrail._shared.file import reserve
from guardrail._shared.folder import OPEN_FLAGS, close, open_root
from guardrail._shared.lock import FileMutex, nap
from guardrail._shared.mapping import FileMapping
from guardrail._shared.parts import HEADER_SIZE, MEANINGS, Parts

_PREFIXES = _OF_COUNTS, _OF_MEANINGS = "counts-v1-", "meanings-v1-"
_MAGIC = b"guardrail counts 1".ljust(32, b"\0")
_START = struct.Struct("32s32sd")  # the magic, the secret and `EXPIRES`
_PARTS_BEGIN = 64
_TRIES = 100


class CountsFile(Parts):
    """Opens the file, or makes it. Raises OSError."""

    def __init__(self, server: str, limit: str, first_size: int, clock_offset: float) -> None:
        """`server` is the same for a server's every run."""
        self.descriptor, self.clock_offset = _open(_name(server, limit)), clock_offset
        self._mapping = FileMapping(self.descriptor)
        try:
            super().__init__(_read_start(self.descriptor)[1], first_size)
        except OSError:
            self.close()
            raise

    def add(self, offset: int, size: int) -> None:
        reserve(self.descriptor, _PARTS_BEGIN + offset + size, least=0)

    def find(self, offset: int, size: int) -> memoryview:
        self.add(offset, size)  # it does nothing, unless the file was cut short
        return self._mapping.view(_PARTS_BEGIN + offset, size)

    def close(self) -> None:
        self._mapping.detach()
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            close(descriptor)


def link_counts(server: str, tasks: str, limit: str) -> None:
    """Makes one file of a server's counts and its task workers', whichever of them started first.

    A file that is linked already is another server's, and servers count apart.
    """
    own, theirs = _name(server, limit), _name(tasks, limit)
    with suppress(OSError), open_root(create=True) as root:
        link = partial(os.link, src_dir_fd=root, dst_dir_fd=root)
        if not os.access(theirs, os.F_OK, dir_fd=root):
            close(_open(own))
            link(own, theirs)
        elif os.stat(theirs, dir_fd=root).st_nlink == 1:
            link(theirs, own)


def remove_expired() -> None:
    """Removes the files that no server has open, and whose counts have all expired."""
    with suppress(OSError), open_root() as root:
        for name in (each for each in os.listdir(root) if each.startswith(_PREFIXES)):
            with suppress(OSError), ExitStack() as resources:
                descriptor = os.open(name, os.O_RDONLY | OPEN_FLAGS, dir_fd=root)
                resources.callback(close, descriptor)
                is_idle = not FileMutex(descriptor).try_lock() and os.fstat(descriptor).st_nlink
                if is_idle and not _read_start(descriptor)[2] > time.time():
                    os.unlink(name, dir_fd=root)


def _name(server: str, limit: str) -> str:
    prefix = _OF_MEANINGS if limit.startswith(MEANINGS) else _OF_COUNTS
    return prefix + blake2b(ascii((server, limit)).encode(), digest_size=16).hexdigest()


def _open(name: str) -> int:
    """A descriptor of a sound file, which holds the shared lock."""
    flags = os.O_RDWR | os.O_CREAT | OPEN_FLAGS
    with open_root(create=True) as root:
        for _ in range(_TRIES):
            with ExitStack() as resources:
                descriptor = os.open(name, flags | os.O_APPEND, 0o600, dir_fd=root)
                resources.callback(close, descriptor)
                is_sound = _read_start(descriptor)[0] == _MAGIC
                if not is_sound and not FileMutex(descriptor).try_lock():
                    _initialise(descriptor)
                is_locked = not FileMutex(descriptor, fcntl.LOCK_SH).try_lock()
                is_there = os.fstat(descriptor).st_nlink
                if is_locked and is_there and _read_start(descriptor)[0] == _MAGIC:
                    resources.pop_all()
                    return descriptor
            nap()
    raise TimeoutError("another worker holds the file of a rate limit's counts")


def _initialise(descriptor: int) -> None:
    """Call it under the exclusive lock, for a file that is new or damaged."""
    if _read_start(descriptor)[0] != _MAGIC:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, _MAGIC + os.urandom(32) + bytes(HEADER_SIZE))


def _read_start(descriptor: int) -> tuple[bytes, bytes, float]:
    start = os.pread(descriptor, _START.size, 0)
    return _START.unpack(start if len(start) == _START.size else bytes(_START.size))
