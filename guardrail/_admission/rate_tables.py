"""The tables of one guard's limits in one worker, and the news of counts that were dropped."""

import time
from functools import partial

from guardrail._admission.limit_status import open_status
from guardrail._cap.keyed import KeyedCap
from guardrail._cap.settings import Cap
from guardrail._config.counted import is_a_function
from guardrail._reporter import Reporter
from guardrail._routing.modes import NAMED, BoundRule, cluster_name
from guardrail._rules.settings import Clock, Settings
from guardrail._shared.status import DroppedCounts
from guardrail._shared.store import Store
from guardrail._shared.table import FIRST_SIZE, BucketTable
from guardrail.events import CountsDropped

_LASTING_FROM = 3600.0  # seconds; counts with a shorter period are soon made good after a restart
_ANNOUNCE_EVERY = 60.0


class RateTables:
    """Each limit has its own, so that one's flood of keys displaces none of another's."""

    def __init__(self, store: Store, settings: Settings, clock: Clock, reporter: Reporter) -> None:
        self._store, self._clock, self._reporter = store, clock, reporter
        self._most_entries, self._has_own_clock = settings.rate_table_size, bool(settings.clock)
        self.unix_time = settings.clock or time.time  # for calendar windows
        self._tables: dict[str, BucketTable] = {}

    def get(self, limit: str, rule: str, period: float) -> BucketTable:
        if (table := self._tables.get(limit)) is None:
            store, is_lasting = self._store, period >= _LASTING_FROM and not self._has_own_clock
            parts = store.parts(limit, FIRST_SIZE, is_lasting)
            on_dropped = partial(self._note_dropped, rule, store.record(DroppedCounts, rule))
            table = BucketTable(parts, store.lock, self._most_entries, on_dropped)
            table = self._tables.setdefault(limit, table)
        return table

    def keyed_cap(self, config: Cap, budget: BoundRule) -> KeyedCap:
        per = "function" if is_a_function(config.per) else config.per
        name = f"Cap {budget.key if budget.key.startswith(NAMED) else f'{per} {budget.key}'}"
        table, status = self.get(name, budget.name, 0.0), open_status(self._store, budget, config)
        return KeyedCap(
            cluster_name(budget, config), budget.name, config, table, self._store.workers, status
        )

    def _note_dropped(self, rule: str, record: DroppedCounts) -> None:
        record.count += 1
        if (now := self._clock()) >= record.quiet_until:
            record.quiet_until = now + _ANNOUNCE_EVERY
            event = CountsDropped(rule, record.count)
            self._store.deferred.append(partial(self._reporter.emit, event))
