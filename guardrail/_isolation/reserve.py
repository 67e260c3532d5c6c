"""The last quarter of a pool. Once every thread hangs, the guard can decide nothing more.

So a request waits for the reserve while most of the pool has requests that may never end, some of
them its own route's. Such a wait can be ended at any time, which a hung request cannot. It is over
as soon as one of them ends, since that shows how long they take.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from guardrail._core.latency import late_after
from guardrail._core.request import CLIENT_TIMEOUT
from guardrail._isolation.pools import Holder
from guardrail._isolation.usage import LONG, RouteUsage

# A hang can fill a pool before any request is overdue. So a quick route also waits, as a
# precaution, when it holds most of the pool. That may add at most this share to its latency.
_PRECAUTION = 0.02
_MOST_CREDIT = 2 * LONG
_A_QUEUE = 0.025  # seconds
_LEAST_UNKNOWN = 3  # requests of a route that has never responded
IN_USE_FOR = 300.0  # seconds after a route's last request


@dataclass(slots=True, eq=False)
class Waiting:
    """A request that may not start yet."""

    since: float
    behind: set[Holder] = field(default_factory=set)  # its route's requests, as last seen
    has_seen_an_end: bool = False
    has_left: bool = False


class Reserve:
    """Decides who must wait for the reserve."""

    def __init__(self, usages: Mapping[int, RouteUsage]) -> None:
        self._usages = usages  # by key

    def note_end(self, usage: RouteUsage, seconds: float) -> None:
        usage.credit = min(_MOST_CREDIT, usage.credit + _PRECAUTION * seconds)

    def watch(self, now: float, usage: RouteUsage, holders: list[Holder], wait: Waiting) -> None:
        """Learns from the requests that have ended meanwhile, which may be other workers'."""
        own = {each for each in holders if each.key == usage.key and each.since <= now}
        for ended in wait.behind - own:
            usage.longest = max(usage.longest, now - ended.since)
            if not wait.has_seen_an_end:
                wait.has_seen_an_end = True
                usage.credit -= min(LONG, now - wait.since)
        wait.behind = own

    def stuck_for(self, now: float, usage: RouteUsage, holders: list[Holder], size: int) -> float:
        """Returns the age of the route's oldest overdue request, if most of the pool is overdue."""
        dues = {key: self._due(now, key) for key in {each.key for each in holders}}
        overdue = [each for each in holders if now - each.since > dues[each.key]]
        ages = (now - each.since for each in overdue if each.key == usage.key)
        return max(ages, default=0.0) if 2 * len(overdue) >= size else 0.0

    def is_precaution_due(self, usage: RouteUsage, wait: Waiting, size: int, queued: float) -> bool:
        held = len(wait.behind)
        # With a queue in front, the route is known to be busy, and a wait would cost throughput.
        is_sudden = usage.longest < LONG and queued < _A_QUEUE
        is_due = is_sudden if usage.longest else held >= _LEAST_UNKNOWN
        return is_due and 2 * held >= size and usage.credit > 0 and not wait.has_seen_an_end

    def _due(self, now: float, key: int) -> float:
        if (usage := self._usages.get(key)) is None:
            return CLIENT_TIMEOUT / 2
        # Nobody could wait for such requests to end, unless they are all that the app does.
        if usage.longest > CLIENT_TIMEOUT / 2 and (
            (usage.longest > late_after(usage.baseline) and usage.baseline < LONG)
            or any(x is not usage and now - x.seen_at < IN_USE_FOR for x in self._usages.values())
        ):
            return 0.0
        return usage.due()
