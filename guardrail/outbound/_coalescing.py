"""`coalesce=True`: the first of equal calls is made, and the others wait for its result.

They share its failure too. But if it ends for a reason of its caller's own, such as a cancellation
or a short deadline, the call that has waited longest takes over, and the rest wait for that one.
"""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from typing import Any

from guardrail._core.queue import Waiter
from guardrail._core.waits import Pause
from guardrail._introspection import is_on_an_event_loop
from guardrail.outbound._call import Call, Result
from guardrail.outbound._keys import Key
from guardrail.outbound._running import run, run_async

_Name = tuple[int, Key]  # with the process, as a forked child has none of its parent's threads
_leading = ContextVar[tuple["_Group", ...]]("guardrail coalesced calls", default=())


class _Member(Waiter):
    """One call in a group. Once it is `granted`, it has a result or else it leads."""

    def __init__(self) -> None:
        super().__init__(0, 0, 0.0, 0)
        self.result: Result | None = None


class _Group:
    """The equal calls that are in flight. The first of its members leads."""

    def __init__(self, name: _Name, groups: dict[_Name, "_Group"]) -> None:
        self._name, self._groups = name, groups
        self._members: dict[_Member, None] = {}
        self._lock = threading.RLock()  # the collector may close a member's coroutine
        self._is_over = False
        self.handovers = 0
        self.waits_for: list[_Group] = []  # those that its leader's own calls have joined

    def add(self, member: _Member) -> bool:
        """Returns False if the group has just ended."""
        with self._lock:
            if not self._is_over:
                member.granted = None if self._members else True
                self._members[member] = None
            return not self._is_over

    def remove(self, member: _Member, result: Result | None) -> None:
        """Takes a member out. A leader gives the others its result, or else one of them its job."""
        with self._lock:
            if member not in self._members:
                return
            del self._members[member]
            if not member.granted:
                return
            woken = [*self._members] if result else [*self._members][:1]
            if result or not woken:
                self._is_over = True
                self._members.clear()
                self._groups.pop(self._name, None)
            else:
                self.handovers += 1
            for each in woken:
                each.result, each.granted = result, True
        for each in woken:
            each.notify()

    def depends_on(self, others: tuple["_Group", ...]) -> bool:
        """Returns whether it cannot end before one of those has."""
        seen, unseen = set[_Group](), {self}
        while unseen:
            seen.add(group := unseen.pop())
            unseen |= {*group.waits_for} - seen
        return not seen.isdisjoint(others)


class Coalescer:
    """The calls of one function that are in flight in this process, by key."""

    def __init__(self) -> None:
        self._groups: dict[_Name, _Group] = {}

    def run(self, key: Key, call: Call, function: Callable[[], Any]) -> Any:
        if is_on_an_event_loop():  # the leader may need the loop that waiting would block
            return run(call, function)
        with self._joined(key) as (group, member):
            for pause in _pauses(call, group, member):
                pause.block()
            if member.result or not member.granted:
                return call.follow(member.result)
            with _lead(call, group, member):
                return run(call, function)

    async def run_async(self, key: Key, call: Call, function: Callable[[], Awaitable[Any]]) -> Any:
        with self._joined(key) as (group, member):
            for pause in _pauses(call, group, member):
                await pause.wait()
            if member.result or not member.granted:
                return call.follow(member.result)
            with _lead(call, group, member):
                return await run_async(call, function)

    @contextmanager
    def _joined(self, key: Key) -> Iterator[tuple[_Group, _Member]]:
        name, member, own = (os.getpid(), key), _Member(), _leading.get()
        while not (group := self._groups.setdefault(name, _Group(name, self._groups))).add(member):
            pass
        joined = group
        try:
            for each in own:  # first, so that one of two calls that close a circle will see it
                each.waits_for.append(joined)
            if own and group.depends_on(own):  # it would wait for itself, so it goes alone
                group.remove(member, None)
                (group := _Group(name, {})).add(member := _Member())
            yield group, member
        finally:
            group.remove(member, None)
            member.result = None
            for each in own:
                each.waits_for.remove(joined)


def _pauses(call: Call, group: _Group, member: _Member) -> Iterator[Pause]:
    """Yields a member's waits. A new leader gets a whole time-out, so the others wait anew."""
    seen = None
    while not member.granted and seen != group.handovers:
        seen, left = group.handovers, call.time_left()
        yield Pause(call.binding.runtime().store, inf if left is None else left, member)
        if not member.result and (member.granted or seen != group.handovers):
            call.start_clock()


@contextmanager
def _lead(call: Call, group: _Group, member: _Member) -> Iterator[None]:
    before = _leading.get()
    _leading.set((*before, group))
    try:
        yield
    except Exception as error:
        group.remove(member, call.to_share(error))
        raise
    else:
        group.remove(member, call.to_share(None))
    finally:
        if group in _leading.get():  # or else the collector is closing it, in another context
            _leading.set(before)
