"""How much of its limits a route may use, from when it was cold until it is warm."""

from collections.abc import Callable
from ctypes import Structure, c_bool, c_double
from typing import NamedTuple

FIRST_SHARE = 1 / 3


class FirstRequest(Structure):
    """When the server had its first request under one `warm_up`. Its caches are cold until then."""

    _fields_ = [("has_come", c_bool), ("at", c_double)]

    def time(self, now: float) -> float:
        return float(self.at) if self.has_come else now


class Ramp(NamedTuple):
    """One rise. Routes whose ramps have one name share the part that it allows."""

    name: str
    seconds: float
    began: Callable[[float], float | None]  # given the time; None if it never has

    def share(self, now: float) -> float:
        return share_at(now, self.began(now), self.seconds)


def share_at(now: float, began: float | None, seconds: float) -> float:
    if began is None or now >= began + seconds:
        return 1.0
    return FIRST_SHARE + (1 - FIRST_SHARE) * max(0.0, now - began) / seconds
