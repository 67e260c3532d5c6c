"""Turns the history into the JSON that the page draws."""

import time
from typing import Any

from guardrail._core.counters import REASONS
from guardrail._routing.overrides import DEPENDENCY, Override
from guardrail.cli.dashboard.history import MOST_POINTS, WHOLE_FLEET, History, ServerHistory, sum_of
from guardrail.cli.dashboard.sources import is_for_route
from guardrail.cli.dashboard.trouble import (
    JUDGED_OVER,
    Trouble,
    problems_of,
    problems_of_servers,
    trouble_of,
)
from guardrail.cli.fleet import Fleet
from guardrail.cli.formatting import (
    counted,
    describe_cap,
    describe_cause,
    describe_incident,
    describe_override,
    describe_use,
    is_recent,
    printable,
)
from guardrail.cli.route_metrics import breaker_state, enforced_state
from guardrail.snapshot import RouteSnapshot, Snapshot

Json = dict[str, Any]
_RESTART_SHOWN_FOR = 900


def figures(history: History, after: int) -> Json:
    """The latest state, and the points later than the tick `after`."""
    return {
        "tick": history.tick,
        "kept": MOST_POINTS,
        "judged": JUDGED_OVER,
        "at": history.sampled_at,
        "problem": history.problem,
        "isFleet": history.fleet is not None,
        "servers": [_server(each, history, after) for each in history.servers.values()],
    }


def _server(server: ServerHistory, history: History, after: int) -> Json:
    seen, snapshot, judged_from = server.seen, server.seen.snapshot, history.tick - JUDGED_OVER
    troubles = {
        name: trouble_of(server.since(name, judged_from), enforced_state(route))
        for name, route in snapshot.routes.items()
    }
    was_overloaded = any(tick > judged_from for tick in server.overloaded_at)
    fleet = history.fleet if seen.id == WHOLE_FLEET else None
    problems = problems_of(snapshot, troubles, was_overloaded)
    problems += problems_of_servers(fleet) if fleet else []
    requests = [each for name, each in snapshot.routes.items() if not name.startswith(DEPENDENCY)]
    return {
        "id": seen.id,
        "label": printable(seen.label),
        "absence": _absence(server),
        "restart": _restart(server),
        "problems": [each._asdict() for each in problems],
        "workers": len(snapshot.workers),
        "overloadedAt": list(server.overloaded_at),
        "blind": sum(worker.blind for worker in snapshot.workers),
        "staleRules": any(worker.stale_rules for worker in snapshot.workers),
        "redisDown": any(worker.redis_down for worker in snapshot.workers),
        "inFlight": snapshot.in_flight,
        "queued": snapshot.queued,
        "refusedEver": +sum_of(each.refusals for each in requests),
        "routes": [_route(name, server, troubles[name], history.tick, after) for name in troubles],
        "members": _members(fleet) if fleet else [],
        "limits": _limits(snapshot),
        "overrides": _overrides(snapshot, fleet),
        "incidents": [
            {"name": printable(name), "text": describe_incident(route.breaker.incident)}
            for name, route in snapshot.routes.items()
            if route.breaker and route.breaker.incident and is_recent(route.breaker.incident)
        ],
        "transitions": [
            {"at": c.at, "route": printable(c.route), "state": c.new, "cause": describe_cause(c)}
            for c in reversed(snapshot.transitions[-50:])
        ],
    }


def _absence(server: ServerHistory) -> str | None:
    if not server.is_missing:
        return server.seen.absence
    return f"stopped; last seen at {time.strftime('%H:%M:%S', time.localtime(server.seen_at))}"


def _restart(server: ServerHistory) -> Json | None:
    if not (restart := server.restart) or restart.at < time.time() - _RESTART_SHOWN_FOR:
        return None
    effects = (describe_override(each, 0.0).rpartition(", ")[0] for each in restart.lost)
    lost = [
        printable(f"{o.route} ({effect})") for o, effect in zip(restart.lost, effects, strict=True)
    ]
    return {"at": restart.at, "lost": lost}


def _route(name: str, server: ServerHistory, trouble: Trouble, tick: int, after: int) -> Json:
    snapshot = server.seen.snapshot
    route, shown = snapshot.routes[name], server.since(name, tick - MOST_POINTS)
    counts, breaker = sum_of(each.counts for each in shown), route.breaker
    # By the whole chart too, so that cards do not jump about.
    rank = [
        *(not each for each in trouble),
        not (counts.keys() - {"served"}),
        not (route.awaiting_response and not counts["served"]),
        not counts,
    ]
    return {
        "name": printable(name),
        "pattern": name,
        "canOverride": "/" in name or name.startswith(DEPENDENCY),  # overrides go by patterns
        "state": breaker_state(route),
        "scope": _breaker_scope(route),
        "retryIn": breaker.retry_in if breaker else 0,
        "tone": trouble.tone,
        "rank": rank,
        "inFlight": route.in_flight,
        "queued": route.queued,
        "adaptiveLimit": route.adaptive_limit,
        "cap": _fullest_cap(name, route, snapshot),
        "refusals": {reason: counts[reason] for reason in REASONS if counts[reason]},
        "notes": _notes(route, trouble, counts["shadow"]),
        "points": [
            {"tick": p.tick, "rates": p.rates, "mean": p.mean, "p99": p.p99, "state": p.state}
            for p in shown
            if p.tick > after
        ],
    }


def _breaker_scope(route: RouteSnapshot) -> str:
    breaker = None if route.forced else route.breaker
    if breaker and breaker.shadow:
        return "shadow"
    return "one address" if breaker and breaker.one_client else ""


def _notes(route: RouteSnapshot, trouble: Trouble, would_be_refused: int) -> list[str]:
    incident = route.breaker and route.breaker.incident
    notes = [
        route.forced == "open" and "Opened by an override",
        trouble.hanging and f"{counted(trouble.hanging, 'request')} with no response for over 5 s",
        incident and is_recent(incident) and f"Incident {describe_incident(incident)}",
        would_be_refused and f"Shadow mode would have refused {would_be_refused:,}",
    ]
    return [each for each in notes if isinstance(each, str)]


def _fullest_cap(name: str, route: RouteSnapshot, snapshot: Snapshot) -> Json | None:
    """The cap with the fewest free slots, and the pattern that its card's Limit button sets."""
    caps = [(rule, snapshot.caps[rule]) for rule in route.caps if rule in snapshot.caps]
    if not caps:
        return None
    rule, cap = min(caps, key=lambda each: each[1].limit - each[1].in_flight)
    try:
        is_own = rule == name or is_for_route(Override(rule, "set"), name)
    except ValueError:  # a named limit, or a long pattern that is stored cut short
        is_own = False
    return {
        "name": printable(rule),
        "pattern": rule if is_own else name,
        "isShared": not is_own or cap.in_flight > route.in_flight,
        "isForAllServers": cap.scope == "cluster",
        "limit": cap.limit,
        "inFlight": cap.in_flight,
    }


def _limits(snapshot: Snapshot) -> list[Json]:
    caps = [
        {"name": printable(rule), "text": describe_cap(c)}
        for rule, c in sorted(
            snapshot.caps.items(), key=lambda each: each[1].limit - each[1].in_flight
        )
    ]
    others = [
        {"name": printable(each.rule), "text": printable(f"{each.allows}: {describe_use(each)}")}
        for each in sorted(snapshot.limits, key=lambda each: -each.refusals)
    ]
    return [*others[:50], *caps[:50]]


def _overrides(snapshot: Snapshot, fleet: Fleet | None) -> list[Json]:
    listed = [(each, describe_override(each, snapshot.now)) for each in snapshot.overrides]
    if fleet:
        listed = [
            *((each, fleet.describe(each)) for each in fleet.overrides),
            *fleet.own_overrides(),
        ]
    return [
        {"id": o.id, "name": printable(o.route), "route": o.route, "text": text}
        for o, text in listed
    ]


def _members(fleet: Fleet) -> list[Json]:
    return [{"name": printable(each.label), "text": each.describe()} for each in fleet.servers]
