"""`guardrail status` prints a table of routes for each running server, or for a whole fleet."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict

import click
from rich.console import Group, RenderableType
from rich.live import Live

from guardrail.cli.facts import Facts
from guardrail.cli.fleet import Fleet, connect
from guardrail.cli.formatting import format_error
from guardrail.cli.rates import Meter
from guardrail.cli.report import report
from guardrail.cli.server_discovery import ServerError
from guardrail.cli.sources import Sample, ThisHost, ThroughRedis
from guardrail.cli.terminal import (
    check_target,
    console,
    duration_option,
    json_option,
    print_json,
    target_options,
)
from guardrail.snapshot import Snapshot


@click.command()
@target_options
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date, and show rates.")
@duration_option(
    "--every", "interval", default="1s", help="With --watch, the time between updates."
)
@json_option
def status(
    selector: str | None,
    redis: str | None,
    name: str | None,
    watch: bool,
    interval: float,
    as_json: bool,
) -> None:
    """Show each route's breaker, load and refusals."""
    check_target(selector, redis, name)
    with ExitStack() as stack:
        read = ThisHost(selector).read
        if redis and name:
            read = ThroughRedis(redis, name, stack.enter_context(connect(redis, name))).read
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(read, interval, as_json)
            return
        sample = read()
    if as_json:
        print_json(_sample_as_json(sample))
    if sample.problem:
        raise ServerError(sample.problem)
    if not as_json:
        console().print(_report(sample, Meter()))


def _watch(read: Callable[[], Sample], interval: float, as_json: bool) -> None:
    """Prints the status every `interval` seconds until it is interrupted."""
    screen = console()
    meter = Meter()
    with ExitStack() as stack:
        is_live = screen.is_terminal and not as_json
        live = stack.enter_context(Live(console=screen, auto_refresh=False)) if is_live else None
        while True:
            try:
                sample, failure = read(), {}
            except ServerError as error:
                sample, failure = Sample([], time.time(), str(error)), {"error": str(error)}
            if as_json:
                print_json(_sample_as_json(sample) | failure, one_line=True)
            elif live:
                live.update(_report(sample, meter), refresh=True)
            else:
                screen.print(_report(sample, meter), "")
            time.sleep(interval)


def _report(sample: Sample, meter: Meter) -> RenderableType:
    rates = meter.read(sample, time.monotonic())
    if sample.problem:
        return format_error(sample.problem)
    shown = [total] if (total := sample.total()) else sample.servers
    reports = (report(Facts(each, sample.at), rates.get(each.id)) for each in shown)
    return Group(*[part for each in reports for part in ("", each)][1:])


def _sample_as_json(sample: Sample) -> dict[str, object]:
    if sample.fleet:
        return _fleet_as_json(sample.fleet)
    return {"servers": [_as_json(each.snapshot) for each in sample.servers]}


def _as_json(snapshot: Snapshot) -> dict[str, object]:
    overrides = [asdict(each) | {"id": each.id} for each in snapshot.overrides]
    return asdict(snapshot) | {"overrides": overrides}


def _fleet_as_json(fleet: Fleet) -> dict[str, object]:
    return {
        "servers": [
            _as_json(each.snapshot)
            | {
                "id": each.id,
                "host": each.summary.host,
                "gone": each.is_gone,
                "silent_for": each.silent_for,
            }
            for each in fleet.servers
        ],
        "total": asdict(fleet.total()),
        "overrides": [
            asdict(override)
            | {"id": override.id, "applied_by": [s.id for s in fleet.running if s.has(override)]}
            for override in fleet.overrides
        ],
    }
