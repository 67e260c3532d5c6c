"""A file's shared memory, which a process can let go of while requests still point into it.

Detaching puts private zeros at the same addresses. Requests in flight then finish harmlessly, in
place of writing to a row that is now another worker's, or, in a forked child, its parent's.

Touching the mapping of a file that has been cut short raises SIGBUS, and no check made beforehand
can rule that out. So a handler detaches such a mapping and lets the access run again. Any other
SIGBUS goes to whoever had the signal before.
"""

import ctypes
import mmap
import signal
import threading
import weakref
from contextlib import suppress
from ctypes import c_char, c_int, c_long, c_size_t, c_void_p
from functools import cache

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs alike
_ZEROS = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED

_libc = ctypes.PyDLL(None)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
_earlier_action = ctypes.create_string_buffer(512)  # a struct sigaction, of any platform
_mappings: "weakref.WeakSet[FileMapping]" = weakref.WeakSet()


class FileMapping:
    def __init__(self, descriptor: int, size: int) -> None:
        self._map = mmap.mmap(descriptor, size)
        self._memory = memoryview(self._map)
        self._address = ctypes.addressof(c_char.from_buffer(self._memory))
        self._reached = 0
        self._rescued: set[tuple[int, int]] = set()
        self.is_detached = False
        _catch_bus_errors()
        _mappings.add(self)

    def view(self, start: int, size: int) -> memoryview:
        self._reached = max(self._reached, start + size)
        return self._memory[start : start + size]

    def detach(self) -> None:
        # Only as far as views reach: private memory is charged for, touched or not.
        self.is_detached = True
        _libc.mmap(self._address, self._reached, *_ZEROS, -1, 0)

    def rescue(self) -> bool:
        """Detaches it if its file is cut. A thread that faults again has another reason to."""
        attempt = threading.get_native_id(), self._reached
        if self._map.size() >= self._reached or attempt in self._rescued:
            return False
        self._rescued.add(attempt)
        self.detach()
        return True


def _on_bus_error(number: int) -> None:
    with suppress(Exception):
        if any(mapping.rescue() for mapping in _mappings):
            return
    _libc.sigaction(number, _earlier_action, None)
    signal.raise_signal(number)


@cache
def _catch_bus_errors() -> object:
    """Returns the handler, for the cache to keep alive."""
    # Python's own handlers run between bytecodes, which a faulting access never gets to.
    _libc.sigaction(signal.SIGBUS, None, _earlier_action)
    handler = ctypes.CFUNCTYPE(None, c_int)(_on_bus_error)
    _libc.signal(signal.SIGBUS, handler)
    return handler
