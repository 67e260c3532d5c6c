"""Lays out what `guardrail status` prints for a server, or for all servers of one name."""

from collections.abc import Mapping

from rich.console import Group, RenderableType
from rich.text import Text

from guardrail._durations import format_duration
from guardrail._routing.overrides import Override
from guardrail.cli.fleet import Fleet
from guardrail.cli.formatting import (
    automatic_limit,
    counted,
    describe_cap,
    describe_cause,
    describe_health,
    describe_isolation,
    describe_use,
    described_overrides,
    format_state,
    format_time,
    is_isolated,
    recent_incidents,
    worker_health,
)
from guardrail.cli.route_metrics import SHADOW, breaker_scopes, breaker_state, metrics_by_route
from guardrail.cli.terminal import grid, table, text
from guardrail.snapshot import RouteSnapshot, Snapshot

STATE_STYLES = {"closed": "green", "half_open": "bold yellow", "forced_closed": "magenta"}
_TRANSITIONS_SHOWN = 5
_BLIND = (
    "cannot see how long requests wait, so overload may go unnoticed. "
    "Have the proxy send X-Request-Start, and set request_start_header."
)


_Sections = dict[str, list[tuple[str, ...]]]


def server_report(
    label: str, snapshot: Snapshot, before: Snapshot | None, more: _Sections | None = None
) -> Group:
    """Returns a server's heading, routes and details, with rates since `before` if it is given."""
    before = before if before and before.now < snapshot.now else None
    heading = Text.assemble(text(label, "bold"), "  ", _health(snapshot))
    heading.append("  (a second)" if before else "  (since the start)", "dim")
    parts: list[RenderableType] = [heading]
    if blind := worker_health(snapshot).blind:
        parts.append(text(f"{counted(blind, 'worker')} {_BLIND}", "bold yellow"))
    parts += ["", _route_table(snapshot, before)]
    for title, rows in (_detail_sections(snapshot, before) | (more or {})).items():
        if rows:
            section = grid()
            for row in rows:
                section.add_row(*map(text, row))
            parts += ["", text(title, "bold"), section]
    return Group(*parts)


def fleet_report(fleet: Fleet, before: Mapping[str, Snapshot]) -> Group:
    """Returns the report on a fleet's totals, with a line for each server."""
    servers: list[tuple[str, ...]] = [(each.label, each.describe()) for each in fleet.servers]
    if fleet.unreadable:
        servers.append((f"{fleet.unreadable} more", "of another version; not counted"))
    more: _Sections = {
        "Servers": servers,
        "Overrides for every server": _override_rows(fleet.shared_overrides()),
        "Overrides on one server": _override_rows(fleet.own_overrides()),
    }
    return server_report(fleet.label, fleet.total(), fleet.total(before) if before else None, more)


def _override_rows(overrides: list[tuple[Override, str]]) -> list[tuple[str, ...]]:
    return [(each.route, description, f"id {each.id}") for each, description in overrides]


def _health(snapshot: Snapshot) -> Text:
    workers, *problems, requests = describe_health(snapshot)
    return Text(", ").join(
        [text(workers), *(text(p, "bold red") for p in problems), text(requests)]
    )


def _route_table(snapshot: Snapshot, before: Snapshot | None) -> RenderableType:
    """Builds the table of routes, with rates since `before`, or totals if there is none."""
    seconds = snapshot.now - before.now if before else 1
    outcomes = {"Served": "", "Failed": "red", "Refused": "yellow"}
    for title in "Ignored", "Abandoned":
        if any(route.outcomes[title.lower()] for route in snapshot.routes.values()):
            outcomes[title] = "yellow"
    routes = table("Route", "Breaker", right=("In flight", *outcomes, "Mean", "~p99"))
    by_route = metrics_by_route(snapshot, before)
    # Trouble first, since a live table is cut off at the bottom of the screen.
    for name, route in sorted(snapshot.routes.items(), key=lambda each: _is_calm(each[1])):
        metrics = by_route[name]
        counts = ((getattr(metrics, title.lower()), style) for title, style in outcomes.items())
        routes.add_row(
            text(name),
            _breaker_cell(route),
            _in_flight_cell(route),
            *(text(f"{n / seconds:,.0f}", style if n else "dim") for n, style in counts),
            format_duration(metrics.mean),
            format_duration(metrics.p99),
        )
    return routes


def _is_calm(route: RouteSnapshot) -> bool:
    return breaker_state(route) in (None, "closed", "forced_closed") and not is_isolated(route)


def _breaker_cell(route: RouteSnapshot) -> Text:
    if not (state := breaker_state(route)):
        return text("-", "dim")
    retry_in = (
        f" {format_duration(route.breaker.retry_in)}" if route.breaker and state == "open" else ""
    )
    scope = "".join(f" ({s})" if s == SHADOW else f", {s}" for s in breaker_scopes(route))
    return text(format_state(state) + retry_in + scope, STATE_STYLES.get(state, "bold red"))


def _modes(route: RouteSnapshot) -> str:
    enforced = ", ".join(route.enforced) or "nothing"
    return f"{', '.join(route.in_shadow)}; enforced: {enforced}"


def _in_flight_cell(route: RouteSnapshot) -> Text:
    limit = min(filter(None, (route.max_concurrency, automatic_limit(route))), default=None)
    label = f"{route.in_flight}/{limit}" if limit else str(route.in_flight)
    label += f" +{route.queued}" if route.queued else ""
    return text(label, "yellow" if limit and route.in_flight >= limit else "")


def _detail_sections(snapshot: Snapshot, before: Snapshot | None) -> _Sections:
    """Returns the rows of each section below the route table, by its title."""
    seconds = snapshot.now - before.now if before else 1
    metrics = metrics_by_route(snapshot, before)

    def by_reason(field: str) -> list[tuple[str, ...]]:
        return [
            (name, ", ".join(f"{n / seconds:,.0f} {reason}" for reason, n in counts.items()))
            for name, each in metrics.items()
            if (counts := getattr(each, field))
        ]

    return {
        "Isolated": [
            (name, describe_isolation(route.isolation))
            for name, route in snapshot.routes.items()
            if route.isolation
        ],
        "Refusals": by_reason("refusals"),
        "In shadow mode": [
            (name, _modes(route)) for name, route in snapshot.routes.items() if route.in_shadow
        ],
        "Would be refused, and ran": by_reason("shadow_refusals"),
        "Clients forgotten (raise rate_table_size)": [
            (rule, f"{count:,}") for rule, count in snapshot.dropped_counts.items() if count
        ],
        "Caps": [(rule, describe_cap(cap)) for rule, cap in snapshot.caps.items()],
        "Limits": [(each.rule, each.allows, describe_use(each)) for each in snapshot.limits],
        "Overrides": _override_rows(described_overrides(snapshot)),
        "Incidents": [*recent_incidents(snapshot)],
        "Latest transitions": [
            (
                format_time(transition.at),
                transition.route,
                f"{format_state(transition.new)}: {describe_cause(transition)}",
            )
            for transition in snapshot.transitions[-_TRANSITIONS_SHOWN:]
        ],
    }
