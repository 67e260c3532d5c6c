"""Reads a connection's progress, and ends it. A descriptor is None if the server hides it."""

import socket
import struct
from contextlib import suppress

from guardrail._clients import libc
from guardrail._shared.discovery import borrowed

_TCP_INFO = 11
_BYTES = struct.Struct("=120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


def bytes_moved(descriptor: int | None) -> int | None:
    """How many bytes the client has sent and acknowledged. Only Linux tells, and only for TCP."""
    if descriptor is None or not libc.AVAILABLE:
        return None
    info = libc.socket_option(descriptor, socket.IPPROTO_TCP, _TCP_INFO, _BYTES.size)
    return (sum(_BYTES.unpack(info)) or None) if info else None


def shut_down(descriptor: int | None, how: int) -> None:
    """Ends any read, or any write too, that waits on it. The server then closes it as usual."""
    if descriptor is not None:
        with suppress(OSError), borrowed(descriptor) as connection:
            connection.shutdown(how)
