"""A request's age, from Linux's TCP_INFO. It includes the time spent in the accept backlog."""

import socket
import struct

from guardrail._clients import libc
from guardrail._core.request import QueueWait

_TCP_INFO = 11
# The state; ms since our last data, the client's last data and its last packet; segments of data
# that we have sent.
_CONNECTION = struct.Struct("=B43xI4xII96xI")
_LISTENER = struct.Struct("=B23xII")  # the state; the queue's length (tcpi_unacked) and its limit
_RESET, _CLIENT_CLOSED, _LISTENING = 7, 8, 10
# A client may close its sending side with its request and still await the response. One that
# closes it this much later has given up.
_GAVE_UP_AFTER_MS = 50
_LATEST_ACK_MS = 250  # a client may delay an acknowledgement by 200 ms


def wait_of_descriptor(descriptor: int) -> QueueWait | None:
    """None for anything but a TCP socket."""
    info = libc.socket_option(descriptor, socket.IPPROTO_TCP, _TCP_INFO, _CONNECTION.size)
    return wait_from_info(info) if info else None


def wait_from_info(info: bytes) -> QueueWait | None:
    """None if the kernel keeps no times: gVisor reports zeros, with or without the state."""
    if not any(info[1:]):
        return None
    fields = _CONNECTION.unpack_from(info.ljust(_CONNECTION.size, b"\0"))
    state, since_sent, since_data, since_packet, segments_sent = fields
    # If we have sent data since the client's last byte, that byte came with an earlier request,
    # and its last packet may be a mere acknowledgement. In the same tick, either may be first.
    seconds = min(since_data, since_sent) / 1000 if segments_sent else since_data / 1000
    closed_after = since_data - since_packet
    if not segments_sent or since_sent > since_data:
        gave_up = closed_after >= _GAVE_UP_AFTER_MS
    else:
        gave_up = since_sent == since_data and closed_after >= _LATEST_ACK_MS
    if gave_up and state in (_CLIENT_CLOSED, _RESET):
        return QueueWait(seconds, left_after=closed_after / 1000)
    return QueueWait(seconds, left_after=seconds if state == _RESET else None)


def queue_length(listener: int) -> int | None:
    """How many connections a listening TCP socket has yet to accept."""
    info = libc.socket_option(listener, socket.IPPROTO_TCP, _TCP_INFO, _LISTENER.size)
    state, length, limit = _LISTENER.unpack(info) if info else (0, 0, 0)
    return length if state == _LISTENING and limit else None


def has_left(descriptor: int) -> bool:
    """Whether the client of a TCP or Unix connection has surely gone."""
    wait = wait_of_descriptor(descriptor)
    return wait.left_after is not None if wait else libc.is_hung_up(descriptor)
