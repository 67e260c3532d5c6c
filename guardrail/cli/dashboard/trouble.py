"""Judges what is wrong with a route, and with a server, over the last half minute."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from guardrail._core.counters import REASONS
from guardrail.cli.dashboard.history import Point, sum_of
from guardrail.cli.fleet import Fleet
from guardrail.cli.formatting import counted, describe_stall, printable
from guardrail.snapshot import Snapshot

JUDGED_OVER = 30  # samples, of a second each
_HANGS_AFTER = 5
_GONE_LATELY = 120  # seconds; a server may have been stopped on purpose
_SERIOUS_SHARE = 0.05  # of a route's requests, that fail


class Trouble(NamedTuple):
    """A route's. Each field is a kind of trouble, and they are in the order of their ranks."""

    hanging: int  # requests
    is_open: bool
    is_failing: bool
    has_failures: bool  # a few
    is_refusing: bool
    is_losing_clients: bool
    serves_nothing: bool

    @property
    def tone(self) -> str:
        return "bad" if any(self[:3]) else "warn" if any(self) else "none"


class Problem(NamedTuple):
    tone: str
    text: str
    names: list[str]  # of the routes or the workers


def trouble_of(points: Sequence[Point], state: str | None) -> Trouble:
    """`points` are the route's in the period that is judged.

    A breaker stays half-open for as long as its route is idle, which is no trouble.
    """
    counts = sum_of(each.counts for each in points)
    ended = sum(counts[each] for each in ("served", "failed", "ignored", "abandoned"))
    is_failing = counts["failed"] > 0 and counts["failed"] >= _SERIOUS_SHARE * ended
    # Of those that were waiting some seconds ago, at least so many have had no response since.
    hanging = 0
    if len(points) > _HANGS_AFTER:
        first, *later = points[-_HANGS_AFTER - 1 :]
        unanswered = first.awaiting_response - sum(each.responses for each in later)
        hanging = max(0, min(unanswered, *(each.awaiting_response for each in later)))
    return Trouble(
        hanging=hanging,
        is_open=state in ("open", "forced_open") or (state == "half_open" and bool(counts)),
        is_failing=is_failing,
        has_failures=counts["failed"] > 0 and not is_failing,
        is_refusing=any(counts[reason] for reason in REASONS),
        is_losing_clients=counts["abandoned"] > max(1, counts["served"]),
        serves_nothing=counts["ignored"] > 0 and not counts["served"],
    )


def problems_of(
    snapshot: Snapshot, troubles: Mapping[str, Trouble], was_overloaded: bool
) -> list[Problem]:
    """All of them, the worst first."""

    def on_routes(kind: str, tone: str, noun: str, text: str) -> Problem:
        names = [printable(name) for name, each in troubles.items() if getattr(each, kind)]
        return Problem(tone, f"{counted(len(names), noun)} {text}" if names else "", names)

    stalled = [describe_stall(each) for each in snapshot.workers if each.stalled_for]
    overloaded = sum(each.overloaded for each in snapshot.workers)
    hanging = sum(each.hanging for each in troubles.values())
    found = [
        Problem("bad", "" if snapshot.workers else "no worker is alive", []),
        Problem("bad", f"{counted(len(stalled), 'worker')} stalled" if stalled else "", stalled),
        on_routes("is_open", "bad", "breaker", "open"),
        Problem("bad", f"{counted(overloaded, 'worker')} overloaded" if overloaded else "", []),
        on_routes("hanging", "bad", "route", f"with {counted(hanging, 'request')} hanging"),
        on_routes("is_failing", "bad", "route", "failing"),
        Problem("warn", "overloaded lately" if was_overloaded and not overloaded else "", []),
        on_routes("has_failures", "warn", "route", "with a few failures"),
        on_routes("is_refusing", "warn", "route", "refusing"),
        on_routes("is_losing_clients", "warn", "route", "whose clients leave"),
        on_routes("serves_nothing", "warn", "route", "serving nothing"),
    ]
    return [each for each in found if each.text]


def problems_of_servers(fleet: Fleet) -> list[Problem]:
    """What a fleet's totals do not show."""
    gone = [s.label for s in fleet.servers if s.is_gone and s.silent_for < _GONE_LATELY]
    return [Problem("warn", f"{counted(len(gone), 'server')} gone", gone)] if gone else []
