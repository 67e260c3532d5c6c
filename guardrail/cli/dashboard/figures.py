"""Turns the history into the JSON that the page draws."""

import time
from collections.abc import Iterable
from typing import Any

from guardrail._config.owner import DEPENDENCY
from guardrail._core.counters import REASONS
from guardrail._runtime.totals import total_of_counts
from guardrail.cli.dashboard.history import MOST_POINTS, WHOLE_FLEET, History, ServerHistory
from guardrail.cli.dashboard.trouble import (
    JUDGED_OVER,
    Trouble,
    problems_of,
    problems_of_servers,
    trouble_of,
)
from guardrail.cli.fleet import Fleet
from guardrail.cli.formatting import (
    automatic_limit,
    counted,
    describe_cap,
    describe_cause,
    describe_effect,
    describe_isolation,
    describe_use,
    described_overrides,
    is_isolated,
    printable,
    recent_incident,
    recent_incidents,
    worker_health,
)
from guardrail.cli.overrides import is_own_rule
from guardrail.cli.route_metrics import breaker_scopes, breaker_state, enforced_state
from guardrail.snapshot import CapSnapshot, RouteSnapshot, Snapshot

Json = dict[str, Any]
_RESTART_SHOWN_FOR = 900
_MOST_ROWS = 50  # in each of the page's lists


def figures(history: History, after: int) -> Json:
    """Returns every server's latest state, with the chart points later than the tick `after`."""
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
        name: trouble_of(server.since(name, judged_from), enforced_state(route), is_isolated(route))
        for name, route in snapshot.routes.items()
    }
    was_overloaded = any(tick > judged_from for tick in server.overloaded_at)
    fleet = history.fleet if seen.id == WHOLE_FLEET else None
    problems = problems_of(snapshot, troubles, was_overloaded)
    problems += problems_of_servers(fleet) if fleet else []
    health = worker_health(snapshot)
    requests = [each for name, each in snapshot.routes.items() if not name.startswith(DEPENDENCY)]
    return {
        "id": seen.id,
        "label": printable(seen.label),
        "absence": _absence(server),
        "restart": _restart(server),
        "problems": [each._asdict() for each in problems],
        "workers": len(snapshot.workers),
        "overloadedAt": list(server.overloaded_at),
        "blind": health.blind,
        "staleRules": health.stale_rules,
        "redisDown": health.redis_down,
        "inFlight": snapshot.in_flight,
        "queued": snapshot.queued,
        "refusedEver": +total_of_counts(each.refusals for each in requests),
        "routes": [_route(name, server, troubles[name], history.tick, after) for name in troubles],
        "members": _rows((each.label, each.describe()) for each in fleet.servers) if fleet else [],
        "limits": _limits(snapshot),
        "overrides": _overrides(snapshot, fleet),
        "incidents": _rows(recent_incidents(snapshot)),
        "transitions": [
            {"at": c.at, "route": printable(c.route), "state": c.new, "cause": describe_cause(c)}
            for c in reversed(snapshot.transitions[-_MOST_ROWS:])
        ],
    }


def _absence(server: ServerHistory) -> str | None:
    if not server.is_missing:
        return server.seen.absence
    return f"stopped; last seen at {time.strftime('%H:%M:%S', time.localtime(server.seen_at))}"


def _restart(server: ServerHistory) -> Json | None:
    if not (restart := server.restart) or restart.at < time.time() - _RESTART_SHOWN_FOR:
        return None
    lost = [printable(f"{each.route} ({describe_effect(each)})") for each in restart.lost]
    return {"at": restart.at, "lost": lost}


def _route(name: str, server: ServerHistory, trouble: Trouble, tick: int, after: int) -> Json:
    snapshot = server.seen.snapshot
    route, shown = snapshot.routes[name], server.since(name, tick - MOST_POINTS)
    counts, breaker = total_of_counts(each.counts for each in shown), route.breaker
    scopes = breaker_scopes(route)
    # The cards' sort key. It looks at the whole chart too, so that cards do not jump about.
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
        "scope": scopes[-1] if scopes else "",
        "retryIn": breaker.retry_in if breaker else 0,
        "tone": trouble.tone,
        "rank": rank,
        "inFlight": route.in_flight,
        "queued": route.queued,
        "adaptiveLimit": automatic_limit(route),
        "isIsolated": is_isolated(route),
        "cap": _fullest_cap(name, route, snapshot),
        "refusals": {reason: counts[reason] for reason in REASONS if counts[reason]},
        "notes": _notes(route, trouble, counts["shadow"]),
        "points": [
            {"tick": p.tick, "rates": p.rates, "mean": p.mean, "p99": p.p99, "state": p.state}
            for p in shown
            if p.tick > after
        ],
    }


def _notes(route: RouteSnapshot, trouble: Trouble, would_be_refused: int) -> list[str]:
    incident = recent_incident(route)
    notes = [
        route.forced == "open" and "Opened by an override",
        route.isolation and f"Isolation: {describe_isolation(route.isolation)}",
        trouble.hanging and f"{counted(trouble.hanging, 'request')} with no response for over 5 s",
        incident and f"Incident {incident}",
        would_be_refused and f"Shadow mode would have refused {would_be_refused:,}",
    ]
    return [each for each in notes if isinstance(each, str)]


def _fullest_cap(name: str, route: RouteSnapshot, snapshot: Snapshot) -> Json | None:
    """Returns a route's cap with the fewest free slots, and the pattern for its Limit button."""
    caps = [(rule, snapshot.caps[rule]) for rule in route.caps if rule in snapshot.caps]
    if not caps:
        return None
    rule, cap = min(caps, key=_free_slots)
    is_own = rule == name or is_own_rule(rule, name)
    return {
        "name": printable(rule),
        "pattern": rule if is_own else name,
        "isShared": not is_own or cap.in_flight > route.in_flight,
        "isForAllServers": cap.scope == "cluster",
        "limit": cap.limit,
        "inFlight": cap.in_flight,
    }


def _free_slots(rule_and_cap: tuple[str, CapSnapshot]) -> int:
    _, cap = rule_and_cap
    return cap.limit - cap.in_flight


def _limits(snapshot: Snapshot) -> list[Json]:
    limits = sorted(snapshot.limits, key=lambda each: -each.refusals)[:_MOST_ROWS]
    caps = sorted(snapshot.caps.items(), key=_free_slots)[:_MOST_ROWS]
    rows = _rows((each.rule, printable(f"{each.allows}: {describe_use(each)}")) for each in limits)
    return rows + _rows((rule, describe_cap(cap)) for rule, cap in caps)


def _overrides(snapshot: Snapshot, fleet: Fleet | None) -> list[Json]:
    listed = (
        fleet.shared_overrides() + fleet.own_overrides() if fleet else described_overrides(snapshot)
    )
    return [
        {"id": o.id, "name": printable(o.route), "route": o.route, "text": text}
        for o, text in listed
    ]


def _rows(names_and_texts: Iterable[tuple[str, str]]) -> list[Json]:
    return [{"name": printable(name), "text": text} for name, text in names_and_texts]
