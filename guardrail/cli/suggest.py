"""`guardrail suggest`: starting values from the traffic that a server gets now."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import click

from guardrail._config.file import FORMAT_VERSION
from guardrail._config.rule import Rule
from guardrail._routing.pattern import Pattern, parse_pattern
from guardrail._routing.rulebook import Rulebook
from guardrail.cli.figures import activity
from guardrail.cli.servers import now, the_server
from guardrail.cli.terminal import duration_option, json_option, print_json, server_option
from guardrail.cli.wording import counted, printable, span, toml
from guardrail.snapshot import Snapshot, take_snapshot

_HEADROOM = 1.2
_SMALLEST_CAP = 4  # clients come in bunches, however fast a route is
_SLOW_FACTOR = 2
_SHORTEST = 0.1  # below this, one pause of the interpreter would make calls "slow"
_FEWEST_CALLS = 20


@dataclass(frozen=True, slots=True)
class Suggestion:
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


class Observation:
    """Keeps the first and last snapshots of a server, and each route's peaks between them."""

    def __init__(self, first: Snapshot) -> None:
        self._first = self._last = first
        self._peaks: dict[str, tuple[float, int]] = {}

    @property
    def seconds(self) -> float:
        return self._last.now - self._first.now

    def add(self, snapshot: Snapshot) -> None:
        for name, route in snapshot.routes.items():
            answered = activity(route, self._last.routes.get(name)).latency.count
            rate, in_flight = self._peaks.get(name, (0.0, 0))
            rate = max(rate, answered / (snapshot.now - self._last.now))
            self._peaks[name] = rate, max(in_flight, route.in_flight)
        self._last = snapshot

    def conclude(self) -> tuple[list[Suggestion], dict[str, str]]:
        """The suggestions, and why each other route has none."""
        suggestions, skipped, keys = [], {}, set()
        for name, (rate, in_flight) in self._peaks.items():
            did = activity(self._last.routes[name], self._first.routes.get(name))
            calls, pattern = did.latency.count, _pattern(name)
            if not pattern or pattern.key in keys:
                skipped[name] = "no rule can name it"
            elif Rulebook(Rule(), []).policy("GET", pattern.path).is_health_check:
                skipped[name] = "a health check must not be refused"
            elif calls < _FEWEST_CALLS:
                skipped[name] = f"{counted(calls, 'call')} seen, and {_FEWEST_CALLS} are needed"
            else:
                keys.add(pattern.key)
                mean, p99 = did.mean or 0.0, did.p99 or 0.0
                busy = rate * mean
                cap = math.ceil(max(max(busy, in_flight) * _HEADROOM, _floor(busy), _SMALLEST_CAP))
                wait, slow = (round(max(_SHORTEST, n * p99), 3) for n in (1, _SLOW_FACTOR))
                figures = calls, did.refused, rate, in_flight, mean, p99
                suggestions.append(Suggestion(name, *figures, cap, wait, slow))
        return suggestions, skipped


@click.command()
@server_option
@duration_option("--duration", "-d", default="60s", help="How long to watch.")
@json_option
def suggest(wanted: str | None, duration: float, as_json: bool) -> None:
    """Watch a server's traffic, and print starting values as TOML.

    Run it at a busy time, while the service is healthy.
    """
    with the_server(wanted) as server, suppress(KeyboardInterrupt):
        observation, steps = Observation(server.snapshot), max(1, round(duration))
        notice = f"Watching {server.label} for {span(duration)}; Ctrl-C ends it early."
        click.echo(printable(notice), err=True)
        for _ in range(steps):
            time.sleep(duration / steps)
            observation.add(take_snapshot(server.store, now()))
    suggestions, skipped = observation.conclude()
    if as_json:
        rules = [asdict(each) for each in suggestions]
        print_json({"seconds": observation.seconds, "rules": rules, "skipped": skipped})
    else:
        click.echo("\n".join(as_toml(suggestions, skipped, observation.seconds)))
    if not suggestions:
        raise click.ClickException("too little traffic to judge; watch for longer with --duration")


def as_toml(
    suggestions: Sequence[Suggestion], skipped: dict[str, str], seconds: float
) -> Iterator[str]:
    yield f'# From {span(seconds)} of traffic. Try these with mode = "shadow" first.'
    yield f"version = {FORMAT_VERSION}"
    for each in suggestions:
        yield f"\n[rules.{toml(each.route)}]"
        if each.refused:
            yield f"# {each.refused:,} requests were refused, and are not in these figures."
        busy = each.peak_rate * each.mean_latency
        yield (
            f"# peak {each.peak_rate:.1f}/s x mean {span(each.mean_latency)} x {_HEADROOM}"
            f" = {busy * _HEADROOM:.2f}, from {each.calls:,} calls"
        )
        if each.peak_in_flight > busy:  # streams and background tasks outlast their latency
            seen = each.peak_in_flight
            yield f"# but {seen} ran at once, and {seen} x {_HEADROOM} = {seen * _HEADROOM:.2f}"
        if (floor := _floor(busy)) > max(busy, each.peak_in_flight) * _HEADROOM:
            yield f"# but arrivals vary, and {busy:.2f} + 3 x sqrt({busy:.2f}) = {floor:.2f}"
        if each.max_concurrency == _SMALLEST_CAP:
            yield f"# (no cap goes below {_SMALLEST_CAP})"
        yield f"max_concurrency = {each.max_concurrency}"
        yield f"# p99 is about {span(each.p99)}: wait = p99, slow call = {_SLOW_FACTOR} x p99"
        if each.p99 < _SHORTEST:
            yield f"# (neither goes below {span(_SHORTEST)})"
        yield f'max_queueing_time = "{each.max_queueing_time * 1000:.0f}ms"'
        yield f'breaker = {{ slow_call_duration = "{each.slow_call_duration * 1000:.0f}ms" }}'
    if skipped:
        yield ""
    for name, why in skipped.items():
        yield f"# Nothing for {toml(name)}: {why}."


def _floor(mean: float) -> float:
    """With independent arrivals, the number in flight varies by about its square root."""
    return mean + 3 * math.sqrt(mean)


def _pattern(route: str) -> Pattern | None:
    with suppress(ValueError):
        return parse_pattern(route)
    return None
