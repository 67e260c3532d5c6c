"""The shared file: a header with a hash index, then records that never move or go away.

Records are found by name, so the old and new workers of a rolling restart find the same one,
whatever their rules. The file grows as they are added. Space is reserved before it is used, since
touching a page that a full disk cannot supply would kill the worker.
"""

import errno
import os
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager
from ctypes import Structure, c_char, c_uint8, c_uint32, sizeof
from zlib import crc32

from guardrail._state.lock import LockRecord
from guardrail._state.mapping import FileMapping
from guardrail._state.workers import MOST_WORKERS, WorkerTable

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
    _reserve(descriptor, sizeof(Header))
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
        self._is_damaged = False
        self.check()

    def check(self) -> None:
        """Checks the size and the header, in a time that does not depend on the records."""
        header = self.header
        # The size comes first, as a header that was cut off cannot be read.
        used = header.used if os.fstat(self.descriptor).st_size >= sizeof(Header) else 0
        if (
            self._is_damaged
            or not sizeof(Header) <= used <= os.fstat(self.descriptor).st_size
            or not header.magic == header.end_magic == _MAGIC
            or not 0 <= header.workers.size <= MOST_WORKERS
        ):
            raise Damaged

    def detach(self) -> None:
        self.descriptor, self._is_damaged = -1, True
        self._mapping.detach()

    def find_or_add(
        self, kind: str, name: str, size: int, lock: AbstractContextManager[object]
    ) -> memoryview:
        """The record's bytes. Raises OSError if there is no room for a new one."""
        key, reserved = f"{kind} {name}".encode(errors="backslashreplace"), 0
        while True:
            with lock:
                if self._is_damaged:
                    raise Damaged
                if (found := self._find(key)) is not None:
                    if len(found) != size:
                        raise self._damaged()
                    return found
                end = _aligned(_aligned(self.header.used + _ENTRY.size + len(key)) + size)
                if end <= reserved:
                    return self._add(kind, key, size, end)
            reserved = _reserve(self.descriptor, end)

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

    def _find(self, key: bytes) -> memoryview | None:
        offset = self.header.newest_in_bucket[crc32(key) % _BUCKETS]
        while offset:
            found, record, offset, _ = self._read(offset)
            if found == key:
                return record
        return None

    def _add(self, kind: str, key: bytes, size: int, end: int) -> memoryview:
        header, offset, checksum = self.header, self.header.used, crc32(key)
        bucket, kind_number = checksum % _BUCKETS, crc32(kind.encode()) % _KINDS
        links = header.newest_in_bucket[bucket], header.newest_of_kind[kind_number]
        entry = _ENTRY.pack(*links, size, checksum, len(key)) + key
        # In this order, a kill leaves at worst some unused space, or a record that nobody uses.
        header.used = end
        self._mapping.view(offset, len(entry))[:] = entry
        header.newest_of_kind[kind_number] = offset
        header.newest_in_bucket[bucket] = offset
        return self._read(offset)[1]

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

    def _damaged(self) -> Damaged:
        self._is_damaged = True
        return Damaged()


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _reserve(descriptor: int, end: int) -> int:
    """Grows the file to at least `end`, and returns its size. Several workers may do so at once."""
    if end > _LARGEST:
        raise OSError("the state file is full")
    while (size := os.fstat(descriptor).st_size) < end:
        _grow(descriptor, size, max(end - size, _GROWTH))
    return size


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
