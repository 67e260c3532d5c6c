"""One rule's responses in one worker, and its requests in flight. Use it under the thread lock."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from cachetools import LRUCache

from guardrail._cache.keys import Asked
from guardrail._cache.sharing import Terms
from guardrail._core.queue import Waiter
from guardrail._core.response import Response

_LARGEST_BODY = 2**20
_OF_AN_ITEM, _OF_A_HEADER = 900, 400  # bytes that Python takes beyond the text itself


class Stored(NamedTuple):
    """A response that others may get."""

    response: Response
    terms: Terms
    key: Hashable  # its request's variant
    at: float

    def suits(self, asked: Asked) -> bool:
        return asked.variant(self.terms.vary, self.terms.is_public) == self.key


class Known(NamedTuple):
    """What a resource's last shared response said of who may get it."""

    vary: tuple[str, ...] = ()
    is_public: bool = False


class Unshared(NamedTuple):
    """A variant's last response could not be shared, so its requests need not wait for one."""

    until: float


class _Item(NamedTuple):
    path: str
    size: int
    value: Stored | Known | Unshared


@dataclass(slots=True, eq=False)
class Flight:
    """Equal requests in flight: those that run the handler, and those that wait for them."""

    key: Hashable
    path: str
    led_at: float = -inf  # when its latest leader began
    leaders: int = 0
    waiters: set[Waiter] = field(default_factory=set)
    is_over: bool = False
    result: Stored | None = None
    failure: str | None = None  # its reason


class ResponseStore(LRUCache[Hashable, _Item]):
    """Forgets what was used longest ago, to stay within its size in bytes."""

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size, lambda item: item.size)
        self.largest_body = min(_LARGEST_BODY, max_size // 4)
        self.flights: dict[Hashable, Flight] = {}
        self.running: dict[object, str] = {}  # paths, by the requests whose responses may be kept
        self._by_path: dict[str, set[Hashable]] = {}

    def __delitem__(self, key: Hashable) -> None:
        keys = self._by_path[path := self[key].path]
        keys.remove(key)
        if not keys:
            del self._by_path[path]
        super().__delitem__(key)

    def known(self, asked: Asked) -> Known:
        found = self._value(asked.resource)
        return found if isinstance(found, Known) else Known()

    def find(self, key: Hashable) -> Stored | None:
        return found if isinstance(found := self._value(key), Stored) else None

    def is_unshared(self, key: Hashable, now: float) -> bool:
        return isinstance(found := self._value((Unshared, key)), Unshared) and now < found.until

    def learn(self, asked: Asked, terms: Terms) -> None:
        if (known := Known(terms.vary, terms.is_public)) != self.known(asked):
            self._put(asked, asked.resource, known, ascii(terms.vary))

    def keep(self, asked: Asked, stored: Stored) -> None:
        response = stored.response
        size = len(response.body) + sum(_OF_A_HEADER + 2 * len(a + b) for a, b in response.headers)
        self._put(asked, stored.key, stored, "", size)

    def mark_unshared(self, asked: Asked, key: Hashable, until: float) -> None:
        self._put(asked, (Unshared, key), Unshared(until), "")

    def forget(self, key: Hashable) -> None:
        self.pop(key, None)
        self.pop((Unshared, key), None)

    def invalidate(self, path: str) -> None:
        """Forgets a path's responses, with those that are being made."""
        for key in list(self._by_path.get(path, ())):
            del self[key]
        self.running = {each: own for each, own in self.running.items() if own != path}
        self.flights = {key: each for key, each in self.flights.items() if each.path != path}

    def _value(self, key: Hashable) -> Stored | Known | Unshared | None:
        try:
            return self[key].value
        except KeyError:
            return None

    def _put(
        self,
        asked: Asked,
        key: Hashable,
        value: Stored | Known | Unshared,
        text: str,
        size: int = 0,
    ) -> None:
        self.forget(key)
        size += _OF_AN_ITEM + len(ascii((key, asked.path))) + len(text)
        if size <= self.maxsize / 2:
            self[key] = _Item(asked.path, size, value)
            self._by_path.setdefault(asked.path, set()).add(key)
