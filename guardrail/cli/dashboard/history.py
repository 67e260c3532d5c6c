"""Samples the servers each second, so that the page has a past to show when it is opened."""

import time
from collections import deque
from typing import Any, NamedTuple

from guardrail._routing.rulebook import OTHER_ROUTES
from guardrail.cli.changes import caps_over
from guardrail.cli.figures import Activity, activity, breaker_state
from guardrail.cli.servers import Server, ServerError, attached, not_found
from guardrail.cli.wording import cause_of, effect_of, printable
from guardrail.snapshot import RouteSnapshot, Snapshot

STEP = 1.0
_KEPT = 120


class Point(NamedTuple):
    tick: int
    served: float  # a second, like the next three
    refused: float
    failed: float
    ignored: float
    mean: float | None
    p99: float | None
    state: str | None


class History:
    def __init__(self, wanted: str | None) -> None:
        self._wanted, self._tick = wanted, 0
        self._snapshots: dict[str, Snapshot] = {}
        self._points: dict[tuple[str, str], deque[Point]] = {}
        self._servers: list[dict[str, Any]] = []
        self._problem: str | None = None
        self._sampled_at = 0.0

    def sample(self) -> None:
        try:
            with attached(self._wanted) as servers:
                self._problem = None if servers else str(not_found(self._wanted))
        except ServerError as error:
            servers, self._problem = [], str(error)
        self._servers = [self._describe(server) for server in servers]
        self._snapshots = {server.id: server.snapshot for server in servers}
        self._points = {
            key: each for key, each in self._points.items() if key[0] in self._snapshots
        }
        self._tick, self._sampled_at = self._tick + 1, time.time()

    def figures(self, after: int) -> dict[str, Any]:
        """The present, and the points that came after a tick."""

        def with_points(server: dict[str, Any], route: dict[str, Any]) -> dict[str, Any]:
            points = self._points.get((server["id"], route["pattern"]), ())
            return route | {"points": [each._asdict() for each in points if each.tick > after]}

        return {
            "tick": self._tick,
            "kept": _KEPT,
            "at": self._sampled_at,
            "problem": self._problem,
            "servers": [
                server | {"routes": [with_points(server, route) for route in server["routes"]]}
                for server in self._servers
            ],
        }

    def _describe(self, server: Server) -> dict[str, Any]:
        snapshot, before = server.snapshot, self._snapshots.get(server.id)
        routes = []
        for name, route in snapshot.routes.items():
            recent = activity(route, before.routes.get(name) if before else route)
            if before:
                points = self._points.setdefault((server.id, name), deque(maxlen=_KEPT))
                points.append(self._point(route, recent, snapshot.now - before.now))
            routes.append(_route(name, route, recent, snapshot))
        return {
            "id": server.id,
            "label": server.label,
            "workers": len(snapshot.workers),
            "overloaded": sum(worker.overloaded for worker in snapshot.workers),
            "staleRules": any(worker.stale_rules for worker in snapshot.workers),
            "redisDown": any(worker.redis_down for worker in snapshot.workers),
            "inFlight": snapshot.in_flight,
            "queued": snapshot.queued,
            "routes": routes,
            "overrides": [
                {"route": each.route, "effect": effect_of(each, snapshot.now)}
                for each in snapshot.overrides
            ],
            "transitions": [
                {"at": c.at, "route": printable(c.route), "state": c.new, "cause": cause_of(c)}
                for c in reversed(snapshot.transitions)
            ],
        }

    def _point(self, route: RouteSnapshot, did: Activity, seconds: float) -> Point:
        served, refused, failed, ignored = (
            round(count / seconds, 1)
            for count in (did.served, did.refused, did.failed, did.ignored)
        )
        return Point(
            self._tick + 1,
            served,
            refused,
            failed,
            ignored,
            did.mean,
            did.p99,
            breaker_state(route),
        )


def _route(name: str, route: RouteSnapshot, recent: Activity, snapshot: Snapshot) -> dict[str, Any]:
    # To raise a cap, the override must name the rule that owns it, however that is spelt.
    owners = (
        owner.route
        for owner, limit in caps_over(name, snapshot)
        if limit == route.max_concurrency and owner.pattern and not owner.pattern.is_open_ended
    )
    return {
        "name": printable(name),
        "pattern": name,
        "capOwner": next(owners, name) if route.max_concurrency else name,
        "canOverride": name != OTHER_ROUTES,
        "state": breaker_state(route),
        "retryIn": route.breaker.retry_in if route.breaker else 0,
        "inFlight": route.in_flight,
        "queued": route.queued,
        "cap": route.max_concurrency,
        "adaptiveLimit": route.adaptive_limit,
        "reasons": list(recent.refusals),
        "shadowRefused": recent.shadow_refused,
    }
