"""`guardrail suggest` watches a server's traffic, and proposes starting values for its rules."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import click

from guardrail._core.request import CLIENT_TIMEOUT
from guardrail._durations import format_duration
from guardrail._routing.health_checks import is_health_check_route
from guardrail._rules.file import FORMAT_VERSION
from guardrail._runtime.snapshots import take_snapshot
from guardrail.cli.formatting import counted, printable, toml
from guardrail.cli.overrides import pattern_of
from guardrail.cli.route_metrics import RouteMetrics, mean_of, metrics_since, percentile
from guardrail.cli.server_discovery import attach_to_one, now
from guardrail.cli.terminal import duration_option, json_option, print_json, server_option
from guardrail.snapshot import Snapshot

_HEADROOM = 1.2
_MIN_CAP = 4  # requests come in bursts, however fast a route is
_MIN_WAIT = 0.1
_CACHED = 0.025  # seconds; a route that answers half of its calls so quickly may have a cache
_MISS = 0.5  # seconds that each call to such a route may take while the cache is cold
_SLOW_SHARE = 0.8  # of the clients' time-out; the rest is for the queue
_PATIENCE_IN_P99S = 10  # without `client_timeout`, if that is longer than the default
_BUSY = 4  # calls a second, which fill a breaker's default window twice over
_QUIET_BREAKER = {"window_calls": 20, "min_calls": 10}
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
    planned_latency: float  # the mean, or more if the route may have a cache
    client_timeout: float  # the route's, or else the one assumed
    max_concurrency: int
    max_queueing_time: float
    slow_call_duration: float | None  # None if healthy calls would reach it
    is_quiet: bool  # so its breaker counts the last calls, not those of the last seconds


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
        for name, peaks in self._peaks.items():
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
                timeout = self._last.routes[name].client_timeout
                suggestions.append(_suggest_for(name, metrics, peaks, self.seconds, timeout))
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
        yield from _cap_lines(each)
        yield from _time_lines(each)
    if skipped:
        yield ""
    for name, reason in skipped.items():
        yield f"# Nothing for {toml(name)}: {reason}."


def _cap_lines(each: Suggestion) -> Iterator[str]:
    busy = each.peak_rate * each.planned_latency
    latency = f"mean {format_duration(each.mean_latency)}"
    if each.planned_latency > each.mean_latency:
        yield f"# {latency} may come from a cache, so this leaves room for a cold one"
        latency = format_duration(each.planned_latency)
    yield (
        f"# peak {each.peak_rate:.1f}/s x {latency} x {_HEADROOM}"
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


def _time_lines(each: Suggestion) -> Iterator[str]:
    p99, timeout = format_duration(each.p99), format_duration(each.client_timeout)
    yield f"# p99 is about {p99}; a wait and a slow call fit in a client_timeout of {timeout}"
    yield f"max_queueing_time = {toml(_milliseconds(each.max_queueing_time))}"
    breaker: dict[str, object] = {}
    if each.slow_call_duration:
        breaker["slow_call_duration"] = _milliseconds(each.slow_call_duration)
    else:
        yield "# healthy calls come near that time-out, so the breaker counts only failures"
    if each.is_quiet:
        yield f"# under {_BUSY} calls a second, so the breaker goes by the last calls"
        breaker |= _QUIET_BREAKER
    yield f"breaker = {toml(breaker)}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms"


def _suggest_for(
    route: str,
    metrics: RouteMetrics,
    peaks: tuple[float, int],
    seconds: float,
    timeout: float | None,
) -> Suggestion:
    """Derives a route's settings from its latency, its peaks and its clients' time-out.

    A call is slow by what clients can bear, not by today's latency: a breaker that opens on a cold
    cache keeps it cold.
    """
    (rate, in_flight), latency = peaks, metrics.latency
    mean, p99 = mean_of(latency) or 0.0, percentile(latency, 0.99) or 0.0
    may_be_cached = (percentile(latency, 0.5) or 0.0) <= _CACHED
    planned = max(mean, p99, _MISS) if may_be_cached else mean
    busy = rate * planned  # the mean number in flight, by Little's law
    cap = max(max(busy, in_flight) * _HEADROOM, _poisson_peak(busy), _MIN_CAP)
    timeout = timeout or max(CLIENT_TIMEOUT, _PATIENCE_IN_P99S * p99)
    slow = math.floor(_SLOW_SHARE * timeout * 1000) / 1000
    wait = min(max(_MIN_WAIT, p99, planned), (1 - _SLOW_SHARE) * timeout)
    return Suggestion(
        route=route,
        calls=latency.count,
        refused=metrics.refused,
        peak_rate=rate,
        peak_in_flight=in_flight,
        mean_latency=mean,
        p99=p99,
        planned_latency=planned,
        client_timeout=timeout,
        max_concurrency=math.ceil(cap),
        max_queueing_time=math.floor(round(wait * 1000, 6)) / 1000,
        slow_call_duration=slow if slow > p99 else None,
        is_quiet=latency.count < _BUSY * seconds,
    )


def _poisson_peak(mean: float) -> float:
    """Returns the mean number in flight plus three standard deviations, for Poisson arrivals."""
    return mean + 3 * math.sqrt(mean)
