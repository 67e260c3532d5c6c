"""What snapshots show of isolated routes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from guardrail._isolation.cap import ON, Isolations
from guardrail._shared.store import Store

ALL_WORKERS = "all"


@dataclass(frozen=True, slots=True)
class IsolationSnapshot:
    """An isolated route's cap, summed over the workers that have one."""

    cap: int
    cause: str  # such as "holds 7 of 8 threads; its requests take 3 s, usually 50 ms"
    shadow: bool = False


def read_isolations(store: Store, living: Collection[int]) -> dict[str, IsolationSnapshot | None]:
    """Returns the isolated routes by name."""
    owners, found = {ALL_WORKERS, *map(str, living)}, dict[str, list[IsolationSnapshot]]()
    for name, table in store.records(Isolations):
        mode, _, owner = name.partition(" ")
        for each in table.active() if owner in owners else ():
            if each.state == ON:
                route, cause = (text.decode(errors="replace") for text in (each.route, each.cause))
                new = IsolationSnapshot(each.slots(), cause, mode == "shadow")
                found.setdefault(route, []).append(new)
    return {route: total_of_isolations(each) for route, each in found.items()}


def total_of_isolations(isolations: Iterable[IsolationSnapshot | None]) -> IsolationSnapshot | None:
    found = [each for each in isolations if each]
    return replace(found[0], cap=sum(each.cap for each in found)) if found else None
