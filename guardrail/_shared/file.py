"""The shared file: a header with a hash index, then records that never move or go away.

Records are found by name, so the old and new workers of a rolling restart find the same one,
whatever their rules. The file grows as they are added. Space is reserved before it is used, since
touching a page that a full disk cannot supply would kill the worker.

It grows by about 0.5 KB for each route in each worker, 2 to 6 KB for each breaker and 17 KB for
each cap. If it is removed or overwritten, the workers start a new one and take their slots, waiters
and lasting counts along. A stray write that changes only a count goes unnoticed until a restart.
"""

import errno
import os
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager
from ctypes import Structure, c_char, c_uint8, c_uint32, sizeof
from zlib import crc32

from guardrail._shared.lock import LockRecord
from guardrail._shared.mapping import FileMapping
from guardrail._shared.workers import MOST_WORKERS, WorkerTable

_MAGIC = b"guardrail state"
_LARGEST = 2**31 - 1
_BUCKETS, _KINDS = 16_384, 256
_ALIGNMENT = 8
_GROWTH = 65_536  # the least that is reserved at once
# In front of each record: the previous entries in its bucket and of its kind, the record's size,
# and the checksum and size of its key, which follows.
_ENTRY = struct.Struct("IIIII")


class Damaged(OSError):
    def __init__(self) -> None:
        super().__init__("the state file is damaged")


class Header(Structure):
    _fields_ = [
        ("magic", c_char * 16),
        ("run_id", c_char * 40),  # one run of one server
        ("secret", c_uint8 * 32),
        ("used", c_uint32),
        ("lock", LockRecord),
        ("workers", WorkerTable),
        ("newest_in_bucket", c_uint32 * _BUCKETS),  # the offsets of entries; 0 is none
        ("newest_of_kind", c_uint32 * _KINDS),
        ("end_magic", c_char * 16),
    ]


def initialise(descriptor: int, run_id: str) -> None:
    """Makes an empty file a state file."""
    reserve(descriptor, sizeof(Header))
    header = Header.from_buffer(FileMapping(descriptor).view(0, sizeof(Header)))
    header.secret[:] = os.urandom(len(header.secret))
    header.run_id, header.used = run_id.encode(), sizeof(Header)
    header.lock.initialise()
    header.magic = header.end_magic = _MAGIC  # last, so that a kill leaves no half-made file


class StateFile:
    """An open state file. Its methods raise `Damaged` if they meet anything that is not sound."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapping = FileMapping(descriptor)
        self.header = Header.from_buffer(self._mapping.view(0, sizeof(Header)))
        self.check()

    def check(self) -> None:
        """Checks the size and the header, in a time that does not depend on the records."""
        header = self.header
        # The size comes first, as a header that was cut off cannot be read.
        used = header.used if os.fstat(self.descriptor).st_size >= sizeof(Header) else 0
        if not sizeof(Header) <= used <= os.fstat(self.descriptor).st_size:
            raise Damaged
        self._check_magic()
        if not 0 <= header.workers.size <= MOST_WORKERS:
            raise Damaged

    def detach(self) -> None:
        self.descriptor = -1
        self._mapping.detach()

    def find(self, kind: str, name: str, size: int) -> memoryview | None:
        """A record's bytes, if it exists. Call it under the store's lock."""
        key = _key(kind, name)
        self._check_magic()
        offset = self.header.newest_in_bucket[crc32(key) % _BUCKETS]
        while offset:
            found, record, offset, _ = self._read(offset)
            if found == key and len(record) != size:
                raise self._damaged()
            if found == key:
                return record
        return None

    def add(self, kind: str, name: str, size: int, lock: AbstractContextManager[object]) -> None:
        """Adds a record, or raises OSError. Only one worker at a time may be in here."""
        header, offset, key = self.header, self.header.used, _key(kind, name)
        end = _aligned(_aligned(offset + _ENTRY.size + len(key)) + size)
        reserve(self.descriptor, end)
        bucket, kind_number = crc32(key) % _BUCKETS, crc32(kind.encode()) % _KINDS
        with lock:
            self._check_magic()
            links = header.newest_in_bucket[bucket], header.newest_of_kind[kind_number]
            entry = _ENTRY.pack(*links, size, crc32(key), len(key)) + key
            # In this order, a kill leaves at worst some unused space, or a record that nobody uses.
            header.used = end
            self._mapping.view(offset, len(entry))[:] = entry
            header.newest_of_kind[kind_number] = offset
            header.newest_in_bucket[bucket] = offset

    def records(
        self, kind: str, lock: AbstractContextManager[object]
    ) -> Iterator[tuple[str, memoryview]]:
        """The names and bytes of all records of a kind."""
        prefix = f"{kind} ".encode()
        with lock:  # so that the entry, and all before it, are seen whole
            offset = self.header.newest_of_kind[crc32(kind.encode()) % _KINDS]
        while offset:
            key, record, _, offset = self._read(offset)
            if key.startswith(prefix):
                yield key.removeprefix(prefix).decode(), record

    def _read(self, offset: int) -> tuple[bytes, memoryview, int, int]:
        """An entry's key and record, and the offsets of the previous in its bucket and kind."""
        view, used = self._mapping.view, self.header.used
        if not sizeof(Header) <= offset <= used - _ENTRY.size:
            raise self._damaged()
        in_bucket, of_kind, size, checksum, key_size = _ENTRY.unpack(view(offset, _ENTRY.size))
        start = _aligned(offset + _ENTRY.size + key_size)
        if not key_size or start + size > used or max(in_bucket, of_kind) >= offset:
            raise self._damaged()
        key = bytes(view(offset + _ENTRY.size, key_size))
        if crc32(key) != checksum:
            raise self._damaged()
        return key, view(start, size), in_bucket, of_kind

    def _check_magic(self) -> None:
        if not self.header.magic == self.header.end_magic == _MAGIC:
            raise Damaged

    def _damaged(self) -> Damaged:
        """Marks the file, so that every worker leaves it, and the next to join makes a new one."""
        self.header.magic = b""
        return Damaged()


def _key(kind: str, name: str) -> bytes:
    return f"{kind} {name}".encode(errors="backslashreplace")


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def reserve(descriptor: int, end: int, least: int = _GROWTH) -> None:
    """Grows the file to at least `end` bytes, by no less than `least` at once."""
    if end > _LARGEST:
        raise OSError("the state file is full")
    while (size := os.fstat(descriptor).st_size) < end:
        _grow(descriptor, size, max(end - size, least))


def _grow(descriptor: int, size: int, more: int) -> None:
    # All or nothing, where that is offered: half a large record would fill the disk for no use.
    if allocate := getattr(os, "posix_fallocate", None):
        try:
            allocate(descriptor, size, more)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    os.write(descriptor, bytes(_GROWTH))  # the file is open for appending
