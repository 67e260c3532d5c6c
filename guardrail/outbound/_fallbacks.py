"""What stands in for a call that failed or was refused: its last good value, or a function."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from guardrail._adapter.exchange import current
from guardrail.outbound._binding import Binding
from guardrail.outbound._settings import Protection


class Fallbacks:
    """The fallback and the last good values of one protected function."""

    def __init__(self, binding: Binding, protection: Protection) -> None:
        self._binding, self._protection = binding, protection
        # Oldest first. There is no lock, since hashing a key runs the user's code.
        self._last_good: dict[Hashable, tuple[float, Any]] = {}

    def key(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable | None:
        """The key for `last_good`. Take it before the call, which may change its arguments."""
        if not self._protection.last_good:
            return None
        try:
            hash(key := (_frozen(args), _frozen(dict(sorted(kwargs.items())))))
        except (TypeError, RecursionError):
            self._binding.runtime().reporter.once(
                f"last_good of {self._binding.key!r} skips calls whose arguments are not hashable"
            )
            return None
        return key

    def remember(self, key: Hashable | None, value: Any) -> None:
        if key is None:
            return
        known = self._last_good
        known.pop(key, None)
        known[key] = self._binding.runtime().clock(), value
        while len(known) > self._protection.last_good_size:
            with suppress(RuntimeError, StopIteration):  # another thread was quicker
                known.pop(next(iter(known)), None)

    def find(
        self, key: Hashable | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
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


def _frozen(value: Any) -> Hashable:
    """A hashable form. It has the type, since 1, 1.0 and True are equal and yet may differ."""
    kind: Any = type(value)
    if kind in (list, tuple):
        return kind, tuple(map(_frozen, value))
    if kind in (set, frozenset):
        return kind, frozenset(map(_frozen, value))
    if kind is dict:
        return kind, tuple(map(_frozen, value.items()))
    return kind, value
