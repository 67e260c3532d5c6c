"""`guardrail suggest` watches a server's traffic, and proposes starting values for its rules."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import click

from guardrail._durations import format_duration
from guardrail._routing.health_checks import is_health_check_route
from guardrail._rules.file import FORMAT_VERSION
from guardrail._runtime.snapshots import take_snapshot
from guardrail.cli.formatting import counted, printable, toml
from guardrail.cli.overrides import pattern_of
from guardrail.cli.route_metrics import RouteMetrics, metrics_since
from guardrail.cli.server_discovery import attach_to_one, now
from guardrail.cli.terminal import duration_option, json_option, print_json, server_option
from guardrail.snapshot import Snapshot

_HEADROOM = 1.2
_MIN_CAP = 4  # requests come in bursts, however fast a route is
_SLOW_FACTOR = 2
_MIN_DURATION = 0.1  # below this, one pause of the interpreter would make calls "slow"
_MIN_CALLS = 20


@dataclass(frozen=True, slots=True)
class Suggestion:
    """The settings proposed for one route, with the measurements that they come from."""

    route: str
    calls: int
    refused: int
    peak_rate: float
    peak_in_flight: int
    mean_latency: float
    p99: float
    max_concurrency: int
    max_queueing_time: float
    slow_call_duration: float


class TrafficObserver:
    """Keeps the first and last snapshots of a server, and each route's peaks between them."""

    def __init__(self, first: Snapshot) -> None:
        self._first = self._last = first
        self._peaks: dict[str, tuple[float, int]] = {}

    @property
    def seconds(self) -> float:
        return self._last.now - self._first.now

    def add(self, snapshot: Snapshot) -> None:
        for name, route in snapshot.routes.items():
            completed = metrics_since(route, self._last.routes.get(name)).latency.count
            rate, in_flight = self._peaks.get(name, (0.0, 0))
            rate = max(rate, completed / (snapshot.now - self._last.now))
            self._peaks[name] = rate, max(in_flight, route.in_flight)
        self._last = snapshot

    def suggestions(self) -> tuple[list[Suggestion], dict[str, str]]:
        """Returns the suggestions, and for each route that has none, the reason."""
        suggestions, skipped, keys = [], {}, set()
        for name, (rate, in_flight) in self._peaks.items():
            metrics = metrics_since(self._last.routes[name], self._first.routes.get(name))
            calls, pattern = metrics.latency.count, pattern_of(name)
            if not pattern or pattern.key in keys:
                skipped[name] = "no rule can name it"
            elif is_health_check_route(pattern):
                skipped[name] = "a health check must not be refused"
            elif calls < _MIN_CALLS:
                skipped[name] = f"{counted(calls, 'call')} seen, and {_MIN_CALLS} are needed"
            else:
                keys.add(pattern.key)
                suggestions.append(_suggest_for(name, metrics, rate, in_flight))
        return suggestions, skipped


@click.command()
@server_option
@duration_option("--duration", "-d", default="60s", help="How long to watch.")
@json_option
def suggest(selector: str | None, duration: float, as_json: bool) -> None:
    """Watch a server's traffic, and print starting values as TOML.

    Run it at a busy time, while the service is healthy.
    """
    with attach_to_one(selector) as server, suppress(KeyboardInterrupt):
        observer, steps = TrafficObserver(server.snapshot), max(1, round(duration))
        notice = f"Watching {server.label} for {format_duration(duration)}; Ctrl-C ends it early."
        click.echo(printable(notice), err=True)
        for _ in range(steps):
            time.sleep(duration / steps)
            observer.add(take_snapshot(server.store, now()))
    suggestions, skipped = observer.suggestions()
    if as_json:
        rules = [asdict(each) for each in suggestions]
        print_json({"seconds": observer.seconds, "rules": rules, "skipped": skipped})
    else:
        click.echo("\n".join(as_toml(suggestions, skipped, observer.seconds)))
    if not suggestions:
        raise click.ClickException("too little traffic to judge; watch for longer with --duration")


def as_toml(
    suggestions: Sequence[Suggestion], skipped: dict[str, str], seconds: float
) -> Iterator[str]:
    """Yields the lines of a rules file, with comments that show how each value was derived."""
    watched = format_duration(seconds)
    yield f'# From {watched} of traffic. Try these with mode = "shadow" first.'
    yield f"version = {FORMAT_VERSION}"
    for each in suggestions:
        yield f"\n[rules.{toml(each.route)}]"
        if each.refused:
            yield f"# {each.refused:,} requests were refused, and are not in these figures."
        busy = each.peak_rate * each.mean_latency
        mean, p99 = format_duration(each.mean_latency), format_duration(each.p99)
        yield (
            f"# peak {each.peak_rate:.1f}/s x mean {mean} x {_HEADROOM}"
            f" = {busy * _HEADROOM:.2f}, from {each.calls:,} calls"
        )
        if each.peak_in_flight > busy:  # streams and background tasks outlast their latency
            seen = each.peak_in_flight
            yield f"# but {seen} ran at once, and {seen} x {_HEADROOM} = {seen * _HEADROOM:.2f}"
        if (peak := _poisson_peak(busy)) > max(busy, each.peak_in_flight) * _HEADROOM:
            yield f"# but arrivals vary, and {busy:.2f} + 3 x sqrt({busy:.2f}) = {peak:.2f}"
        if each.max_concurrency == _MIN_CAP:
            yield f"# (no cap goes below {_MIN_CAP})"
        yield f"max_concurrency = {each.max_concurrency}"
        yield f"# p99 is about {p99}: wait = p99, slow call = {_SLOW_FACTOR} x p99"
        if each.p99 < _MIN_DURATION:
            yield f"# (neither goes below {format_duration(_MIN_DURATION)})"
        yield f'max_queueing_time = "{each.max_queueing_time * 1000:.0f}ms"'
        yield f'breaker = {{ slow_call_duration = "{each.slow_call_duration * 1000:.0f}ms" }}'
    if skipped:
        yield ""
    for name, reason in skipped.items():
        yield f"# Nothing for {toml(name)}: {reason}."


def _suggest_for(route: str, metrics: RouteMetrics, rate: float, in_flight: int) -> Suggestion:
    """Derives a route's settings from its latency, its peak rate and its peak in flight."""
    mean, p99 = metrics.mean or 0.0, metrics.p99 or 0.0
    busy = rate * mean  # the mean number in flight, by Little's law
    cap = max(max(busy, in_flight) * _HEADROOM, _poisson_peak(busy), _MIN_CAP)
    return Suggestion(
        route=route,
        calls=metrics.latency.count,
        refused=metrics.refused,
        peak_rate=rate,
        peak_in_flight=in_flight,
        mean_latency=mean,
        p99=p99,
        max_concurrency=math.ceil(cap),
        max_queueing_time=round(max(_MIN_DURATION, p99), 3),
        slow_call_duration=round(max(_MIN_DURATION, _SLOW_FACTOR * p99), 3),
    )


def _poisson_peak(mean: float) -> float:
    """Returns the mean number in flight plus three standard deviations, for Poisson arrivals."""
    return mean + 3 * math.sqrt(mean)
