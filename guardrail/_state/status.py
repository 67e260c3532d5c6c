"""What workers post for observers and for each other, apart from counts."""

import json
from ctypes import Structure, c_bool, c_char, c_double, c_int32, c_uint32, sizeof
from typing import Any

from guardrail._state.store import Store


class RouteNotice(Structure):
    """The configuration that a route's figures are read against."""

    _fields_ = [
        ("max_concurrency", c_int32),
        ("window_calls", c_int32),
        ("window", c_double),  # 0: the route has no breaker
        ("watches_slow_calls", c_bool),
        ("forced", c_char * 8),  # "open" or "close", by an override
    ]

    @property
    def window_shape(self) -> str:
        return f"{self.window_calls}calls" if self.window_calls else f"{self.window!r}s"


# The names of the boards.
ABOUT, OVERRIDES, TRANSITIONS = "about", "overrides", "transitions"


class WorkerNotice(Structure):
    _fields_ = [("signal", c_char * 16), ("overloaded", c_bool)]


class _BoardHead(Structure):
    _fields_ = [("version", c_uint32), ("lengths", c_uint32 * 2)]


class Board:
    """A small JSON list. It is written beside the old one, so a kill cannot leave half of it."""

    SIZE = 32_768

    def __init__(self, store: Store, name: str) -> None:
        # One record, so that a full disk cannot leave the head shared and the text private.
        buffer = store.buffer("Board", name, sizeof(_BoardHead) + 2 * self.SIZE)
        self._head, self._halves = _BoardHead.from_buffer(buffer), buffer[sizeof(_BoardHead) :]

    @property
    def version(self) -> int:
        return int(self._head.version)

    def read(self) -> list[Any]:
        while True:
            version = self.version
            start = version % 2 * self.SIZE
            text = bytes(self._halves[start : start + self._head.lengths[version % 2]])
            if version == self.version:
                return list(json.loads(text or b"[]"))

    def write(self, items: list[Any]) -> None:
        """Call it under the store's lock."""
        text = json.dumps(items, separators=(",", ":")).encode()
        if len(text) > self.SIZE:
            raise ValueError(f"there is room for {self.SIZE:,} bytes, and this takes {len(text):,}")
        half = (self.version + 1) % 2
        self._halves[half * self.SIZE : half * self.SIZE + len(text)] = text
        self._head.lengths[half] = len(text)
        self._head.version += 1

    def append(self, item: Any, keep: int) -> None:
        """Adds to a log, of which the oldest entries give way."""
        items = [*self.read(), item][-keep:]
        while len(json.dumps(items)) > self.SIZE:
            del items[0]
        self.write(items)
