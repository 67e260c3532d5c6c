"""What snapshots show of each cap on everybody together."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from guardrail._cap.limiter import CapRecord
from guardrail._cap.rising import RISING
from guardrail._pacing import paced
from guardrail._shared.store import Store


@dataclass(frozen=True, slots=True)
class CapSnapshot:
    """One rule's cap, over all the routes that share it."""

    limit: int
    in_flight: int  # on this server, like the next
    queued: int
    scope: str = "server"  # or "cluster", if the limit is for all servers together
    shadow: bool = False  # its counts are a prediction
    refusals: int = 0  # since the server's start


def read_caps(store: Store, living: list[int]) -> Iterator[tuple[str, tuple[str, CapSnapshot]]]:
    """Yields each cap's key, with its rule's name and its counts."""
    records, parts = list(store.records(CapRecord)), defaultdict[bytes, list[CapRecord]](list)
    for key, live in records:
        if key.startswith(f"{RISING}enforce"):
            parts[live.rule].append(live)
    for key, live in paced(records):
        if live.limit:
            store.workers.table.forget_departed(cap := CapRecord.from_buffer_copy(live))
            counts = cap.held, cap.waiting, cap.awaiting_redis
            held, waiting, in_redis = (sum(each[i] for i in living) for each in counts)
            scope = "cluster" if cap.is_for_all_servers else "server"
            waiting += sum(part.waiting[i] for part in parts[cap.rule] for i in living)
            refusals = cap.refusals + sum(part.refusals for part in parts[cap.rule])
            load = max(0, held - in_redis), waiting + in_redis
            snapshot = CapSnapshot(cap.limit, *load, scope, cap.is_shadow, refusals)
            yield key, (cap.rule.decode(errors="ignore"), snapshot)
