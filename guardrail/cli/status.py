"""`guardrail status` prints a table of routes for each running server."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from guardrail.cli.formatting import (
    counted,
    describe_cause,
    describe_override,
    format_duration,
    format_error,
    format_state,
)
from guardrail.cli.route_metrics import breaker_state, metrics_since
from guardrail.cli.server_discovery import RunningServer, attach_to_servers, not_found_error
from guardrail.cli.terminal import (
    console,
    duration_option,
    grid,
    json_option,
    print_json,
    server_option,
    table,
    text,
)
from guardrail.snapshot import RouteSnapshot, Snapshot

STATE_STYLES = {"closed": "green", "half_open": "bold yellow", "forced_closed": "magenta"}
_TRANSITIONS_SHOWN = 5
_BLIND = (
    "cannot see how long requests wait, so overload may go unnoticed. "
    "Have the proxy send X-Request-Start, and set request_start_header."
)


@click.command()
@server_option
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date, and show rates.")
@duration_option(
    "--every", "interval", default="1s", help="With --watch, the time between updates."
)
@json_option
def status(selector: str | None, watch: bool, interval: float, as_json: bool) -> None:
    """Show each route's breaker, load and refusals."""
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(selector, interval, as_json)
        return
    with attach_to_servers(selector) as servers:
        if as_json:
            print_json(_as_json(servers))
        if not servers:
            raise not_found_error(selector)
        if not as_json:
            console().print(_report(servers, {}))


def _watch(selector: str | None, interval: float, as_json: bool) -> None:
    """Prints the status every `interval` seconds until it is interrupted."""
    screen = console()
    if as_json:
        for servers, _ in _poll_servers(selector, interval):
            print_json(_as_json(servers), one_line=True)
    with Live(console=screen, auto_refresh=False) as live:
        for servers, before in _poll_servers(selector, interval):
            report = (
                _report(servers, before) if servers else format_error(not_found_error(selector))
            )
            if screen.is_terminal:
                live.update(report, refresh=True)
            else:
                screen.print(report, "")


def _poll_servers(
    selector: str | None, interval: float
) -> Iterator[tuple[list[RunningServer], dict[str, Snapshot]]]:
    """Yields the running servers and their previous snapshots by id, every `interval` seconds.

    It attaches afresh each time, so that it follows servers as they start and stop.
    """
    before: dict[str, Snapshot] = {}
    while True:
        with attach_to_servers(selector) as servers:
            yield servers, before
        before = {server.id: server.snapshot for server in servers}
        time.sleep(interval)


def _as_json(servers: list[RunningServer]) -> object:
    return {"servers": [asdict(server.snapshot) for server in servers]}


def _report(servers: list[RunningServer], before: dict[str, Snapshot]) -> Group:
    """Lays out each server's heading, route table and detail sections."""
    parts: list[RenderableType] = []
    for server in servers:
        snapshot, earlier = server.snapshot, before.get(server.id)
        parts += ["", _heading(server, earlier)]
        if blind := sum(worker.blind for worker in snapshot.workers):
            parts.append(text(f"{counted(blind, 'worker')} {_BLIND}", "bold yellow"))
        parts += ["", _route_table(snapshot, earlier)]
        for title, rows in _detail_sections(snapshot, earlier).items():
            if rows:
                section = grid()
                for row in rows:
                    section.add_row(*map(text, row))
                parts += ["", text(title, "bold"), section]
    return Group(*parts[1:])


def _heading(server: RunningServer, before: Snapshot | None) -> Text:
    snapshot = server.snapshot
    heading = Text.assemble(text(server.label, "bold"), "  ")
    heading.append(counted(len(snapshot.workers), "worker"))
    if overloaded := sum(worker.overloaded for worker in snapshot.workers):
        heading.append(f", {overloaded} overloaded", "bold red")
    if any(worker.stale_rules for worker in snapshot.workers):
        heading.append(", rules file broken (the last good rules apply)", "bold red")
    if any(worker.redis_down for worker in snapshot.workers):
        heading.append(", Redis down (rate limits count per host)", "bold red")
    heading.append(f", {snapshot.in_flight} in flight, {snapshot.queued} queued")
    return heading.append("  (a second)" if before else "  (since the start)", "dim")


def _route_table(snapshot: Snapshot, before: Snapshot | None) -> RenderableType:
    """Builds the table of routes, with rates since `before`, or totals if there is none."""
    seconds = snapshot.now - before.now if before else 1
    outcomes = {"Served": "", "Failed": "red", "Refused": "yellow"}
    if any(route.outcomes["ignored"] for route in snapshot.routes.values()):
        outcomes["Ignored"] = "yellow"
    routes = table("Route", "Breaker", right=("In flight", *outcomes, "Mean", "~p99"))
    # Open breakers first, since a live table is cut off at the bottom of the screen.
    for name, route in sorted(snapshot.routes.items(), key=lambda each: _is_closed(each[1])):
        metrics = metrics_since(route, before.routes.get(name) if before else None)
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


def _is_closed(route: RouteSnapshot) -> bool:
    return breaker_state(route) in (None, "closed", "forced_closed")


def _breaker_cell(route: RouteSnapshot) -> Text:
    if not (state := breaker_state(route)):
        return text("-", "dim")
    retry_in = (
        f" {format_duration(route.breaker.retry_in)}" if route.breaker and state == "open" else ""
    )
    breaker = None if route.forced else route.breaker
    scope = ", one address" if breaker and breaker.one_client else ""
    scope += " (shadow)" if breaker and breaker.shadow else ""
    return text(format_state(state) + retry_in + scope, STATE_STYLES.get(state, "bold red"))


def _modes(route: RouteSnapshot) -> str:
    enforced = ", ".join(route.enforced) or "nothing"
    return f"{', '.join(route.in_shadow)}; enforced: {enforced}"


def _in_flight_cell(route: RouteSnapshot) -> Text:
    limit = min(filter(None, (route.max_concurrency, route.adaptive_limit)), default=None)
    label = f"{route.in_flight}/{limit}" if limit else str(route.in_flight)
    label += f" +{route.queued}" if route.queued else ""
    return text(label, "yellow" if limit and route.in_flight >= limit else "")


def _detail_sections(
    snapshot: Snapshot, before: Snapshot | None
) -> dict[str, list[tuple[str, ...]]]:
    """Returns the rows of each section below the route table, by its title."""
    seconds = snapshot.now - before.now if before else 1
    metrics = {
        name: metrics_since(route, before.routes.get(name) if before else None)
        for name, route in snapshot.routes.items()
    }

    def by_reason(field: str) -> list[tuple[str, ...]]:
        return [
            (name, ", ".join(f"{n / seconds:,.0f} {reason}" for reason, n in counts.items()))
            for name, each in metrics.items()
            if (counts := getattr(each, field))
        ]

    return {
        "Refusals": by_reason("refusals"),
        "In shadow mode": [
            (name, _modes(route)) for name, route in snapshot.routes.items() if route.in_shadow
        ],
        "Would be refused, and ran": by_reason("shadow_refusals"),
        "Clients forgotten (raise rate_table_size)": [
            (rule, f"{count:,}") for rule, count in snapshot.dropped_counts.items() if count
        ],
        "Caps": [
            (rule, f"{cap.in_flight} of {cap.limit} taken, {cap.queued} queued")
            for rule, cap in snapshot.caps.items()
        ],
        "Overrides": [
            (each.route, describe_override(each, snapshot.now)) for each in snapshot.overrides
        ],
        "Latest transitions": [
            (
                time.strftime("%b %d %H:%M:%S", time.localtime(transition.at)),
                transition.route,
                f"{format_state(transition.new)}: {describe_cause(transition)}",
            )
            for transition in snapshot.transitions[-_TRANSITIONS_SHOWN:]
        ],
    }
