"""One cap on concurrency, and its queue: by priority, then arrival, across all workers.

Each worker writes only its own row, and the count in flight is the rows' sum. So there is no
total to drift when a worker is killed, and giving a slot back needs no lock between processes.
Waiters stay in their own process. It publishes how many it has and the rank of the first, and
whoever frees a slot rings the worker whose turn it is.
"""

from collections import OrderedDict
from collections.abc import Callable
from ctypes import Structure, c_char, c_double, c_int32

from guardrail._policies.cells import cells
from guardrail._state.workers import MOST_WORKERS, Crew

LEVELS = {"high": 0, "normal": 1, "low": 2}
_LEVEL_STEP = 1e10  # seconds; above any reading of the clock, so priority outranks arrival
_ANSWER_WITHIN = 0.05  # a worker that was rung this long ago is stopped, and loses its turn


class SlotRecord(Structure):
    _fields_ = [
        ("rule", c_char * 256),  # these two are for observers:
        ("limit", c_int32),  # each worker obeys its own configuration
        ("contended", c_int32),  # some worker may have waiters
        ("held", c_int32 * MOST_WORKERS),
        ("waiting", c_int32 * MOST_WORKERS),
        ("first_rank", c_double * MOST_WORKERS),
        ("rung_at", c_double * MOST_WORKERS),
        ("by_level", c_int32 * len(LEVELS) * MOST_WORKERS),  # `waiting`, by priority
        ("ousted", c_int32 * len(LEVELS) * MOST_WORKERS),  # of those, how many must give way
    ]

    def forget(self, row: int) -> None:
        self.held[row] = self.waiting[row] = 0
        self.rung_at[row] = 0
        self.by_level[row][:] = self.ousted[row][:] = [0] * len(LEVELS)


class Waiter:
    """`granted` is None while it waits, and False if it lost its place to a higher priority."""

    __slots__ = ("level", "rank", "granted", "wake")

    def __init__(self, level: int, now: float) -> None:
        self.level = level
        self.rank = level * _LEVEL_STEP + now
        self.granted: bool | None = None
        self.wake: Callable[[], object] | None = None

    def notify(self) -> None:
        if wake := self.wake:
            wake()


class Slots:
    def __init__(
        self, record: SlotRecord, crew: Crew, later: Callable[[Callable[[], object]], None]
    ) -> None:
        """`later` runs a function once the caller's lock is released."""
        self.record, self._crew, self._later = record, crew, later
        self._row, self._roster = crew.row, crew.roster
        self._held, self._contended = cells(record, "held"), cells(record, "contended")
        self._rows = cells(crew.roster, "rows")
        self._queues: list[OrderedDict[Waiter, None]] = [OrderedDict() for _ in LEVELS]
        self.limit = 0
        self.queue_size: int | None = None

    def take(self, now: float, level: int, claims: int | None = None) -> bool:
        """Takes a slot if one is free beyond the `claims`: by default, earlier waiters'."""
        if claims is None:
            claims = self._ahead(now, level * _LEVEL_STEP + now) if self._contended[0] else 0
        # Claiming before counting keeps the cap even when a stopped worker has the lock.
        held = self._held
        held[self._row] += 1
        if sum(held[: self._rows[0]]) + claims <= self.limit:
            return True
        held[self._row] -= 1
        return False

    def give_back(self) -> bool:
        """Says whether to `dispatch`."""
        self._held[self._row] -= 1
        return self._contended[0]  # type: ignore[no-any-return]

    def room_to_wait(self, blocks_a_thread: bool) -> int:
        """A WSGI waiter occupies the very thing that a cap protects, so fewer may wait."""
        if self.queue_size is not None:
            return self.queue_size
        return self.limit if blocks_a_thread else 10 * self.limit

    def enqueue(self, now: float, level: int, blocks_a_thread: bool) -> Waiter | None:
        record, rows = self.record, self._roster.rows
        room = self.room_to_wait(blocks_a_thread)
        if (waiting := sum(record.waiting[:rows])) >= room:
            leaving = sum(sum(record.ousted[row][:]) for row in range(rows) if record.waiting[row])
            if waiting - leaving >= room and not self._displace(level):
                return None
        waiter = Waiter(level, now)
        self._queues[level][waiter] = None
        self.dispatch(now)
        return waiter

    def leave(self, now: float, waiter: Waiter) -> None:
        """Takes a waiter that has not been answered out of the queue."""
        del self._queues[waiter.level][waiter]
        self.dispatch(now)

    def needs_dispatch(self) -> bool:
        """Another worker's waiters count too: if it is stopped, only a ring can show that."""
        return bool(self.record.contended) or any(self._queues)

    def dispatch(self, now: float) -> None:
        """Hands free slots to this worker's waiters, and rings the workers whose turn it is."""
        record, row = self.record, self._row
        self._drop_ousted()
        self._publish()
        while (first := self._first()) and self.take(now, 0, self._ahead(now, first.rank, row)):
            self._answer(first, granted=True)
        self._publish()
        record.rung_at[row] = 0
        rows = range(self._roster.rows)
        record.contended = any(record.waiting[: len(rows)])
        free = self.limit - sum(self._held[: len(rows)])
        if free > 0 and record.contended:
            others = [other for other in rows if other != row and self._has_claim(now, other)]
            for other in sorted(others, key=record.first_rank.__getitem__):
                record.rung_at[other] = record.rung_at[other] or now
                self._crew.ring(other)
                # Those further back would only ring each other, over and over.
                if (free := free - record.waiting[other]) <= 0:
                    break

    def _has_claim(self, now: float, row: int) -> bool:
        record = self.record
        return bool(record.waiting[row]) and not 0 < record.rung_at[row] < now - _ANSWER_WITHIN

    def _ahead(self, now: float, rank: float, but: int = MOST_WORKERS) -> int:
        record = self.record
        return sum(
            waiting
            for row, waiting in enumerate(record.waiting[: self._roster.rows])
            if waiting and (record.first_rank[row], row) < (rank, but) and self._has_claim(now, row)
        )

    def _first(self) -> Waiter | None:
        for queue in self._queues:
            if queue:
                return next(iter(queue))
        return None

    def _displace(self, level: int) -> bool:
        """Asks for the place of a waiter of the lowest priority below `level`, in any worker."""
        record = self.record
        for lower in range(len(LEVELS) - 1, level, -1):
            for row in (self._row, *range(self._roster.rows)):
                if record.by_level[row][lower] > record.ousted[row][lower]:
                    record.ousted[row][lower] += 1
                    if row != self._row:
                        self._crew.ring(row)
                    return True
        return False

    def _drop_ousted(self) -> None:
        ousted = self.record.ousted[self._row]
        if any(counts := ousted[:]):
            for queue, count in zip(self._queues, counts, strict=True):
                for _ in range(min(count, len(queue))):
                    self._answer(next(reversed(queue)), granted=False)
            ousted[:] = [0] * len(LEVELS)

    def _answer(self, waiter: Waiter, granted: bool) -> None:
        del self._queues[waiter.level][waiter]
        waiter.granted = granted
        self._later(waiter.notify)

    def _publish(self) -> None:
        record = self.record
        if first := self._first():
            record.first_rank[self._row] = first.rank
            record.contended = True
        record.by_level[self._row][:] = counts = list(map(len, self._queues))
        record.waiting[self._row] = sum(counts)
