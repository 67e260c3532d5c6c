"""One worker's response caches, and their gates."""

from collections.abc import Iterable
from typing import NamedTuple

from guardrail._cache.gate import CacheGate, KeyGate, ThreadWaitGate, WriteGate
from guardrail._cache.lookup import CacheUse
from guardrail._cache.settings import ResponseCache
from guardrail._cache.store import ResponseStore
from guardrail._clients.keys import KeySources
from guardrail._config.owner import Owner
from guardrail._core.context import Feature, GuardContext
from guardrail._core.gate import Gate
from guardrail._core.request import SAFE_METHODS


class CacheGates(NamedTuple):
    """A route's gates, by their places in the row."""

    first: Gate | None = None
    after_rates: Gate | None = None
    last: Gate | None = None


class ResponseCaches(Feature):
    """Keeps each rule's responses through reloads, unless its `per` or its size changes."""

    def __init__(self) -> None:
        self._stores: dict[object, ResponseStore] = {}

    def configure(
        self,
        context: GuardContext,
        caches: Iterable[tuple[Owner, ResponseCache]],
        sources: KeySources,
    ) -> None:
        """Adopts the caches of new rules. Gates must then be made anew."""
        self._context, self._sources, before, self._stores = context, sources, self._stores, {}
        for owner, config in caches:
            found = before.get(key := _key(owner, config))
            self._stores[key] = ResponseStore(int(config.max_size)) if found is None else found

    def gates(
        self,
        route: str,
        method: str,
        cache: tuple[Owner, ResponseCache] | None,
        client_timeout: float | None,
    ) -> CacheGates:
        if method not in SAFE_METHODS and self._stores:
            return CacheGates(last=WriteGate([*self._stores.values()]))
        responses = self._stores.get(_key(*cache)) if cache else None
        if not cache or responses is None or method not in ("GET", "HEAD"):
            return CacheGates()
        context, (owner, config) = self._context, cache
        counters, is_shadow = context.counters(route), owner.mode == "shadow"
        use = CacheUse(context, config, responses, counters, client_timeout, is_shadow)
        return CacheGates(KeyGate(use, self._sources), CacheGate(use), ThreadWaitGate())


def _key(owner: Owner, config: ResponseCache) -> object:
    return owner.key, id(config.per) if callable(config.per) else config.per, config.max_size
