"""The shared file: a header, then records that are found by name and never move or go away.

So the old and the new workers of a rolling restart find the same record, whatever their rules.
The file is sparse. Each record's pages are reserved before use, since touching a page that a full
disk cannot supply would kill the worker.
"""

import errno
import os
import struct
from collections import deque
from collections.abc import Iterator
from ctypes import Structure, c_char, c_int64, c_uint8, sizeof

from guardrail._state.lock import LockWord
from guardrail._state.mapping import FileMapping
from guardrail._state.workers import Roster

_MAGIC = b"guardrail state"
_SIZE = 2 << 30  # address space, not memory
_ALIGN = 64  # a cache line: workers' own records must not share one
_ENTRY = struct.Struct("II")  # the sizes of the key and of the record
_CHUNK = 1 << 20
_ENTRIES_PER_CHECK = 16


class Damaged(OSError):
    def __init__(self) -> None:
        super().__init__("the state file is damaged")


class Header(Structure):
    _fields_ = [
        ("magic", c_char * 16),
        ("run_id", c_char * 40),  # one run of one server
        ("secret", c_uint8 * 32),
        ("used", c_int64),
        ("lock", LockWord),
        ("roster", Roster),
    ]


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGN) * _ALIGN


def _reserve(descriptor: int, start: int, end: int) -> None:
    # All or nothing, where that is offered: half a large record would fill the disk for no use.
    if allocate := getattr(os, "posix_fallocate", None):
        try:
            allocate(descriptor, start, end - start)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
    for offset in range(start, end, _CHUNK):
        zeros = bytes(min(_CHUNK, end - offset))
        if os.pwrite(descriptor, zeros, offset) < len(zeros):
            raise OSError("no space is left for the state file")


def format_arena(descriptor: int) -> None:
    header = Header(magic=_MAGIC, used=_aligned(sizeof(Header)))
    header.secret[:] = os.urandom(len(header.secret))
    header.lock.format()
    _reserve(descriptor, 0, header.used)
    os.pwrite(descriptor, bytes(header), 0)
    os.ftruncate(descriptor, _SIZE)


class Arena:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._check_header()
        self._mapping = FileMapping(descriptor, _SIZE)
        self.header = Header.from_buffer(self._mapping.view(0, sizeof(Header)))
        self._read_to = _aligned(sizeof(Header))
        self._entries: deque[tuple[memoryview, bytes]] = deque()

    def detach(self) -> None:
        self.descriptor = -1
        self._mapping.detach()

    def check(self) -> None:
        """Looks at the header, and at a few of the records' names in turn."""
        self._check_header()
        if self._mapping.is_detached or self.header.used < self._read_to:
            raise Damaged
        for _ in range(min(_ENTRIES_PER_CHECK, len(self._entries))):
            entry, as_first_read = self._entries[0]
            if entry != as_first_read:
                raise Damaged
            self._entries.rotate()

    def new_records(self) -> Iterator[tuple[tuple[str, str], memoryview]]:
        """Those added, by any worker, since the last call."""
        view = self._mapping.view
        while (offset := self._read_to) < (used := min(self.header.used, _SIZE)):
            key_size, size = _ENTRY.unpack(view(offset, _ENTRY.size))
            start = _aligned(offset + _ENTRY.size + key_size)
            if not key_size or start + size > used:
                raise Damaged
            entry = view(offset, _ENTRY.size + key_size)
            self._entries.append((entry, bytes(entry)))
            kind, _, name = str(entry[_ENTRY.size :], errors="replace").partition(" ")
            self._read_to = _aligned(start + size)
            yield (kind, name), view(start, size)

    def add(self, kind: str, name: str, size: int) -> None:
        """Call it under the folder's lock."""
        key, entry = f"{kind} {name}".encode(), self.header.used
        end = _aligned(_aligned(entry + _ENTRY.size + len(key)) + size)
        if end > _SIZE:
            raise OSError("the state file is full")
        _reserve(self.descriptor, entry, end)
        os.pwrite(self.descriptor, _ENTRY.pack(len(key), size) + key, entry)
        self.header.used = end  # last, so that a kill leaves no half-made record

    def _check_header(self) -> None:
        content = os.pread(self.descriptor, sizeof(Header), 0)
        if len(content) < sizeof(Header) or os.fstat(self.descriptor).st_size != _SIZE:
            raise Damaged
        header = Header.from_buffer_copy(content)
        sound = 0 < header.used <= _SIZE and 0 <= header.roster.rows <= len(header.roster.pids)
        if header.magic != _MAGIC or not sound:
            raise Damaged
