"""Tells which calls of a function are equal, for `coalesce` and `last_good`."""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

from guardrail.outbound._binding import Binding
from guardrail.outbound._settings import Protection


class Key:
    """What equal calls have in common. Its hash stays, though the call may change an argument."""

    __slots__ = ("_parts", "_hash")

    def __init__(self, value: object) -> None:
        self._parts = _frozen(value)
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._parts == other._parts


def key_of(
    binding: Binding, protection: Protection, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Key | None:
    """Returns a call's key, or None if it needs none or can have none."""
    if not (protection.last_good or protection.coalesce):
        return None
    value = protection.key(*args, **kwargs) if protection.key else (args, sorted(kwargs.items()))
    try:
        return Key(value)
    except (TypeError, RecursionError):
        binding.runtime().reporter.once(
            f"last_good and coalesce of {binding.key!r} skip calls whose arguments are not "
            "hashable; pass a key= that returns something hashable"
        )
        return None


def _frozen(value: Any) -> Hashable:
    """Returns a hashable form. It has the type, since 1, 1.0 and True are equal and may differ."""
    kind: Any = type(value)
    if kind in (list, tuple):
        return kind, tuple(map(_frozen, value))
    if kind in (set, frozenset):
        return kind, frozenset(map(_frozen, value))
    if kind is dict:
        return kind, tuple(map(_frozen, value.items()))
    # An object that equals only itself, as a database session does, is never asked for once gone.
    if kind.__eq__ is object.__eq__ and kind.__weakrefoffset__:
        return kind, weakref.ref(value)
    return kind, value
