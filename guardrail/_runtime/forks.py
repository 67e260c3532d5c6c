"""Lets objects start afresh in a forked child, whose parent's locks and threads are not its own."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_objects: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()


def watch_forks(instance: ForkAware) -> None:
    """Has its `after_fork` called in every child, for as long as it exists."""
    _objects.add(instance)


def _after_fork() -> None:
    for instance in list(_objects):
        instance.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
