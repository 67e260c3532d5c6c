"""What workers publish for snapshots, apart from their counts."""

from collections.abc import Set
from ctypes import Structure, c_bool, c_char, c_double, c_int32, c_int64, c_uint32
from zlib import crc32

from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import Store
from guardrail._shared.workers import MOST_WORKERS

POLICIES = ("overload", "breaker", "cap", "rate_limit")
MOST_CAPS = 8  # of one route, that snapshots name


class RouteStatus(Structure):
    """The configuration that a route's counts are read against. It has the route's name."""

    _fields_ = [
        ("max_concurrency", c_int32),
        ("cap_is_for_all_servers", c_bool),
        ("caps", c_uint32 * MOST_CAPS),  # the `cap_number` of each that applies, and then zeros
        ("window_calls", c_int32),
        ("window", c_double),  # 0: the route has no breaker
        ("tracks_slow_calls", c_bool),
        ("forced", c_char * 8),  # "open" or "close", by an override
        ("breaker_is_shadow", c_bool),
        ("enforced", c_bool * len(POLICIES)),
        ("in_shadow", c_bool * len(POLICIES)),  # in shadow mode
    ]

    def publish(self, store: Store, route: str) -> None:
        memoryview(store.record(RouteStatus, route)).cast("B")[:] = bytes(self)


class WorkerStatus(Structure):
    """How one worker is doing. Its name is the worker's index."""

    _fields_ = [
        ("signal", c_char * 16),
        ("overloaded", c_bool),
        ("stale_rules", c_bool),
        ("redis_down", c_bool),
        ("blind", c_bool),
        ("well_at", c_double),  # when it was last found not to be stalled; 0 if nobody looks
    ]


class DroppedCounts(Structure):
    """How many clients the tables of one rule's rate limits have had to forget."""

    _fields_ = [("count", c_int64), ("quiet_until", c_double)]


class LimitStatus(Structure):
    """A rate limit, or a cap for each key. Its name is its rule's, and then what it allows."""

    _fields_ = [
        ("is_in_force", c_bool),
        ("is_shadow", c_bool),
        ("is_a_cap", c_bool),
        ("refusals", c_int64),
        ("workers_version", c_uint32),
        ("held", c_int32 * MOST_WORKERS),
    ]

    def forget(self, indexes: Set[int]) -> None:
        for index in indexes:
            self.held[index] = 0


class IncidentRecord(Structure):
    """Since when a route's breaker has been opening, and why it first did."""

    _fields_ = [
        ("began_at", c_double),  # Unix time, like the next
        ("closed_at", c_double),  # 0 while it is not closed
        ("openings", c_int64),
        ("cause", c_char * 24),
        ("calls", c_int64),
        ("failures", c_int64),
        ("slow_calls", c_int64),
    ]


class FleetRecord(Structure):
    """A server's place among those that use one Redis."""

    _fields_ = [
        ("id", c_char * 24),
        ("servers", c_int32),  # as last seen
        ("publish_at", c_double),
        ("summarise_at", c_double),
    ]


class Holdoff(Structure):
    """Until when a dependency has asked not to be called. It has the dependency's route's name."""

    until: float
    _fields_ = [("until", c_double)]

    def extend(self, until: float) -> None:
        self.until = max(self.until, until)


def cap_number(key: str) -> int:
    return crc32(key.encode(errors="backslashreplace")) or 1


def server_info(store: Store) -> SharedJson:
    """The guard's name, and the server's address."""
    return SharedJson(store, "server", size=1024)


def transition_log(store: Store) -> SharedJson:
    """The breakers' latest changes of state, oldest first."""
    return SharedJson(store, "transitions")
