"""What stands in for a call that failed or was refused: its last good value, or a function."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from guardrail._adapter.exchange import current
from guardrail.outbound._binding import Binding
from guardrail.outbound._keys import Key
from guardrail.outbound._settings import Protection


class Fallbacks:
    """The fallback and the last good values of one protected function."""

    def __init__(self, binding: Binding, protection: Protection) -> None:
        self._binding, self._protection = binding, protection
        # Oldest first. There is no lock, since comparing keys runs the user's code.
        self._last_good: dict[Key | None, tuple[float, Any]] = {}

    def remember(self, key: Key | None, value: Any) -> None:
        if key is None or not self._protection.last_good:
            return
        known = self._last_good
        known.pop(key, None)
        known[key] = self._binding.runtime().clock(), value
        while len(known) > self._protection.last_good_size:
            with suppress(RuntimeError, StopIteration):  # another thread was quicker
                known.pop(next(iter(known)), None)

    def find(
        self, key: Key | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Callable[[], Any] | None:
        given = self._protection.fallback
        fallback: Callable[[], Any] | None = partial(given, *args, **kwargs) if given else None
        if (max_age := self._protection.last_good) and (found := self._last_good.get(key)):
            kept_at, value = found
            if 0 <= self._binding.runtime().clock() - kept_at <= max_age:
                fallback = lambda: value  # noqa: E731
        if fallback and (exchange := current.get()):
            exchange.note_work(self._binding.settings.name)
        return fallback

    def clear(self) -> None:
        self._last_good.clear()
