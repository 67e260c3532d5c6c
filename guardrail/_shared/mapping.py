"""Maps a growing file into memory, a segment at a time, as its parts are asked for.

The `mmap` module cannot serve: it maps nothing past a file's present end, keeps a descriptor for
each mapping, and cannot swap a mapping for private memory.
"""

import ctypes
import mmap
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

_FIRST_SEGMENT = 1 << 20  # each later one doubles what is mapped, so that they stay few
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs alike
_MAP_FAILED = c_void_p(-1).value

_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]


class FileMapping:
    """The mapped parts of one file. Each stays mapped for as long as a view of it exists."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._parts: dict[tuple[int, int], memoryview] = {}

    def view(self, offset: int, size: int) -> memoryview:
        """Those bytes of the file. Touching any that the file does not have raises SIGBUS."""
        end = max(_FIRST_SEGMENT, 1 << offset.bit_length())
        start = end // 2 if end > _FIRST_SEGMENT else 0
        if offset + size > end:  # it lies across segments, and so gets a mapping of its own
            start, end = offset - offset % mmap.PAGESIZE, offset + size
        if (part := self._parts.get((start, end))) is None:
            part = self._parts.setdefault((start, end), self._map(start, end - start))
        return part[offset - start : offset - start + size]

    def detach(self) -> None:
        """Puts private zeros at the same addresses.

        Requests in flight then finish harmlessly. Otherwise they would write at an index that is
        now another worker's or, in a forked child, its parent's.
        """
        self._descriptor = -1
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        for part in list(self._parts.values()):
            address = ctypes.addressof(ctypes.c_char.from_buffer(part))
            _libc.mmap(address, len(part), _READ_WRITE, flags, -1, 0)

    def _map(self, offset: int, size: int) -> memoryview:
        address = _libc.mmap(None, size, _READ_WRITE, mmap.MAP_SHARED, self._descriptor, offset)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), "the state file could not be mapped into memory")
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, _libc.munmap, address, size).atexit = False
        return memoryview(memory).cast("B")
