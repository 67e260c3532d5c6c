"""Lets objects start afresh in a forked child, whose parent's locks and threads are not its own."""

import os
import threading
import weakref
from typing import Protocol, TypeVar

T = TypeVar("T")


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_objects: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_process = os.getpid()
_locks: dict[int, threading.RLock] = {}


def watch_forks(instance: ForkAware) -> None:
    """Has its `after_fork` called in every child, for as long as it exists."""
    notice_fork()  # or what was made since would be taken for the parent's
    _objects.add(instance)


def instances_of(kind: type[T]) -> list[T]:
    """Returns the watched objects of a class that still exist."""
    return [each for each in list(_objects) if isinstance(each, kind)]


def notice_fork() -> None:
    """Acts on a fork since the last call. uWSGI forks in C, and so calls none of Python's hooks."""
    global _process
    if (pid := os.getpid()) != _process:
        with _locks.setdefault(pid, threading.RLock()):  # a new one, as the parent's may be held
            if pid != _process:
                for instance in list(_objects):
                    instance.after_fork()
                _process = pid


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)
