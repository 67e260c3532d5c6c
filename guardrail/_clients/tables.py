"""The tables of one guard's limits in one worker, and the news of counts that were dropped."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Structure, c_double, c_int64
from functools import partial

from guardrail._config.values import Clock
from guardrail._reporter import Reporter
from guardrail._shared.parts import HEADER_SIZE
from guardrail._shared.store import Store
from guardrail._shared.table import FIRST_SIZE, BucketTable
from guardrail.events import CountsDropped

_ANNOUNCE_EVERY = 60.0


class DroppedCounts(Structure):
    """How many clients of one rule's rate limits their tables, or Redis, have forgotten."""

    _fields_ = [("count", c_int64), ("quiet_until", c_double)]


class ClientTables:
    """Gives each limit a table of its own, so that one's flood of keys displaces no other's."""

    def __init__(self, store: Store, clock: Clock, reporter: Reporter, most_entries: int) -> None:
        self._store, self._clock, self._reporter = store, clock, reporter
        self._most_entries = most_entries
        self._tables: dict[str, BucketTable] = {}
        self._dropped: dict[str, DroppedCounts] = {}  # by rule

    def get(self, limit: str, rule: str | None, is_lasting: bool = False) -> BucketTable:
        """Returns a limit's table. If it `is_lasting`, a server finds it again after a restart.

        With no `rule`, it holds only copies, and what it drops is no news.
        """
        if (table := self._tables.get(limit)) is None:
            store = self._store
            parts = store.parts(limit, FIRST_SIZE, is_lasting)
            if rule is not None:
                self._dropped[rule] = store.record(DroppedCounts, rule)
            on_dropped = partial(self.note_dropped, rule, "workers")
            table = BucketTable(parts, store.lock, self._most_entries, on_dropped)
            table = self._tables.setdefault(limit, table)
        return table

    @contextmanager
    def memory(self, name: str, size: int, is_lasting: bool) -> Iterator[memoryview]:
        """Yields, under the store's lock, a header and so many bytes that last as a table would."""
        parts = self._store.parts(name, size, is_lasting)
        with self._store.lock:
            yield parts.find(0, HEADER_SIZE + size)

    def note_dropped(self, rule: str | None, store: str) -> None:
        """Records that a store has forgotten a client. Call it under the store's lock."""
        if rule is None:
            return
        record = self._dropped[rule]
        record.count += 1
        if (now := self._clock()) >= record.quiet_until:
            record.quiet_until = now + _ANNOUNCE_EVERY
            event = CountsDropped(rule, record.count, store)
            self._store.deferred.append(partial(self._reporter.emit, event))
