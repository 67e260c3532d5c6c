"""Keeps two minutes of metrics, so that the charts are already filled when the page opens."""

import time
from collections import deque
from typing import Any, NamedTuple

from guardrail._routing.overrides import DEPENDENCY
from guardrail.cli.formatting import describe_cause, describe_override, printable
from guardrail.cli.overrides import caps_covering
from guardrail.cli.route_metrics import RouteMetrics, breaker_state, metrics_since
from guardrail.cli.server_discovery import (
    RunningServer,
    ServerError,
    attach_to_servers,
    not_found_error,
)
from guardrail.snapshot import RouteSnapshot, Snapshot

SAMPLE_INTERVAL = 1.0
_MAX_POINTS = 120


class ChartPoint(NamedTuple):
    """One route's request rates, latency and breaker state in one sample."""

    tick: int  # the sample's sequence number
    served: float  # per second, like the next three
    refused: float
    failed: float
    ignored: float
    mean: float | None
    p99: float | None
    state: str | None


class MetricsHistory:
    """The latest state of the selected servers, and the recent chart points of their routes."""

    def __init__(self, selector: str | None) -> None:
        self._selector, self._tick = selector, 0
        self._snapshots: dict[str, Snapshot] = {}
        self._points: dict[tuple[str, str], deque[ChartPoint]] = {}
        self._servers: list[dict[str, Any]] = []
        self._problem: str | None = None
        self._sampled_at = 0.0

    def sample(self) -> None:
        """Reads the running servers, and forgets the points of those that have stopped."""
        try:
            with attach_to_servers(self._selector) as servers:
                self._problem = None if servers else str(not_found_error(self._selector))
        except ServerError as error:
            servers, self._problem = [], str(error)
        self._servers = [self._sample_server(server) for server in servers]
        self._snapshots = {server.id: server.snapshot for server in servers}
        self._points = {
            key: each for key, each in self._points.items() if key[0] in self._snapshots
        }
        self._tick, self._sampled_at = self._tick + 1, time.time()

    def as_json(self, after: int) -> dict[str, Any]:
        """Returns what the page draws: the latest state, and the points later than tick `after`."""

        def with_points(server: dict[str, Any], route: dict[str, Any]) -> dict[str, Any]:
            points = self._points.get((server["id"], route["pattern"]), ())
            return route | {"points": [each._asdict() for each in points if each.tick > after]}

        return {
            "tick": self._tick,
            "kept": _MAX_POINTS,
            "at": self._sampled_at,
            "problem": self._problem,
            "servers": [
                server | {"routes": [with_points(server, route) for route in server["routes"]]}
                for server in self._servers
            ],
        }

    def _sample_server(self, server: RunningServer) -> dict[str, Any]:
        """Adds a chart point for each of a server's routes, and returns its state as JSON."""
        snapshot, before = server.snapshot, self._snapshots.get(server.id)
        routes = []
        for name, route in snapshot.routes.items():
            recent = metrics_since(route, before.routes.get(name) if before else route)
            if before:
                points = self._points.setdefault((server.id, name), deque(maxlen=_MAX_POINTS))
                points.append(
                    _chart_point(self._tick + 1, route, recent, snapshot.now - before.now)
                )
            routes.append(_route_json(name, route, recent, snapshot))
        return {
            "id": server.id,
            "label": server.label,
            "workers": len(snapshot.workers),
            "overloaded": sum(worker.overloaded for worker in snapshot.workers),
            "blind": sum(worker.blind for worker in snapshot.workers),
            "staleRules": any(worker.stale_rules for worker in snapshot.workers),
            "redisDown": any(worker.redis_down for worker in snapshot.workers),
            "inFlight": snapshot.in_flight,
            "queued": snapshot.queued,
            "routes": routes,
            "overrides": [
                {"route": each.route, "effect": describe_override(each, snapshot.now)}
                for each in snapshot.overrides
            ],
            "transitions": [
                {
                    "at": c.at,
                    "route": printable(c.route),
                    "state": c.new,
                    "cause": describe_cause(c),
                }
                for c in reversed(snapshot.transitions)
            ],
        }


def _chart_point(
    tick: int, route: RouteSnapshot, metrics: RouteMetrics, seconds: float
) -> ChartPoint:
    counts = metrics.served, metrics.refused, metrics.failed, metrics.ignored
    served, refused, failed, ignored = (round(count / seconds, 1) for count in counts)
    state = breaker_state(route)
    return ChartPoint(tick, served, refused, failed, ignored, metrics.mean, metrics.p99, state)


def _route_json(
    name: str, route: RouteSnapshot, recent: RouteMetrics, snapshot: Snapshot
) -> dict[str, Any]:
    """Returns a route's current state, as its card on the page shows it."""
    # To raise a cap, the override must name the rule that owns it, however that is spelt.
    owners = (
        owner.route
        for owner, limit in caps_covering(name, snapshot)
        if limit == route.max_concurrency and owner.pattern and not owner.pattern.is_open_ended
    )
    return {
        "name": printable(name),
        "pattern": name,
        "capOwner": next(owners, name) if route.max_concurrency else name,
        "canOverride": "/" in name or name.startswith(DEPENDENCY),  # overrides go by patterns
        "state": breaker_state(route),
        "retryIn": route.breaker.retry_in if route.breaker else 0,
        "inFlight": route.in_flight,
        "queued": route.queued,
        "cap": route.max_concurrency,
        "adaptiveLimit": route.adaptive_limit,
        "reasons": list(recent.refusals),
        "shadowRefused": recent.shadow_refused,
    }
