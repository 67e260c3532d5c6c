"""Linux's socket calls, made on bare descriptors and without releasing the GIL.

None of them waits, and among busy threads it takes milliseconds to get the GIL back.
"""

import ctypes
import struct
import sys
from functools import cache
from typing import Any

AVAILABLE = sys.platform == "linux"

_POLL = struct.Struct("ihh")  # the descriptor, the events wanted, the events found
_POLLHUP, _DONT_WAIT = 0x10, 0x40
_LONGEST_REPLY = 4096


@cache
def _libc() -> Any:
    return ctypes.PyDLL(None)


def socket_option(descriptor: int, level: int, option: int, size: int) -> bytes | None:
    """The option's value, padded with zeros, or None if the socket has no such option."""
    value, length = ctypes.create_string_buffer(size), ctypes.c_uint(size)
    failed = _libc().getsockopt(descriptor, level, option, value, ctypes.byref(length))
    return None if failed else value.raw


def is_hung_up(descriptor: int) -> bool:
    """Whether a connection is closed in both directions. A half-close does not count."""
    entry = ctypes.create_string_buffer(_POLL.pack(descriptor, 0, 0))
    _libc().poll(entry, ctypes.c_ulong(1), 0)
    return bool(_POLL.unpack_from(entry)[2] & _POLLHUP)


def send(descriptor: int, message: bytes) -> None:
    _libc().send(descriptor, message, ctypes.c_size_t(len(message)), _DONT_WAIT)


def receive(descriptor: int) -> bytes:
    """The next datagram, or nothing if there is none."""
    reply = ctypes.create_string_buffer(_LONGEST_REPLY)
    size = _libc().recv(descriptor, reply, ctypes.c_size_t(_LONGEST_REPLY), _DONT_WAIT)
    return reply.raw[: max(0, size)]
