"""What workers publish for snapshots, apart from their counts."""

from ctypes import Structure, c_bool, c_char, c_double, c_int32

from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import Store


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


def server_info(store: Store) -> SharedJson:
    """The guard's name, and the server's address."""
    return SharedJson(store, "server", size=1024)
