"""What is said of a server or a fleet. `status` and the dashboard only lay it out."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from guardrail._config.owner import NAMED
from guardrail._core.recent import PERIOD
from guardrail._routing.overrides import Override
from guardrail.cli.formatting import (
    counted,
    describe_cap,
    describe_cause,
    describe_isolation,
    describe_use,
    described_overrides,
    format_state,
    listed,
    recent_incident,
    worker_health,
)
from guardrail.cli.route_metrics import breaker_state
from guardrail.cli.sources import Seen
from guardrail.snapshot import RecentRefusals, RouteSnapshot

_WARNINGS = {
    "stale-rules": "The rules file cannot be used, so the last good rules apply. "
    "`guardrail check FILE` says why.",
    "blind": "{workers} cannot see how long requests wait, so overload may go unnoticed. "
    "Have the proxy send X-Request-Start, and set request_start_header.",
    "redis-down": "Redis cannot be used, so each server keeps its limits alone. "
    "The server's log says why.",
    "unknown-routes": "Not all of the app's routes are known, so rules go by the path alone there. "
    "The server's log says more.",
}


class Row(NamedTuple):
    """One line of a list: a route, a rule or a server, and what is said of it."""

    name: str
    text: str


class Refusals(NamedTuple):
    """One route's refusals in the period, each with the most frequent first."""

    by_reason: dict[str, int]
    by_limit: dict[str, int]  # of those that a limit made

    def describe_limits(self) -> str:
        return "; ".join(f"{count:,} by {limit}" for limit, count in self.by_limit.items())


class Facts:
    """One server, or a fleet's total, at the Unix time `now`. That may be after its snapshot."""

    def __init__(self, seen: Seen, now: float) -> None:
        self.label, self.snapshot, self.fleet = seen.label, seen.snapshot, seen.fleet
        self._now = now

    def period(self) -> str:
        """Returns the time that `refusals` cover, such as "the last 60 s"."""
        started_at = self.snapshot.started_at
        if started_at and (seconds := self._now - started_at) < PERIOD:
            return f"the {max(1, seconds):.0f} s since the server's start"
        return f"the last {PERIOD} s"

    def since(self) -> str:
        """Returns the time that totals cover."""
        return "since each server's start" if self.fleet else "since the start"

    def refusals(self, route: str, shadow: bool = False) -> Refusals:
        by_reason, by_limit = Counter[str](), Counter[str]()
        for each in self.snapshot.routes[route].recent_refusals:
            count = sum(n for second, n in each.counts.items() if second > self._now - PERIOD)
            if count and each.shadow == shadow:
                by_reason[each.reason] += count
                if each.limit:
                    by_limit[_name_of_limit(each)] += count
        return Refusals(dict(by_reason.most_common()), dict(by_limit.most_common()))

    def gaps(self) -> list[str]:
        """Returns a sentence for each part of the period's refusals that cannot be known."""
        if not (fleet := self.fleet):
            is_earlier = self.snapshot.started_at is None
            return ["This server's version keeps no recent refusals."] if is_earlier else []
        gaps = []
        if silent := [each.label for each in fleet.servers if each.is_gone]:
            gaps.append(f"Not counted: whatever {listed(silent)} refused after falling silent.")
        if earlier := [x.label for x in fleet.running if x.snapshot.started_at is None]:
            gaps.append(f"Not counted: {listed(earlier)}, of a version that keeps no such counts.")
        if any(each.summary.redis_failed_at > self._now - PERIOD for each in fleet.running):
            gaps.append("Redis has been away, so a server that stopped meanwhile may be missing.")
        return gaps

    def warnings(self) -> dict[str, str]:
        """Returns what keeps the guard from doing its work, by a short name."""
        health = worker_health(self.snapshot)
        # An app with no framework has no routes to miss.
        misses = any(each.unknown_routes in ("missed", "failed") for each in self.snapshot.workers)
        applying = health.stale_rules, health.blind, health.redis_down, misses
        return {
            name: text.format(workers=counted(health.blind, "worker"))
            for (name, text), applies in zip(_WARNINGS.items(), applying, strict=True)
            if applies
        }

    def breaker_servers(self, route: str) -> str | None:
        """Says on which of a fleet's servers a route's breaker is not closed."""
        if not self.fleet or breaker_state(self.snapshot.routes[route]) in (None, "closed"):
            return None
        return self._where(route, lambda each: format_state(breaker_state(each) or "closed"))

    def isolation(self, route: str) -> str | None:
        if not (isolation := self.snapshot.routes[route].isolation):
            return None
        where = self._where(route, lambda each: "isolated" if each.isolation else None)
        return describe_isolation(isolation) + (f"; {where}" if where else "")

    def incident(self, route: str) -> str | None:
        return recent_incident(self.snapshot.routes[route], self._now)

    def shadow_modes(self, route: str) -> str | None:
        found = self.snapshot.routes[route]
        enforced = ", ".join(found.enforced) or "nothing"
        return f"{', '.join(found.in_shadow)}; enforced: {enforced}" if found.in_shadow else None

    def reuse(self, route: str) -> str | None:
        """Says what a route's cache and its fallback for errors have answered."""
        found = self.snapshot.routes[route]
        counts = {**found.cache, "replaced by the fallback": found.error_fallbacks}
        return ", ".join(f"{count:,} {result}" for result, count in counts.items() if count)

    def warm_up(self, route: str) -> str | None:
        share = self.snapshot.routes[route].warm_up_share or 1.0
        return f"at {int(share * 100)}% of its caps and total rates" if share < 1 else None

    def by_route(self, fact: Callable[[str], str | None]) -> list[Row]:
        """Returns a row for each route of which there is something to say."""
        return [Row(name, text) for name in self.snapshot.routes if (text := fact(name))]

    def shares(self, rule: str) -> str | None:
        """Says what a fleet's total of a cap is made of, such as "4 on each of 3 servers"."""
        caps = self.fleet.caps(rule) if self.fleet else []
        if len(caps) < 2 or any(each.scope == "cluster" for each in caps):
            return None
        if len({each.limit for each in caps}) == 1:
            return f"{caps[0].limit} on each of {len(caps)} servers"
        return f"{' + '.join(str(each.limit) for each in caps)} on {len(caps)} servers"

    def caps(self) -> list[Row]:
        """Returns the caps on everybody together, the fullest first."""
        caps = sorted(self.snapshot.caps.items(), key=lambda x: x[1].limit - x[1].in_flight)
        return [Row(rule, describe_cap(cap, self.shares(rule))) for rule, cap in caps]

    def limits(self) -> list[Row]:
        """Returns the rate limits and the caps for each key, by how many they have refused."""
        limits = sorted(self.snapshot.limits, key=lambda each: -each.refusals)
        return [Row(each.rule, f"{each.allows}: {describe_use(each)}") for each in limits]

    def forgotten_clients(self) -> list[Row]:
        dropped = self.snapshot.dropped_counts.items()
        return [Row(rule, f"{count:,}") for rule, count in dropped if count]

    def overrides(self) -> list[tuple[Override, str]]:
        if self.fleet:
            return self.fleet.shared_overrides() + self.fleet.own_overrides()
        return described_overrides(self.snapshot)

    def transitions(self, most: int) -> list[tuple[float, str, str, str]]:
        """Returns the time, route, new state and cause of the latest, the oldest first."""
        servers = self.fleet.running if self.fleet else []
        found = [(t, f", on {each.label}") for each in servers for t in each.snapshot.transitions]
        found = found or [(each, "") for each in self.snapshot.transitions]
        latest = sorted(found, key=lambda each: each[0].at)[-most:]
        return [(t.at, t.route, t.new, describe_cause(t) + where) for t, where in latest]

    def servers(self) -> list[Row]:
        if not (fleet := self.fleet):
            return []
        rows = [Row(each.label, each.describe()) for each in fleet.servers]
        more = Row(f"{fleet.unreadable} more", "of another version; not counted")
        return [*rows, more] if fleet.unreadable else rows

    def _where(self, route: str, state_of: Callable[[RouteSnapshot], str | None]) -> str | None:
        """Returns such as "open on 1 of 3 servers: web-2", for each state other than closed."""
        running, by_state = self.fleet.running if self.fleet else [], dict[str, list[str]]()
        for server in running:
            found = server.snapshot.routes.get(route)
            if found and (state := state_of(found)) and state != "closed":
                by_state.setdefault(state, []).append(server.label)
        return "; ".join(
            f"{state} on {len(labels)} of {counted(len(running), 'server')}: {listed(labels)}"
            for state, labels in by_state.items()
        )


def _name_of_limit(refusals: RecentRefusals) -> str:
    """Returns a named limit's name as the lists show it, or a rule with what it allows."""
    limit = refusals.limit or ""
    is_named = " " not in limit and "/" not in limit  # a name has neither, a description one
    return NAMED + limit if is_named else f"{refusals.rule} ({limit})"
