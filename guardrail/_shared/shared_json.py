"""A small JSON list that workers and the command share, such as the overrides in force."""

import json
import struct
from typing import Any
from zlib import crc32

from guardrail._shared.store import Store

SIZE = 32_768
_HEAD = struct.Struct("III")  # a copy's version, and the length and checksum of its text


class SharedJson:
    """It is kept twice, and a write replaces the older copy, so a kill cannot leave half a list.

    Reading takes no lock. Processors such as Arm's may show a write's parts in any order, so a
    copy counts only if its checksum fits.
    """

    def __init__(self, store: Store, name: str, size: int = SIZE) -> None:
        self._size, each = size, _HEAD.size + size
        buffer = store.buffer("SharedJson", name, 2 * each)
        self._copies = buffer[:each], buffer[each:]

    def has_changed_since(self, version: int) -> bool:
        return any(_HEAD.unpack_from(copy)[0] > version for copy in self._copies)

    def read(self) -> tuple[int, list[Any]]:
        """The version, and the list."""
        while True:
            heads = [_HEAD.unpack_from(copy) for copy in self._copies]
            for version, length, checksum in sorted(heads, reverse=True):
                text = bytes(self._copies[version % 2][_HEAD.size : _HEAD.size + length])
                if version and crc32(text, version) == checksum:
                    return version, json.loads(text)
            if heads == [_HEAD.unpack_from(copy) for copy in self._copies]:
                return 0, []

    def write(self, items: list[Any]) -> None:
        """Call it under the store's lock. Raises ValueError if the list does not fit."""
        text = _encoded(items)
        if len(text) > self._size:
            raise ValueError(
                f"there is room for {self._size:,} bytes, and this takes {len(text):,}"
            )
        version = self.read()[0] + 1
        copy = self._copies[version % 2]
        copy[_HEAD.size : _HEAD.size + len(text)] = text
        copy[: _HEAD.size] = _HEAD.pack(version, len(text), crc32(text, version))

    def append(self, item: Any, keep: int) -> None:
        """Adds to a log, whose oldest entries give way. Call it under the store's lock."""
        items = [*self.read()[1], item][-keep:]
        while len(_encoded(items)) > self._size:
            del items[0]
        self.write(items)


def _encoded(items: list[Any]) -> bytes:
    return json.dumps(items, separators=(",", ":")).encode()
