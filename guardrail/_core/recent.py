"""The refusals of the last minute, second by second, so that nobody has to be watching."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from ctypes import Structure, c_double, c_int64, c_uint32
from dataclasses import dataclass
from functools import partial
from math import floor

from guardrail._core.counters import REASONS
from guardrail._pacing import paced
from guardrail._shared.store import Store

PERIOD = 60  # seconds

Kind = tuple[str, int, bool, str | None, str | None]  # route, reason, shadow, rule and limit


@dataclass(frozen=True, slots=True)
class RecentRefusals:
    """A route's refusals in the last minute that had one reason, rule and limit."""

    reason: str
    shadow: bool  # these ran
    rule: str | None  # this and the next are as in `RequestRefused`
    limit: str | None
    counts: Mapping[int, int]  # by their second in Unix time


class RefusalRing(Structure):
    """One worker's refusals of one `Kind`. A later worker with its index counts on."""

    latest: int  # the second, on the guard's clock, of the last refusal
    _fields_ = [("latest", c_int64), ("counts", c_uint32 * PERIOD)]

    def add(self, second: int) -> None:
        if second > self.latest or not self.latest:
            for passed in range(max(self.latest + 1, second - PERIOD + 1), second + 1):
                self.counts[passed % PERIOD] = 0
            self.latest = second
        if second > self.latest - PERIOD:
            self.counts[second % PERIOD] += 1

    def up_to(self, second: int) -> dict[int, int]:
        """Returns the counts of the period that ends with that second, and any later ones."""
        seconds = range(max(second, self.latest) - PERIOD + 1, self.latest + 1)
        return {each: count for each in seconds if (count := self.counts[each % PERIOD])}


class StartRecord(Structure):
    """When the first worker began to count, in Unix time."""

    _fields_ = [("at", c_double)]


class RefusalLog:
    """Writes one worker's refusals. Only a kind that has occurred takes any memory."""

    def __init__(self, store: Store) -> None:
        self._store, self._rings = store, dict[Kind, RefusalRing]()
        start = store.record(StartRecord, "")
        start.at = start.at or time.time()

    def add(self, kind: Kind, now: float) -> None:
        """Counts a refusal. Call it under the thread lock."""
        if (ring := self._rings.get(kind)) is not None:
            ring.add(floor(now))
        else:  # asking for a record takes the lock
            self._store.deferred.append(partial(self._add_first, kind, now))

    def _add_first(self, kind: Kind, now: float) -> None:
        ring = self._store.record(RefusalRing, json.dumps([self._store.workers.index, *kind]))
        with self._store.thread_lock:
            self._rings.setdefault(kind, ring).add(floor(now))


def read_recent_refusals(store: Store, now: float) -> dict[str, tuple[RecentRefusals, ...]]:
    """Returns all workers' recent refusals, by route. `now` is on the guard's clock."""
    to_unix, found = round(time.time() - now), defaultdict[str, list[RecentRefusals]](list)
    for name, ring in paced(store.records(RefusalRing)):
        if counts := RefusalRing.from_buffer_copy(ring).up_to(floor(now)):
            _, route, reason, is_shadow, rule, limit = json.loads(name)
            counts = {second + to_unix: count for second, count in counts.items()}
            found[route].append(RecentRefusals(REASONS[reason], is_shadow, rule, limit, counts))
    return {route: total_of_refusals(each) for route, each in found.items()}


def total_of_refusals(refusals: Iterable[RecentRefusals]) -> tuple[RecentRefusals, ...]:
    """Adds up those that differ only in their counts."""
    totals = defaultdict[tuple[str, bool, str | None, str | None], Counter[int]](Counter)
    for each in refusals:
        totals[each.reason, each.shadow, each.rule, each.limit].update(each.counts)
    return tuple(RecentRefusals(*kind, dict(counts)) for kind, counts in totals.items())
