"""A cap for each client, key or user. It is exact across workers, and nobody waits for it.

Each worker that has requests of a key keeps one row for it, and the number in flight is the sum.
A row whose worker has gone counts for nothing, so there is no total to drift. The rows lie in the
same kind of table as a rate limit's. Use it under the store's lock.
"""

from hashlib import blake2b
from math import inf

from guardrail._clients.figures import LimitStatus
from guardrail._shared.bucket import CLEAR_AT, NEWEST, NEXT_EXPIRY, USED, Bucket
from guardrail._shared.table import KEY_SIZE, BucketTable
from guardrail._shared.workers import Workers

_WORKER, _WORKER_ID = NEWEST, NEXT_EXPIRY


class KeyedLimiter:
    """One worker's use of a cap for each key."""

    def __init__(self, table: BucketTable, workers: Workers, status: LimitStatus) -> None:
        self.status, self._table, self._workers = status, table, workers
        self.limit = 0  # the cap's, or the server's share of it

    def hashed(self, client: bytes) -> bytes:
        return blake2b(client, key=self._table.parts.secret, digest_size=KEY_SIZE).digest()

    def held(self, key: bytes) -> int:
        """Returns how many slots a hashed key has, in all workers."""
        return int(sum(row[USED] for row in self._rows(key)))

    def take(self, key: bytes) -> "Bucket | None":
        """Takes a slot, and returns the row that counts it, if it can. Raises `TableFull`."""
        rows, index = self._rows(key), self._workers.index
        if rows and sum(row[USED] for row in rows) >= self.limit:
            return None
        own = [row for row in rows if row[_WORKER] == index]
        if row := own[0] if own else self._new_row(key):  # uncounted, it must not run
            row[_WORKER], row[_WORKER_ID] = index, self._workers.table.changed_at[index]
            row[CLEAR_AT], row[USED] = inf, row[USED] + 1
            self.status.held[index] += 1
        return row

    def free(self, row: Bucket) -> None:
        row[USED] -= 1
        row[CLEAR_AT] = inf if row[USED] > 0 else 0.0
        self.status.held[self._workers.index] -= 1

    def _rows(self, key: bytes) -> list[Bucket]:
        return [row for row in self._table.find_all(key) if row[USED] and self._is_alive(row)]

    def _new_row(self, key: bytes) -> "Bucket | None":
        table = self._table
        for row in table.in_full_sets(key):
            if not self._is_alive(row):
                row[CLEAR_AT] = 0.0
        return table.take_free(key, table.buckets, 0.0)

    def _is_alive(self, row: Bucket) -> bool:
        return bool(self._workers.table.changed_at[int(row[_WORKER])] == row[_WORKER_ID])
