"""One worker's breakers that all servers share: the operations of breakers.lua."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from guardrail._breaker.circuit import HALF_OPEN, Circuit
from guardrail._breaker.member import Entry, Member, MemberRecord
from guardrail._core.context import GuardContext
from guardrail._redis.script import Operation

_KEYS = "breakers", "breaker_entries"
_Joined = tuple[Member, GuardContext]


class ClusterBreakers:
    """It outlives reloads and stores. `wake` asks for `due` and `follow` to be called soon."""

    def __init__(
        self, clock: Callable[[], float], is_usable: Callable[[], bool], wake: Callable[[], None]
    ) -> None:
        self._clock, self._is_usable, self.wake = clock, is_usable, wake
        self._members: dict[str, _Joined] = {}
        self._entries: dict[str, Entry] = {}  # also of routes that have had no request here
        self._replies = deque[Callable[[], None]]()

    def join(self, name: str, circuit: Circuit, context: GuardContext) -> None:
        record = context.store.record(MemberRecord, name)
        with context.store.lock:
            member = Member(circuit, record, lambda: not self._is_usable())
            circuit.has_turn = partial(self._has_turn, member, circuit)
            self._members[name] = member, context
            if entry := self._entries.get(name):
                member.follow(self._clock(), entry)

    def leave(self, is_leaving: Callable[[str], bool]) -> None:
        for name in filter(is_leaving, list(self._members)):
            self._members.pop(name, None)

    def read(self) -> Operation[Any]:
        """Returns the operation that fetches all entries, for a poll."""
        return self._operation(["breakers.read"], [], self._adopt_all)

    def due(self) -> list[Operation[Any]]:
        """Returns the decisions to tell of, and the turns to ask for."""
        operations = []
        for name, (member, context) in list(self._members.items()):
            if member.is_at_rest() or not self._is_usable():
                continue
            with context.store.lock:
                claim = member.claim(now := self._clock())
                decision = member.decision(now)
            if decision:
                stored = partial(self._stored, member, context, decision[0])
                operations.append(self._operation(["breakers.decide", name], decision[1], stored))
            elif claim:
                answered = partial(self._answered, member, context)
                operations.append(self._operation(["breakers.take_turn", name], claim, answered))
        return operations

    def follow(self) -> None:
        """Acts on Redis's replies. Listeners may run, so it must not be inside a round trip."""
        while self._replies:
            self._replies.popleft()()
        for store in {context.store for _, context in list(self._members.values())}:
            store.run_deferred()

    def _has_turn(self, member: Member, circuit: Circuit, now: float) -> bool:
        has_turn, record = member.has_turn(now), circuit.record
        if has_turn and record.state == HALF_OPEN and not any(record.probe_due[:]):
            self.wake()  # the turn may be still to be claimed
        return has_turn

    def _operation(
        self, call: list[object], arguments: list[object], act: Callable[[Any, float], None]
    ) -> Operation[Any]:
        def note(reply: Any) -> None:
            self._replies.append(partial(act, reply, self._clock()))
            self.wake()

        return Operation([*call, *arguments], _KEYS, note)

    def _adopt_all(self, replies: Any, at: float) -> None:
        self._entries = {name: x for name, x in list(self._entries.items()) if at < x.expires}
        for reply in replies or ():
            self._adopt(reply, at)

    def _stored(
        self, member: Member, context: GuardContext, number: int, reply: Any, at: float
    ) -> None:
        with context.store.lock:
            member.stored(number)
        self._adopt(reply, at)

    def _answered(self, member: Member, context: GuardContext, reply: Any, at: float) -> None:
        if reply:
            self._adopt(reply, at)
        else:
            with context.store.lock:
                member.go_on_alone(at)

    def _adopt(self, reply: list[Any], at: float) -> None:
        name, version, server, is_open, rounds, prober, *seconds = reply
        times = (at + each for each in seconds)
        entry = Entry(int(version), server, is_open, int(rounds), prober, *times)
        if entry.version < self._entries.get(name, entry).version:
            entry = self._entries[name]
        self._entries[name] = entry
        if joined := self._members.get(name):
            with joined[1].store.lock:
                joined[0].follow(self._clock(), entry)
