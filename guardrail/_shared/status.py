"""What workers publish for snapshots, apart from their counts."""

import re
from ctypes import Structure, c_bool, c_char, c_double, c_int32, c_uint32, c_uint64

from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import Store

_MOST_ACCOUNTS = 512  # of one dependency, that are held off at once


class WorkerStatus(Structure):
    """How one worker is doing. Its name is the worker's index."""

    _fields_ = [
        ("signal", c_char * 16),
        ("overloaded", c_bool),
        ("stale_rules", c_bool),
        ("redis_down", c_bool),
        ("blind", c_bool),
        ("unknown_routes", c_char * 8),  # empty, or why: "unread", "missed" or "failed"
        ("well_at", c_double),  # when it was last found not to be stalled; 0 if nobody looks
    ]


class FleetRecord(Structure):
    """A server's place among those that use one Redis."""

    _fields_ = [
        ("id", c_char * 24),
        ("servers", c_int32),  # as last seen
        ("checksum", c_uint32),  # of the summary that Redis has
        ("published_at", c_double),
        ("summarise_at", c_double),
    ]


class Holdoff(Structure):
    """Until when a dependency has asked not to be called, for each account that it has asked.

    It has the dependency's route's name. Account 0 stands for all calls.
    """

    until: float
    _fields_ = [
        ("until", c_double),  # the latest of `ends`
        ("accounts", c_uint64 * _MOST_ACCOUNTS),
        ("ends", c_double * _MOST_ACCOUNTS),
    ]

    def extend(self, until: float, account: int = 0) -> None:
        """With no room left, it takes the place of the account whose time ends first."""
        accounts, ends = self.accounts[:], self.ends[:]
        entry = accounts.index(account) if account in accounts else ends.index(min(ends))
        if until > ends[entry]:
            self.accounts[entry], self.ends[entry] = account, until
            self.until = max(self.until, until)

    def end_for(self, account: int) -> float:
        accounts = self.accounts[:]
        ends = (self.ends[accounts.index(each)] for each in (account, 0) if each in accounts)
        return max(ends, default=0.0)

    def clear(self) -> None:
        self.until, self.ends[:] = 0.0, [0.0] * _MOST_ACCOUNTS


def holdoff_name(route: str, account: int) -> str:
    """Returns the name under which servers tell each other of a hold-off."""
    return f"{route}#{account:016x}"


def hold_off(store: Store, name: str, until: float) -> None:
    """Records a hold-off by its name. Older servers give only the route, and mean all calls."""
    match = re.fullmatch(r"(.+)#([0-9a-f]{16})", name)
    record = store.record(Holdoff, match[1] if match else name)
    with store.lock:
        record.extend(until, int(match[2], 16) if match else 0)


def server_info(store: Store) -> SharedJson:
    """The guard's name, and the server's address."""
    return SharedJson(store, "server", size=1024)
