"""One cap on concurrency, and its queue: by priority, then fairly between clients, across workers.

Each worker writes only its own count, and the number in flight is the sum. So there is no total to
drift when a worker is killed. Waiters stay in their own process. It publishes how many it has and
the rank of the first, and whoever frees a slot notifies the worker whose turn it is.

Fairness is by turns, as in start-time fair queueing: a client's waiter gets the turn after its last
one, and at the earliest the turn after the one being served. Within a turn, arrival decides.

Every method needs the store's lock. That includes `release`: without it, a worker that frees a
slot and one that starts to wait could each miss what the other has just written.
"""

from collections.abc import Set
from ctypes import Structure, c_bool, c_char, c_double, c_int32, c_int64, c_uint32, c_uint64

from guardrail._core.queue import LEVELS, Defer, Waiter, WaitQueue
from guardrail._shared.store import view_of
from guardrail._shared.workers import MOST_WORKERS, Workers

NO_CAP = 2**30
_LEVEL_STEP = 1e15  # above any turn, so that priority comes first
_CLIENTS = 64  # whose turns are kept. One that is forgotten had the earliest, and gains little
_REACTS_WITHIN = 0.05  # a worker that was notified this long ago is stopped, and loses its turn
_OTHERS_MOVE_WITHIN = 1.5  # seconds, after a change of store


class CapRecord(Structure):
    """The slots that each worker holds of one cap, and its waiters."""

    _fields_ = [
        ("rule", c_char * 256),  # these six are for snapshots:
        ("limit", c_int32),  # each worker obeys its own configuration
        ("is_for_all_servers", c_bool),
        ("is_shadow", c_bool),
        ("refusals", c_int64),
        ("awaiting_redis", c_int32 * MOST_WORKERS),  # of `held`
        ("workers_version", c_uint32),
        ("has_unleased", c_bool),  # requests from before it became a cluster cap may be left
        ("contended", c_int32),  # some worker may have waiters
        ("held", c_int32 * MOST_WORKERS),
        ("waiting", c_int32 * MOST_WORKERS),
        ("turn", c_int64),  # of the waiter that was last served
        ("clients", c_uint64 * _CLIENTS),
        ("last_turns", c_int64 * _CLIENTS),
        ("first_rank", c_double * 2 * MOST_WORKERS),
        ("notified_at", c_double * MOST_WORKERS),
        ("by_level", c_int32 * len(LEVELS) * MOST_WORKERS),  # `waiting`, by priority
        ("displaced", c_int32 * len(LEVELS) * MOST_WORKERS),  # of those, how many must give way
    ]

    def forget(self, indexes: Set[int]) -> None:
        for index in indexes:
            self.held[index] = self.waiting[index] = self.notified_at[index] = 0
            self.awaiting_redis[index] = 0
            self.by_level[index][:] = self.displaced[index][:] = [0] * len(LEVELS)


class CapLimiter:
    """One worker's use of a cap: taking and freeing slots, and its own part of the queue."""

    record: CapRecord
    _held: "memoryview[int]"
    _all_held: "memoryview[int]"

    def __init__(self, record: CapRecord, workers: Workers, defer: Defer) -> None:
        self._queue = WaitQueue(len(LEVELS), defer)
        self.queue_size: int | None = None
        self._awaiting_redis = self._own = self._limit = self._room = 0
        self._elsewhere, self._elsewhere_until = 0, 0.0
        self._use(record, workers)

    @property
    def limit(self) -> int:
        return self._limit

    @limit.setter
    def limit(self, limit: int) -> None:
        self._limit, self._room = limit, limit - max(0, self._elsewhere - self._held_by_others())

    def move_to(self, now: float, record: CapRecord, workers: Workers) -> None:
        """Takes its slots and waiters to another store, where the others' show only as they follow.

        Until then it leaves their slots free. Waiters show that these filled the cap.
        """
        filling = self._limit - self._own if self.has_waiters() else 0
        self._elsewhere = max(self._elsewhere, self._held_by_others(), filling)
        self._elsewhere_until = now + _OTHERS_MOVE_WITHIN
        self._use(record, workers)
        self.refresh(now)

    def is_idle(self) -> bool:
        """Returns whether this worker has nothing that waits for other workers."""
        return not (self._queue or self._elsewhere)

    def acquire(self, now: float, level: int) -> bool:
        """Takes a slot, if one is free beyond those that earlier waiters will have."""
        record = self.record
        ahead = self._ahead(now, _rank(level, _LEVEL_STEP - 1, now)) if record.contended else 0
        if self.take(ahead):
            return True
        if record.workers_version == self._table.version:
            return False
        self.refresh(now)
        return self.acquire(now, level)

    def take(self, reserved: int) -> bool:
        """Takes a slot, if one is free beyond so many."""
        # Taking before counting keeps the cap even if this worker is stopped in between.
        held, index = self._held, self._index
        held[index] = own = self._own + 1
        if len(self._all_held) != self._table.size:
            self._all_held = held[: self._table.size]
        if sum(self._all_held) + reserved <= self._room:
            self._own = own
            return True
        held[index] = own - 1
        return False

    def release(self, now: float) -> None:
        self._held[self._index] = self._own = self._own - 1
        if self.record.contended:
            self.refresh(now)

    def queue_room(self, blocks_a_thread: bool, limit: int) -> int:
        """Returns how many may wait: fewer where a waiter holds a thread, which caps protect."""
        if self.queue_size is not None:
            return self.queue_size
        return limit if blocks_a_thread else 10 * limit

    def enqueue(
        self, now: float, level: int, blocks_a_thread: bool, client: int = 0
    ) -> Waiter | None:
        """Returns None if the queue is full, and has nobody with a weaker claim to displace."""
        record, size = self.record, self._table.size
        room = self.queue_room(blocks_a_thread, self.limit)
        if not record.contended:
            record.last_turns[:] = [0] * _CLIENTS
        clients, turns = record.clients[:], record.last_turns[:]
        is_known = client in clients
        entry = clients.index(client) if is_known else turns.index(min(turns))
        # Bounded, or waiters that timed out would put their client back for ever.
        turn = max(record.turn, min(turns[entry] if is_known else 0, record.turn + room)) + 1
        if (waiting := sum(record.waiting[:size])) >= room:
            leaving = sum(sum(record.displaced[i][:]) for i in range(size) if record.waiting[i])
            if waiting - leaving >= room and not self._displace(level, turn):
                return None
        record.clients[entry], record.last_turns[entry] = client, turn
        waiter = self._queue.add(level, now, turn)
        self.dispatch(now)
        return waiter

    def leave(self, now: float, waiter: Waiter) -> None:
        """Takes a waiter that is still waiting out of the queue."""
        self._queue.remove(waiter)
        self.dispatch(now)

    def count_awaiting_redis(self, change: int) -> None:
        self._awaiting_redis += change
        self.record.awaiting_redis[self._index] = self._awaiting_redis

    def looks_full(self) -> bool:
        """Guesses, with no lock, whether a request would have to wait."""
        is_full = sum(self._held[: self._table.size]) >= self.limit
        return bool(self.record.contended or is_full)

    def held(self, now: float) -> int:
        self.refresh(now)
        return int(sum(self._held[: self._table.size]))

    def has_waiters(self) -> bool:
        """Returns whether any request waits in this worker."""
        return bool(self._queue)

    def refresh(self, now: float) -> None:
        """Frees what departed workers held, and serves whoever can have a slot now."""
        self._table.forget_departed(self.record)
        if self._elsewhere:
            if now > self._elsewhere_until or self._held_by_others() >= self._elsewhere:
                self._elsewhere = 0
            self.limit = self._limit
        if self.record.contended or self.has_waiters():
            self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Hands free slots to this worker's waiters, and notifies the workers whose turn it is."""
        record, own, size = self.record, self._index, self._table.size
        self._drop_displaced()
        self._publish()
        while first := self._queue.first():
            if not self.take(self._ahead(now, _rank(first.level, first.turn, first.since), own)):
                break
            self._queue.end_wait(first, granted=True)
            record.turn = max(record.turn, first.turn)
        self._publish()
        record.notified_at[own] = 0
        record.contended = any(record.waiting[:size])
        free = self.limit - sum(self._held[:size])
        if free > 0 and record.contended:
            others = [i for i in range(size) if i != own and self._is_in_line(now, i)]
            for other in sorted(others, key=lambda index: record.first_rank[index][:]):
                record.notified_at[other] = record.notified_at[other] or now
                self._workers.notify(other)
                # Those further back would only notify each other, over and over.
                if (free := free - record.waiting[other]) <= 0:
                    break

    def _use(self, record: CapRecord, workers: Workers) -> None:
        self.record, self._workers = record, workers
        self._table, self._index = workers.table, workers.index
        self._held = self._all_held = view_of(record, "held")  # the second ends at the last worker
        self._table.forget_departed(record)
        self._held[self._index] = self._own
        self.count_awaiting_redis(0)

    def _held_by_others(self) -> int:
        return int(sum(self._held[: self._table.size]) - self._held[self._index])

    def _is_in_line(self, now: float, index: int) -> bool:
        record = self.record
        is_stopped = 0 < record.notified_at[index] < now - _REACTS_WITHIN
        return bool(record.waiting[index]) and not is_stopped

    def _ahead(self, now: float, rank: list[float], own: int = MOST_WORKERS) -> int:
        """Returns how many wait in the workers whose first waiter comes before that rank."""
        record = self.record
        return sum(
            waiting
            for i, waiting in enumerate(record.waiting[: self._table.size])
            if waiting and (record.first_rank[i][:], i) < (rank, own) and self._is_in_line(now, i)
        )

    def _displace(self, level: int, turn: int) -> bool:
        """Asks for the place of a lower priority in any worker, or of a later turn in this one."""
        record, own = self.record, self._index
        for lower in range(len(LEVELS) - 1, level, -1):
            for index in (own, *range(self._table.size)):
                if record.by_level[index][lower] > record.displaced[index][lower]:
                    record.displaced[index][lower] += 1
                    if index != own:
                        self._workers.notify(index)
                    return True
        if is_later := any(last.turn > turn for last in self._queue.by_level[level][-1:]):
            record.displaced[own][level] += 1
            self._drop_displaced()
        return is_later

    def _drop_displaced(self) -> None:
        displaced = self.record.displaced[self._index]
        if any(counts := displaced[:]):
            for queue, count in zip(self._queue.by_level, counts, strict=True):
                for _ in range(min(count, len(queue))):
                    self._queue.end_wait(queue[-1], granted=False)
            displaced[:] = [0] * len(LEVELS)

    def _publish(self) -> None:
        record, own = self.record, self._index
        if first := self._queue.first():
            record.first_rank[own][:] = _rank(first.level, first.turn, first.since)
            record.contended = True
        record.by_level[own][:] = counts = list(map(len, self._queue.by_level))
        record.waiting[own] = sum(counts)


def _rank(level: int, turn: float, now: float) -> list[float]:
    """Returns a waiter's place in line among all workers' waiters, lowest first."""
    return [level * _LEVEL_STEP + turn, now]
