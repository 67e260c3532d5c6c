"""Judges what is wrong with a route, and with a server, over the last minute."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from guardrail._runtime.totals import total_of_counts
from guardrail.cli.dashboard.history import Point
from guardrail.cli.fleet import Fleet
from guardrail.cli.formatting import counted, is_isolated, printable, worker_health
from guardrail.cli.route_metrics import OUTCOMES, enforced_state
from guardrail.snapshot import RouteSnapshot, Snapshot

_HANGS_AFTER = 5  # seconds
_GONE_LATELY = 120  # seconds; a server may have been stopped on purpose
_SERIOUS_SHARE = 0.05  # a route is failing once this share of its requests fails


class Trouble(NamedTuple):
    """What is wrong with one route. The fields are in order of severity, the worst first."""

    hanging: int  # requests
    is_open: bool
    is_isolated: bool
    is_failing: bool
    has_failures: bool  # too few for `is_failing`
    is_refusing: bool
    is_losing_clients: bool
    serves_nothing: bool

    @property
    def tone(self) -> str:
        return "bad" if any(self[:4]) else "warn" if any(self) else "none"


class Problem(NamedTuple):
    """One part of the dashboard's headline, such as "2 breakers open"."""

    tone: str
    text: str
    names: list[str]  # of the routes or the workers


def trouble_of(points: Sequence[Point], route: RouteSnapshot, is_refusing: bool) -> Trouble:
    """Returns what is wrong with a route, from its recent points and its present state.

    A breaker stays half-open for as long as its route is idle, which is no trouble.
    """
    counts, state = total_of_counts(each.counts for each in points), enforced_state(route)
    ended = sum(counts[each] for each in OUTCOMES)
    is_failing = counts["failed"] > 0 and counts["failed"] >= _SERIOUS_SHARE * ended
    # A lower bound: the requests that were waiting some seconds ago, less all responses since.
    hanging = 0
    if len(points) > _HANGS_AFTER:
        first, *later = points[-_HANGS_AFTER - 1 :]
        unanswered = first.awaiting_response - sum(each.responses for each in later)
        hanging = max(0, min(unanswered, *(each.awaiting_response for each in later)))
    is_used = is_refusing or bool(counts)
    return Trouble(
        hanging=hanging,
        is_open=state in ("open", "forced_open") or (state == "half_open" and is_used),
        is_isolated=is_isolated(route),
        is_failing=is_failing,
        has_failures=counts["failed"] > 0 and not is_failing,
        is_refusing=is_refusing,
        is_losing_clients=counts["abandoned"] > max(1, counts["served"]),
        serves_nothing=counts["ignored"] > 0 and not counts["served"],
    )


def problems_of(
    snapshot: Snapshot, troubles: Mapping[str, Trouble], was_overloaded: bool
) -> list[Problem]:
    """Returns the problems of a server and of its routes, the worst first."""

    def on_routes(kind: str, tone: str, noun: str, text: str) -> Problem:
        names = [printable(name) for name, each in troubles.items() if getattr(each, kind)]
        return Problem(tone, f"{counted(len(names), noun)} {text}" if names else "", names)

    health = worker_health(snapshot)
    stalled, overloaded = health.stalls, health.overloaded
    hanging = sum(each.hanging for each in troubles.values())
    found = [
        Problem("bad", "" if snapshot.workers else "no worker is alive", []),
        Problem("bad", f"{counted(len(stalled), 'worker')} stalled" if stalled else "", stalled),
        on_routes("is_open", "bad", "breaker", "open"),
        on_routes("is_isolated", "bad", "route", "isolated"),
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
    """Returns a problem that names the fleet's servers that have gone lately, if any have."""
    gone = [s.label for s in fleet.servers if s.is_gone and s.silent_for < _GONE_LATELY]
    return [Problem("warn", f"{counted(len(gone), 'server')} gone", gone)] if gone else []
