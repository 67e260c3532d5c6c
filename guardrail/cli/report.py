"""Lays out what `guardrail status` prints for a server, or for all servers of one name."""

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from guardrail._core.counters import REASONS
from guardrail._durations import format_duration
from guardrail.cli.facts import Facts
from guardrail.cli.formatting import (
    automatic_limit,
    describe_health,
    format_state,
    format_time,
    is_isolated,
)
from guardrail.cli.rates import Activities, activities
from guardrail.cli.route_metrics import SHADOW, breaker_scopes, breaker_state, mean_of, percentile
from guardrail.cli.terminal import grid, table, text
from guardrail.snapshot import RouteSnapshot, Snapshot

STATE_STYLES = {"closed": "green", "half_open": "bold yellow", "forced_closed": "magenta"}
_TRANSITIONS_SHOWN = 5


def report(facts: Facts, rates: Activities | None = None) -> Group:
    """Returns a heading, the routes and the details, with `rates` or else with totals."""
    snapshot, span = facts.snapshot, facts.since() if rates is None else "a second"
    heading = Text.assemble(text(facts.label, "bold"), "  ", _health(snapshot))
    heading.append(f"  ({span})", "dim")
    shown = activities(snapshot) if rates is None else activities(snapshot, snapshot) | rates
    parts: list[RenderableType] = [heading]
    parts += [text(each, "bold yellow") for each in facts.warnings().values()]
    parts += ["", _route_table(snapshot, shown), *_recent_refusals(facts)]
    for title, rows in _sections(facts, shown, span).items():
        parts += _section(title, rows) if rows else []
    return Group(*parts)


def _section(title: str, rows: Iterable[Sequence[str]]) -> list[RenderableType]:
    section = grid()
    for row in rows:
        section.add_row(*map(text, row))
    return ["", text(title, "bold"), section]


def _recent_refusals(facts: Facts) -> list[RenderableType]:
    def describe(route: str) -> str:
        refusals = facts.refusals(route)
        limits = refusals.describe_limits()
        return _by_reason(refusals.by_reason) + (f": {limits}" if limits else "")

    parts: list[RenderableType] = ["", text(f"Nothing refused in {facts.period()}", "dim")]
    if rows := facts.by_route(describe):
        parts = _section(f"Refused in {facts.period()}", rows)
    return [*parts, *(text(each, "yellow") for each in facts.gaps())]


def _by_reason(counts: Mapping[str, float], prefix: str = "") -> str:
    found = sorted((-counts.get(prefix + reason, 0), reason) for reason in REASONS)
    return ", ".join(f"{-count:,.0f} {reason}" for count, reason in found if count)


def _health(snapshot: Snapshot) -> Text:
    workers, *problems, requests = describe_health(snapshot)
    return Text(", ").join(
        [text(workers), *(text(p, "bold red") for p in problems), text(requests)]
    )


def _route_table(snapshot: Snapshot, shown: Activities) -> RenderableType:
    outcomes = {"Served": "", "Failed": "red", "Refused": "yellow"}
    for title in "Ignored", "Abandoned":
        if any(route.outcomes[title.lower()] for route in snapshot.routes.values()):
            outcomes[title] = "yellow"
    routes = table("Route", "Breaker", right=("In flight", *outcomes, "Mean", "~p99"))
    # Trouble first, since a live table is cut off at the bottom of the screen.
    for name, route in sorted(snapshot.routes.items(), key=lambda each: _is_calm(each[1])):
        _, rates, latency = shown[name]
        rates = {**rates, "refused": sum(rates.get(reason, 0) for reason in REASONS)}
        counts = ((rates.get(title.lower(), 0), style) for title, style in outcomes.items())
        routes.add_row(
            text(name),
            _breaker_cell(route),
            _in_flight_cell(route),
            *(text(f"{n:,.0f}", style if n else "dim") for n, style in counts),
            format_duration(mean_of(latency)),
            format_duration(percentile(latency, 0.99)),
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


def _in_flight_cell(route: RouteSnapshot) -> Text:
    limit = min(filter(None, (route.max_concurrency, automatic_limit(route))), default=None)
    label = f"{route.in_flight}/{limit}" if limit else str(route.in_flight)
    label += f" +{route.queued}" if route.queued else ""
    return text(label, "yellow" if limit and route.in_flight >= limit else "")


def _sections(facts: Facts, shown: Activities, span: str) -> dict[str, Sequence[Sequence[str]]]:
    """Returns the rows of each further section, by its title."""
    return {
        f"Refusals {span}": facts.by_route(lambda name: _by_reason(shown[name].rates)),
        "Warming up": facts.by_route(facts.warm_up),
        "Breakers": facts.by_route(facts.breaker_servers),
        "Isolated": facts.by_route(facts.isolation),
        f"Cache and fallbacks {facts.since()}": facts.by_route(facts.reuse),
        "In shadow mode": facts.by_route(facts.shadow_modes),
        "Would be refused, and ran": facts.by_route(
            lambda name: _by_reason(shown[name].rates, f"{SHADOW} ")
        ),
        "Clients forgotten (raise rate_table_size, or Redis's memory)": facts.forgotten_clients(),
        "Caps": facts.caps(),
        "Limits": facts.limits(),
        "Overrides": [(each.route, words, f"id {each.id}") for each, words in facts.overrides()],
        "Incidents": facts.by_route(facts.incident),
        "Latest transitions": [
            (format_time(at), route, f"{format_state(state)}: {cause}")
            for at, route, state, cause in facts.transitions(_TRANSITIONS_SHOWN)
        ],
        "Servers": facts.servers(),
    }
