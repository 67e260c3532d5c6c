"""What snapshots and handles show of each rate limit, and of each cap that counts by key."""

from collections.abc import Iterator, Set
from ctypes import Structure, c_bool, c_int32, c_int64, c_uint32
from dataclasses import dataclass

from guardrail._config.owner import DEPENDENCY, OF_ROUTES
from guardrail._pacing import paced
from guardrail._shared.store import Store
from guardrail._shared.workers import MOST_WORKERS


@dataclass(frozen=True, slots=True)
class Usage:
    """What a key has left. `limit` and `remaining` are None where there is no limit."""

    limit: int | None
    remaining: int | None
    resets_in: float  # seconds until it has more; 0 for a cap, and if nothing is spent


@dataclass(frozen=True, slots=True)
class LimitSnapshot:
    """A rate limit, or a cap for each key, that has had a request."""

    rule: str  # its pattern, or "limit:NAME" for a named limit
    allows: str  # such as "5/minute for each client"
    shadow: bool
    refusals: int
    in_flight: int | None  # a cap's, over all keys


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


def status_name(rule: str, allows: str) -> str:
    return f"{rule}\n{' '.join(allows.split())}"


def open_status(store: Store, name: str, is_shadow: bool, is_a_cap: bool) -> LimitStatus:
    """Returns a limit's status, which snapshots show from now on."""
    status = store.record(LimitStatus, name)
    with store.lock:
        store.workers.table.forget_departed(status)
    status.is_in_force, status.is_a_cap, status.is_shadow = True, is_a_cap, is_shadow
    return status


def retire_statuses(store: Store, but: Set[str], of_caps: bool) -> None:
    """Hides the caps, or else the rate limits, that a reload has removed or changed."""
    # A process that has read no routes, such as a task queue's, does not know their rules.
    spared = (
        (DEPENDENCY,) if any(x.startswith(OF_ROUTES) for x in but) else (DEPENDENCY, *OF_ROUTES)
    )
    for name, status in store.records(LimitStatus):
        if status.is_a_cap == of_caps and not (name in but or name.startswith(spared)):
            status.is_in_force = False


def read_limits(store: Store, living: list[int]) -> Iterator[LimitSnapshot]:
    for name, live in paced(store.records(LimitStatus)):
        if live.is_in_force:
            store.workers.table.forget_departed(limit := LimitStatus.from_buffer_copy(live))
            rule, _, allows = name.rpartition("\n")
            held = sum(limit.held[index] for index in living) if limit.is_a_cap else None
            yield LimitSnapshot(rule, allows, limit.is_shadow, limit.refusals, held)
