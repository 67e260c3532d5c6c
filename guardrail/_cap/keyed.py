"""A cap for each client, key or user. It is exact across workers, and nobody waits for it.

Each worker that has requests of a key keeps one row for it, and the number in flight is the sum.
A row whose worker has gone counts for nothing, so there is no total to drift. The rows lie in the
same kind of table as a rate limit's. Use it under the store's lock.
"""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from math import inf

from guardrail._clients.figures import LimitStatus
from guardrail._shared.bucket import CLEAR_AT, NEWEST, NEXT_EXPIRY, USED, Bucket, blank
from guardrail._shared.table import KEY_SIZE, BucketTable
from guardrail._shared.workers import Workers

_WORKER, _WORKER_ID = NEWEST, NEXT_EXPIRY


@dataclass(slots=True)
class _Slots:
    """What this worker holds for one client, and the row that tells the other workers."""

    row: Bucket
    count: int = 0


class KeyedLimiter:
    """One worker's use of a cap for each key. It outlives reloads and stores."""

    status: LimitStatus
    _table: BucketTable
    _workers: Workers

    def __init__(self, on_unshared: Callable[[], object]) -> None:
        """`on_unshared` is called for a key that only this worker counts, for want of memory."""
        self.limit = self._held = 0  # the first is the cap's, or the server's share of it
        self._own: dict[bytes, _Slots] = {}
        self._on_unshared = on_unshared

    def use(self, table: BucketTable, workers: Workers, status: LimitStatus) -> None:
        """Takes its slots to that table. Raises `TableFull`, and must then be called again."""
        if self._held:
            self.status.held[self._workers.index] = 0
        self.status, status.held[workers.index] = status, self._held
        self._table, self._workers = table, workers
        for client, slots in self._own.items():
            own = [x for x in self._rows(self._hashed(client)) if x[_WORKER] == workers.index]
            slots.row = own[0] if own else self._new_row(self._hashed(client)) or blank()
            slots.row[USED] = slots.count

    def held(self, client: bytes) -> int:
        """Returns how many slots a client has, in all workers."""
        return self._held_by(client, self._hashed(client))

    def take(self, client: bytes) -> bool:
        """Takes a slot, if it can. Raises `TableFull`."""
        if self._held_by(client, key := self._hashed(client)) >= self.limit:
            return False
        if (slots := self._own.get(client)) is None:
            if (row := self._new_row(key)) is None:
                if not self._table.lacks_memory():
                    return False  # at the table's bound; uncounted, it must not run
                self._on_unshared()
            slots = self._own[client] = _Slots(row or blank())
        self._count(slots, 1)
        return True

    def free(self, client: bytes) -> None:
        self._count(slots := self._own[client], -1)
        if not slots.count:
            slots.row[CLEAR_AT] = 0.0
            del self._own[client]

    def _count(self, slots: _Slots, change: int) -> None:
        slots.row[USED] = slots.count = slots.count + change
        self.status.held[self._workers.index] = self._held = self._held + change

    def _hashed(self, client: bytes) -> bytes:
        return blake2b(client, key=self._table.parts.secret, digest_size=KEY_SIZE).digest()

    def _held_by(self, client: bytes, key: bytes) -> int:
        own, index = self._own.get(client), self._workers.index
        others = sum(row[USED] for row in self._rows(key) if row[_WORKER] != index)
        return int(others) + (own.count if own else 0)

    def _rows(self, key: bytes) -> list[Bucket]:
        return [row for row in self._table.find_all(key) if row[USED] and self._is_alive(row)]

    def _new_row(self, key: bytes) -> "Bucket | None":
        table, index = self._table, self._workers.index
        for each in table.in_full_sets(key):
            if not self._is_alive(each):
                each[CLEAR_AT] = 0.0
        if row := table.take_free(key, table.buckets, 0.0):
            row[_WORKER], row[_WORKER_ID] = index, self._workers.table.changed_at[index]
            row[CLEAR_AT] = inf
        return row

    def _is_alive(self, row: Bucket) -> bool:
        return bool(self._workers.table.changed_at[int(row[_WORKER])] == row[_WORKER_ID])
