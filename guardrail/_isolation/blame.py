"""Harm is charged to the route that holds a resource, not to the route that waited behind it.

Harm is that clients leave, that overload control refuses another route, or that the route's
requests have run for half of `client_timeout` with a queue behind them. Without a queue it is harm
once they have run for all of that time, and the route would take the very last thread.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Collection
from itertools import starmap
from math import inf
from statistics import median

from guardrail._core.latency import late_after
from guardrail._durations import format_duration
from guardrail._isolation.pools import Holder
from guardrail._isolation.usage import LONG, RouteUsage

_LEAST_LEAVERS = 3  # so that no single client decides
_IN_A_ROW = 4  # responses, so that chance is no suspect
_MEMORY = 10.0  # seconds
_ALIKE = 4  # a route that is not so many times slower than another is no more to blame


class Leavers:
    """Counts the clients that have left, until one stays for as long."""

    def __init__(self) -> None:
        self._count, self._at, self._waited = 0, -inf, inf

    def left(self, now: float, waited: float) -> bool:
        """Returns whether enough have left."""
        self._count = self._count + 1 if now - self._at < _MEMORY else 1
        self._at, self._waited = now, waited
        return self._count >= _LEAST_LEAVERS

    def stayed(self, waited: float) -> None:
        if waited >= self._waited:
            self._count = 0


def holders_of_pool(
    now: float,
    victim: RouteUsage,
    waited: float,
    active: Collection[RouteUsage],
    holders: list[Holder],
) -> list[RouteUsage]:
    """Returns the fewest slow routes that have lately had most of a known pool, if any have."""
    work = Counter({usage.key: usage.work(now) for usage in active})
    oldest: dict[int, float] = {}
    for key, since in holders:
        work[key] += max(0.0, now - since)  # type: ignore[assignment]
        oldest[key] = max(oldest.get(key, 0.0), now - since)
    rest, found = work.total() / 2, []
    for usage in sorted(active, key=lambda each: -work[each.key]):
        seconds = max(usage.latency, oldest.get(usage.key, 0.0))
        is_slower = seconds > min(victim.latency + LONG, _ALIKE * victim.latency)
        # Shedding serves a plain flood better, and its own clients' leaving will start that.
        is_a_flood = now - usage.left_at < waited and not usage.delay() and seconds < waited / 2
        if usage is not victim and usage.is_slow(seconds) and is_slower and not is_a_flood:
            found.append(usage)
            if (rest := rest - work[usage.key]) < 0:
                return found
    return []


def blocker_of_loop(now: float, waited: float, active: Collection[RouteUsage]) -> RouteUsage | None:
    """Returns the route that has blocked the event loop again and again, during such a wait."""
    blockers = (x for x in active if x.blocks > 1 and now - x.ends[-1] < waited + LONG)
    return max(blockers, key=lambda each: each.work(now), default=None)


def suspect(
    now: float, victim: RouteUsage, active: Collection[RouteUsage]
) -> tuple[RouteUsage, float] | None:
    """Returns a route that seems to wait for what the victim does, and how long it keeps that.

    Each of its latest requests must have taken longer than the victim's next, which met one queue.
    """
    usual = late_after(victim.baseline)
    are_all_late = all(latency > usual for _, latency in victim.latest(2 * _IN_A_ROW))
    if not (are_all_late or victim.is_held):  # either shows that it waits in a queue
        return None
    behind = sorted(victim.latest())

    def kept_for(started: float, latency: float) -> float:
        index = bisect(behind, (started,))
        return latency - behind[index][1] if index < len(behind) else 0.0

    others = (each for each in active if each is not victim)
    for usage in sorted(others, key=lambda each: -each.work(now)):
        if len(usage.running) > 1 and now > usage.cleared_until and usage.delay() > LONG:
            kept = list(starmap(kept_for, usage.latest(_IN_A_ROW)))
            if min(kept) > 0 and median(kept) > LONG:
                return usage, median(kept)
    return None


def describe_share(held: int, size: int, unit: str) -> str:
    """Returns such as "holds 7 of 8 threads"."""
    if 2 * held >= size:
        return f"holds {min(size, held)} of {size} {unit}"
    return f"is among the slow routes that hold most of {size} {unit}"


def describe_latency(usage: RouteUsage, oldest: float) -> str:
    """Returns such as "its requests take 3 s, usually 50 ms". `oldest` is a running one's age."""
    is_unfinished = oldest > 2 * usage.last
    seconds = oldest if is_unfinished else usage.last
    text = f"its requests take {'over ' if is_unfinished else ''}{format_duration(seconds)}"
    is_unusual = usage.responses and seconds > 2 * usage.baseline
    return f"{text}, usually {format_duration(usage.baseline)}" if is_unusual else text
