"""Lays the facts and the history out as the JSON that the page draws."""

import time
from collections.abc import Iterable
from typing import Any

from guardrail._config.owner import DEPENDENCY, OF_ROUTES
from guardrail._core.recent import PERIOD
from guardrail._durations import format_duration
from guardrail._runtime.totals import total_of_counts
from guardrail.cli.dashboard.history import MOST_POINTS, History, ServerHistory
from guardrail.cli.dashboard.trouble import Trouble, problems_of, problems_of_servers, trouble_of
from guardrail.cli.facts import Facts, Refusals, Row
from guardrail.cli.fleet import Fleet
from guardrail.cli.formatting import (
    automatic_limit,
    counted,
    describe_effect,
    is_isolated,
    printable,
)
from guardrail.cli.overrides import is_own_rule
from guardrail.cli.route_metrics import breaker_scopes, breaker_state
from guardrail.snapshot import CapSnapshot

Json = dict[str, Any]
_RESTART_SHOWN_FOR = 900
_MOST_ROWS = 50  # in each of the page's lists


def figures(history: History, after: int) -> Json:
    """Returns every server's latest state, with the chart points later than the tick `after`."""
    return {
        "tick": history.tick,
        "kept": MOST_POINTS,
        "at": history.sampled_at,
        "problem": history.problem,
        "isFleet": history.fleet is not None,
        "running": len(history.fleet.running) if history.fleet else 1,
        "servers": [_server(each, history, after) for each in history.servers.values()],
    }


def _server(server: ServerHistory, history: History, after: int) -> Json:
    facts, judged_from = Facts(server.seen, history.now), history.tick - PERIOD
    snapshot, fleet = facts.snapshot, facts.fleet
    refusals = {name: facts.refusals(name) for name in snapshot.routes}
    troubles = {
        name: trouble_of(server.since(name, judged_from), route, bool(refusals[name].by_reason))
        for name, route in snapshot.routes.items()
    }
    was_overloaded = any(tick > judged_from for tick in server.overloaded_at) or any(
        "overload" in each.by_reason for each in refusals.values()
    )
    problems = problems_of(snapshot, troubles, was_overloaded)
    problems += problems_of_servers(fleet) if fleet else []
    requests = [each for name, each in snapshot.routes.items() if not name.startswith(DEPENDENCY)]
    return {
        "id": server.seen.id,
        "label": printable(facts.label),
        "absence": _absence(server),
        "restart": _restart(server, history.now),
        "problems": [each._asdict() for each in problems],
        "period": facts.period(),
        "since": facts.since(),
        "covers": _covers(facts, sum(tick > judged_from for tick in server.watched_at)),
        "gaps": [*map(printable, facts.gaps()), *_staleness(server, history)],
        "warnings": facts.warnings(),
        "workers": len(snapshot.workers),
        "overloadedAt": list(server.overloaded_at),
        "inFlight": snapshot.in_flight,
        "queued": snapshot.queued,
        "refusedEver": +total_of_counts(each.refusals for each in requests),
        "routes": [
            _route(name, facts, refusals[name], troubles[name], history.fleet)
            | _chart(name, server, troubles[name], history.tick, after)
            for name in snapshot.routes
        ],
        "members": _rows(facts.servers()),
        "limits": _rows(facts.limits()[:_MOST_ROWS] + facts.caps()[:_MOST_ROWS]),
        "overrides": [
            {"id": each.id, "name": printable(each.route), "route": each.route, "text": text}
            for each, text in facts.overrides()
        ],
        "incidents": _rows(facts.by_route(facts.incident)),
        "transitions": [
            {"at": at, "route": printable(route), "state": state, "cause": printable(cause)}
            for at, route, state, cause in reversed(facts.transitions(_MOST_ROWS))
        ],
    }


def _covers(facts: Facts, watched_for: int) -> str:
    """Says what time the headline covers. A server keeps refusals, but not failures, by time."""
    if watched_for >= PERIOD:
        return f"In {facts.period()}"
    return f"Refusals in {facts.period()}, failures in the {watched_for} s watched"


def _staleness(server: ServerHistory, history: History) -> list[str]:
    age = format_duration(history.now - server.seen_at)
    return [] if server.tick == history.tick else [f"Not counted: the last {age}."]


def _absence(server: ServerHistory) -> str | None:
    if not server.is_missing:
        return server.seen.absence
    return f"stopped; last seen at {time.strftime('%H:%M:%S', time.localtime(server.seen_at))}"


def _restart(server: ServerHistory, now: float) -> Json | None:
    if not (restart := server.restart) or restart.at < now - _RESTART_SHOWN_FOR:
        return None
    lost = [printable(f"{each.route} ({describe_effect(each)})") for each in restart.lost]
    return {"at": restart.at, "lost": lost}


def _route(
    name: str, facts: Facts, refusals: Refusals, trouble: Trouble, fleet: Fleet | None
) -> Json:
    route = facts.snapshot.routes[name]
    scopes = breaker_scopes(route)
    return {
        "name": printable(name),
        "pattern": name,
        "canOverride": "/" in name or name.startswith(DEPENDENCY),  # overrides go by patterns
        "state": breaker_state(route),
        "scope": scopes[-1] if scopes else "",
        "retryIn": route.breaker.retry_in if route.breaker else 0,
        "tone": trouble.tone,
        "inFlight": route.in_flight,
        "queued": route.queued,
        "adaptiveLimit": automatic_limit(route),
        "isIsolated": is_isolated(route),
        "cap": _fullest_cap(name, facts),
        "limitButton": _limit_button(name, facts, fleet),
        "refusals": refusals.by_reason,
        "notes": _notes(name, facts, refusals, trouble),
    }


def _chart(name: str, server: ServerHistory, trouble: Trouble, tick: int, after: int) -> Json:
    shown = server.since(name, tick - MOST_POINTS)
    counts = total_of_counts(each.counts for each in shown)
    return {
        # The cards' sort key. It looks at the whole chart too, so that cards do not jump about.
        "rank": [
            *(not each for each in trouble),
            not (counts.keys() - {"served"}),
            not (server.seen.snapshot.routes[name].awaiting_response and not counts["served"]),
            not counts,
        ],
        "points": [
            {"tick": p.tick, "rates": p.rates, "mean": p.mean, "p99": p.p99, "state": p.state}
            for p in shown
            if p.tick > after
        ],
    }


def _notes(name: str, facts: Facts, refusals: Refusals, trouble: Trouble) -> list[str]:
    in_shadow = sum(facts.refusals(name, shadow=True).by_reason.values())
    hanging = counted(trouble.hanging, "request")
    notes = {
        "Refused: {}": refusals.describe_limits(),
        "Opened by an override": facts.snapshot.routes[name].forced == "open",
        "Breaker {}": facts.breaker_servers(name),
        "Isolation: {}": facts.isolation(name),
        "Warming up: {}": facts.warm_up(name),
        "Since the start: {}": facts.reuse(name),
        "{} with no response for over 5 s": trouble.hanging and hanging,
        "Incident {}": facts.incident(name),
        "Shadow mode would have refused {}": in_shadow and f"{in_shadow:,} in {facts.period()}",
    }
    return [printable(form.format(fact)) for form, fact in notes.items() if fact]


def _caps_of(name: str, facts: Facts) -> dict[str, CapSnapshot]:
    caps = facts.snapshot.caps
    return {rule: caps[rule] for rule in facts.snapshot.routes[name].caps if rule in caps}


def _is_own(rule: str, route: str) -> bool:
    return rule == route or is_own_rule(rule, route)


def _fullest_cap(name: str, facts: Facts) -> Json | None:
    """Returns a route's cap with the fewest free slots."""
    if not (caps := _caps_of(name, facts)):
        return None
    rule, cap = min(caps.items(), key=lambda each: each[1].limit - each[1].in_flight)
    in_flight = facts.snapshot.routes[name].in_flight
    routes = facts.snapshot.routes.values()
    is_own = _is_own(rule, name) or (
        rule.startswith(OF_ROUTES) and sum(rule in each.caps for each in routes) == 1
    )
    return {
        "name": printable(rule),
        "isShared": not is_own or cap.in_flight > in_flight,
        "covers": "for all servers" if cap.scope == "cluster" else facts.shares(rule),
        "limit": cap.limit,
        "inFlight": cap.in_flight,
    }


def _limit_button(name: str, facts: Facts, fleet: Fleet | None) -> Json:
    """Returns the rule that Limit changes, and a number below which any lowers the route's cap.

    It goes to every server of a fleet, whichever of them the page shows.
    """
    caps, servers = _caps_of(name, facts), len(fleet.running) if fleet else 1
    own = next((rule for rule in caps if _is_own(rule, name)), None)
    is_for_all = bool(own and caps[own].scope == "cluster")
    limits = [
        max(1, each.limit // max(1, servers))
        if each.scope == "cluster" and not is_for_all
        else each.limit
        for rule in ([own] if own else caps)
        for each in (fleet and fleet.caps(rule)) or [caps[rule]]
    ]
    return {"pattern": own or name, "cap": min(limits, default=None), "isForAll": is_for_all}


def _rows(rows: Iterable[Row]) -> list[Json]:
    return [{"name": printable(name), "text": printable(text)} for name, text in rows]
