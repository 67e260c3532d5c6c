"""A cap for each client, key or user. It is exact across workers, and nobody waits for it.

Each worker that has requests of a key keeps one row for it, and the number in flight is the sum.
A row whose worker has gone counts for nothing, so there is no total to drift. The rows lie in the
same kind of table as a rate limit's. Use it under the store's lock.
"""

from hashlib import blake2b
from math import inf

from guardrail._cap.settings import Cap
from guardrail._shared.bucket import CLEAR_AT, NEWEST, NEXT_EXPIRY, USED, Bucket
from guardrail._shared.status import LimitStatus
from guardrail._shared.table import KEY_SIZE, BucketTable
from guardrail._shared.workers import Workers

_WORKER, _WORKER_ID = NEWEST, NEXT_EXPIRY


class KeyedCap:
    def __init__(
        self,
        name: str,
        rule: str,
        config: Cap,
        table: BucketTable,
        workers: Workers,
        status: LimitStatus,
    ) -> None:
        self.rule, self.status = rule, status
        self.name, self.config, self._table, self._workers = name, config, table, workers
        self.limit = config.limit  # or the server's share of it

    def key(self, client: bytes) -> bytes:
        return blake2b(client, key=self._table.parts.secret, digest_size=KEY_SIZE).digest()

    def held(self, key: bytes) -> list[Bucket]:
        """The rows of the living workers that hold slots of that key."""
        return [row for row in self._table.find_all(key) if row[USED] and self._is_alive(row)]

    def take(self, key: bytes) -> "Bucket | None":
        """The row that now counts the slot, if there is one. Raises `TableFull`."""
        rows, index = self.held(key), self._workers.index
        if sum(row[USED] for row in rows) >= self.limit:
            self.status.refusals += 1
            return None
        row = next((each for each in rows if each[_WORKER] == index), None) or self._new_row(key)
        if row:  # with none left, it cannot be counted, and so must not run
            row[_WORKER], row[_WORKER_ID] = index, self._workers.table.changed_at[index]
            row[CLEAR_AT], row[USED] = inf, row[USED] + 1
            self.status.held[index] += 1
        return row

    def free(self, row: Bucket) -> None:
        row[USED] -= 1
        row[CLEAR_AT] = inf if row[USED] > 0 else 0.0
        self.status.held[self._workers.index] -= 1

    def _new_row(self, key: bytes) -> "Bucket | None":
        table = self._table
        for row in table.in_full_sets(key):
            if not self._is_alive(row):
                row[CLEAR_AT] = 0.0
        return table.take_free(key, table.buckets, 0.0)

    def _is_alive(self, row: Bucket) -> bool:
        return bool(self._workers.table.changed_at[int(row[_WORKER])] == row[_WORKER_ID])


class KeyedSlot:
    """One request's claim on a keyed cap. It is taken and freed as a `CapLimiter`'s slot is."""

    __slots__ = ("cap", "client", "_key", "_row")

    def __init__(self, cap: KeyedCap, client: bytes) -> None:
        self.cap, self.client, self._key = cap, client, cap.key(client)
        self._row: Bucket | None = None

    def acquire(self, now: float, level: int) -> bool:
        self._row = self.cap.take(self._key)
        return self._row is not None

    def release(self, now: float) -> None:
        row, self._row = self._row, None
        if row:
            self.cap.free(row)
