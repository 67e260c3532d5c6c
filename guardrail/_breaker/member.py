"""One server's part in a breaker that the fleet shares. Use it under the store's lock.

Each server keeps its own breaker, and requests meet only that. What it decides for all clients goes
to Redis, and the latest decision there prevails.

A server probes only in its turn, which it asks for just before the cool-down ends, and keeps while
it has calls. No request waits for a turn, so where calls are rare each would find its turn over.
Hence a turn that nobody has asked for in a while is taken first, and claimed afterwards.
"""

import secrets
from collections.abc import Callable
from ctypes import Structure, c_char, c_double, c_int64
from math import inf
from typing import NamedTuple

from guardrail._breaker.circuit import CLOSED, Circuit

_TURN = 2.0  # seconds, so a prober that dies holds the others up for no longer
_RENEW_WITH = 1.25  # seconds of the turn left
_MARGIN = 0.25  # a turn ends this much sooner for its holder, whose news of it is not fresh
_UNCLAIMED_AFTER = 1.0
_BUSY_FOR = 1.0  # after a call
_ASK_AHEAD, _ASK_AHEAD_IF_BUSY = 0.3, 0.6  # so that a server with calls gets the first turn
_ASK_EVERY = 0.2
_RESEND_AFTER = 1.0
_KEPT_FOR = 600  # after its cool-down; a server that starts later knows nothing of an opening


class Entry(NamedTuple):
    """What Redis holds of a breaker. Its times are on the guard's clock."""

    version: int
    server: str  # that opened or closed it
    is_open: bool
    failed_rounds: int
    prober: str
    open_until: float
    turn_until: float
    expires: float


class MemberRecord(Structure):
    """What a server's workers have told the fleet of one breaker, and heard from it."""

    _fields_ = [
        ("server", c_char * 24),
        ("version", c_int64),  # of the entry that it follows
        ("decisions_stored", c_int64),
        ("decisions_sent", c_int64),
        ("resend_at", c_double),
        ("called_at", c_double),  # while it was not closed
        ("ask_at", c_double),
        ("asked_after", c_int64),  # the number of the opening whose first turn it has asked for
        ("own_turn_until", c_double),
        ("taken_until", c_double),  # the turn, by any server
    ]


class Member:
    """Ties a circuit to its entry in Redis."""

    def __init__(
        self, circuit: Circuit, record: MemberRecord, is_alone: Callable[[], bool]
    ) -> None:
        self._circuit, self._record, self._is_alone = circuit, record, is_alone
        if not record.server:
            record.server = secrets.token_hex(8).encode()
            record.called_at = record.ask_at = record.own_turn_until = record.taken_until = -inf
        self._server = record.server.decode()

    def has_turn(self, now: float) -> bool:
        """Records a call to a breaker that is open for all, and returns whether it may probe."""
        record = self._record
        record.called_at = now
        if now < record.own_turn_until or self._is_alone():
            return True
        return bool(now > max(record.taken_until, self._cools_at()) + _UNCLAIMED_AFTER)

    def is_at_rest(self) -> bool:
        """Guesses, with no lock, whether it has nothing to tell or to ask."""
        return self._circuit.record.state == CLOSED and not self._has_unstored()

    def decision(self, now: float) -> tuple[int, list[object]] | None:
        """Returns the number and the arguments of a decision that is to be sent now."""
        record, own = self._record, self._circuit.record
        is_under_way = record.decisions_sent == own.decisions and now < record.resend_at
        if is_under_way or not self._has_unstored():
            return None
        record.decisions_sent, record.resend_at = own.decisions, now + _RESEND_AFTER
        open_for = own.open_until - now if own.has_decided_to_open else 0
        what = own.has_decided_to_open, open_for, own.failed_rounds, _KEPT_FOR
        return own.decisions, [self._server, own.decisions, now - own.decided_at, *what]

    def stored(self, number: int) -> None:
        self._record.decisions_stored = max(self._record.decisions_stored, number)

    def claim(self, now: float) -> list[object] | None:
        """Returns the arguments with which to ask for the turn, if it is time to."""
        record, circuit, own = self._record, self._circuit, self._circuit.record
        if own.state == CLOSED or own.culprit or self._has_unstored() or now < record.ask_at:
            return None
        circuit.review(now)
        left = circuit.cool_down_left(now)
        is_busy = now < record.called_at + _BUSY_FOR or any(x > 0 for x in own.probe_due[:])
        if left > (_ASK_AHEAD_IF_BUSY if is_busy else _ASK_AHEAD):
            return None
        if now < record.own_turn_until:
            is_due = is_busy and record.own_turn_until - now < _RENEW_WITH
        else:
            is_due = is_busy and now >= record.taken_until
        if not is_due and record.asked_after == record.version:
            return None
        record.ask_at, record.asked_after = now + _ASK_EVERY, record.version
        return [self._server, record.version, left + _TURN]

    def follow(self, now: float, entry: Entry) -> None:
        """Adopts an entry, unless this server knows better."""
        record, circuit = self._record, self._circuit
        if self._has_unstored() or entry.version < record.version or now > entry.expires:
            return
        if entry.version > record.version:
            record.version = entry.version
            record.ask_at = record.own_turn_until = record.taken_until = -inf
            if entry.server != self._server and entry.is_open:
                circuit.open_with_fleet(now, entry.open_until, entry.failed_rounds)
            elif entry.server != self._server:
                circuit.close_with_fleet(now)
        if entry.prober and entry.turn_until >= record.taken_until:
            record.taken_until = entry.turn_until
            is_own = entry.prober == self._server
            record.own_turn_until = entry.turn_until - _MARGIN if is_own else -inf

    def go_on_alone(self, now: float) -> None:
        """Takes a turn that Redis cannot give, as it has lost the opening."""
        self._record.own_turn_until = max(now, self._cools_at()) + _TURN

    def _cools_at(self) -> float:
        return float(self._circuit.record.open_until)

    def _has_unstored(self) -> bool:
        return bool(self._circuit.record.decisions > self._record.decisions_stored)
