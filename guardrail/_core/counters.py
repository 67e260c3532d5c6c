"""What one worker counts for one route. A route's totals are sums over all such records."""

from bisect import bisect_left
from collections import defaultdict
from ctypes import Structure, c_double, c_int32, c_int64, c_uint32
from itertools import chain, count

from guardrail._pacing import paced
from guardrail._shared.store import Store

OUTCOMES = ("success", "failure", "ignored", "abandoned")
SUCCESS, FAILURE, IGNORED, ABANDONED, REFUSED_INSIDE = range(len(OUTCOMES) + 1)  # by a named limit
REASONS = (
    "concurrency",
    "queue_full",
    "queue_timeout",
    "overload",
    "circuit_open",
    "rate_limit",
    "client_concurrency",
    "isolated",
    "deadline",
)
CONCURRENCY, QUEUE_FULL, QUEUE_TIMEOUT, OVERLOAD = range(4)
CIRCUIT_OPEN, RATE_LIMIT, CLIENT_CONCURRENCY, ISOLATED, DEADLINE = range(4, len(REASONS))
CACHE_RESULTS = ("hit", "coalesced", "stale", "miss", "bypass")
# Upper bounds in seconds; one more bucket takes the rest.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


class Counters(Structure):
    """Only its owner writes it, under the thread lock. A later owner counts on from there."""

    _fields_ = [
        ("owner", c_uint32),  # a worker's id
        ("queued", c_int32),
        ("adaptive_limit", c_int32),
        ("started", c_int64),
        ("unanswered", c_int64),  # of those, the ones that ended with no latency
        ("slow_calls", c_int64),
        ("error_fallbacks", c_int64),
        ("cache", c_int64 * len(CACHE_RESULTS)),
        ("latency_sum", c_double),
        ("queueing_sum", c_double),
        ("outcomes", c_int64 * (len(OUTCOMES) + 1)),
        ("refusals", c_int64 * len(REASONS)),
        ("shadow_refusals", c_int64 * len(REASONS)),
        ("latency", c_int64 * (len(BUCKETS) + 1)),
        ("queueing", c_int64 * (len(BUCKETS) + 1)),  # only requests whose wait was measured
    ]

    def add_queueing_time(self, seconds: float) -> None:
        self.queueing[bisect_left(BUCKETS, seconds)] += 1
        self.queueing_sum += seconds

    def in_flight(self) -> int:
        return max(0, int(self.started - sum(self.outcomes[:])))

    def awaiting_response(self) -> int:
        return max(0, int(self.started - self.unanswered - sum(self.latency[:])))

    def abandon(self) -> None:
        """Ends the requests of an owner that has died."""
        self.outcomes[ABANDONED] += self.in_flight()
        self.unanswered += self.awaiting_response()
        self.queued = self.adaptive_limit = 0


def claim_counters(store: Store, route: str) -> Counters:
    """This worker's counters for a route.

    It takes over a departed worker's if it can, so that replacing workers does not grow the file.
    """
    table = store.workers.table
    own_id = table.changed_at[store.workers.index]
    likeliest = store.workers.index % (len(table.taken()) or 1)  # each one tried stays mapped
    for number in chain([likeliest], count()):
        counters = store.record(Counters, f"{number} {route}")
        with store.lock:
            if not counters.owner or counters.owner not in table.changed_at[: table.size]:
                counters.abandon()
                counters.owner = own_id
            if counters.owner == own_id:
                break
    return counters


def read_counters(store: Store) -> dict[str, list[Counters]]:
    """Copies of all counters, by route. The requests of dead workers count as abandoned."""
    table = store.workers.table
    with store.lock:
        ids, newest_id = table.changed_at[:], table.version
    living = {ids[index] for index in store.living_workers()} & {*table.changed_at[:]}
    by_route = defaultdict[str, list[Counters]](list)
    for name, live in paced(store.records(Counters)):
        copy = Counters.from_buffer_copy(live)
        # Giving up on a worker that has just come would make a counter fall back later.
        if copy.owner <= newest_id and copy.owner not in living and copy.owner == live.owner:
            copy.abandon()
        by_route[name.partition(" ")[2]].append(copy)
    return by_route
