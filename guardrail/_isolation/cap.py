"""An isolated route's cap. Workers that share a queue share it, so it is a record.

    OFF      the route is not isolated
    PROBING  it is suspected of holding a pool that the guard cannot see. Its excess only waits
    ON       its excess is refused

A route that holds a known pool goes straight to ON. PROBING goes to ON once the harmed route is on
time, and to OFF if the cap has not helped. The cap falls while other routes are late, and rises
while they are on time. Below 1, it is the share of the time in which the route runs a request.
"""

from collections.abc import Iterator
from ctypes import Structure, c_bool, c_char, c_double, c_int32, c_uint32
from math import ceil, floor

OFF, PROBING, ON = range(3)
_FALL, _RISE = 3 / 4, 1 / 8
_LEAST = 1 / 4
_LONGEST_REST = 4.0  # seconds, so that a recovery is soon found
_MOST_ROUTES = 32


class Isolation(Structure):
    """One route's cap, and what it is for."""

    state: int
    cap: float
    _fields_ = [
        ("state", c_int32),
        ("key", c_uint32),
        ("victim", c_uint32),  # the key of the route that was harmed, if one was
        ("is_of_a_pool", c_bool),  # a known one
        ("cap", c_double),
        ("most", c_double),  # that the cap may be
        ("victim_wait", c_double),
        ("since", c_double),
        ("settled_at", c_double),  # the cap has held, unchanged, since then
        ("hit_at", c_double),
        ("rests_until", c_double),
        ("route", c_char * 200),
        ("cause", c_char * 400),
    ]

    def slots(self) -> int:
        return ceil(self.cap)

    def has_room(self, now: float, held: int) -> bool:
        return held < self.cap and now >= self.rests_until

    def fall(self, now: float) -> None:
        self.cap = max(1, floor(self.cap * _FALL)) if self.cap > 1 else max(_LEAST, self.cap / 2)
        self.settled_at = now

    def note_end(self, now: float, held: int, seconds: float) -> None:
        """Records that a request has ended, one of `held`, and lets the cap rise if it is time."""
        if held > self.slots():
            self.settled_at = now
        elif self.state == ON and self.hit_at > self.settled_at < now - 2 * seconds:
            step = self.cap if self.cap < 1 else ceil(self.cap * _RISE)
            self.cap, self.settled_at = min(self.most, self.cap + step), now
        if self.cap < 1:
            self.rests_until = now + min(_LONGEST_REST, seconds / self.cap - seconds)


class Isolations(Structure):
    """The routes that one worker has isolated, or all workers of a server together."""

    size: int
    _fields_ = [("size", c_int32), ("places", Isolation * _MOST_ROUTES)]

    def active(self) -> Iterator[Isolation]:
        return (each for each in self.places[: self.size] if each.state != OFF)

    def find(self, key: int) -> Isolation | None:
        return next((each for each in self.active() if each.key == key), None)

    def add(self, new: Isolation) -> Isolation | None:
        """Returns its place, or None if there is no room."""
        for index, each in enumerate(self.places):
            if each.state == OFF:
                self.places[index], self.size = new, max(self.size, index + 1)
                return self.find(new.key)
        return None

    def remove(self, isolation: Isolation) -> None:
        isolation.state = OFF
        while self.size and self.places[self.size - 1].state == OFF:
            self.size -= 1
