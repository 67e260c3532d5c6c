"""The workers of one server, as the policies see them: each owns one row of every shared table."""

from collections.abc import Callable
from ctypes import Structure, c_int32, c_uint8
from dataclasses import dataclass

MOST_WORKERS = 256


class Roster(Structure):
    _fields_ = [
        ("rows", c_int32),  # how many rows have ever been used
        ("pids", c_int32 * MOST_WORKERS),  # 0: the row is free
        ("busy", c_uint8 * MOST_WORKERS),  # a single-threaded worker that is inside a request
    ]


@dataclass(frozen=True, slots=True)
class Crew:
    roster: Roster
    row: int
    ring: Callable[[int], None]  # asks the worker in that row to look at its queues
