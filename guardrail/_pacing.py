"""Lets a long job in a thread share the interpreter with requests."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Python would take the interpreter away only after 5 ms, and a request needs it many times.
_WORK, _REST = 0.0003, 0.00001


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yields the items, with a rest whenever they have taken some time."""
    rest_at = time.monotonic() + _WORK
    for item in items:
        yield item
        if time.monotonic() >= rest_at:
            time.sleep(_REST)
            rest_at = time.monotonic() + _WORK
