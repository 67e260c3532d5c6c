"""`guardrail status` prints a table of routes for each running server, or for a whole fleet."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial

import click
from rich.console import Group, RenderableType
from rich.live import Live

from guardrail.cli.fleet import Fleet, connect
from guardrail.cli.formatting import format_error
from guardrail.cli.report import fleet_report, server_report
from guardrail.cli.server_discovery import ServerError
from guardrail.cli.sources import Sample, ThisHost, sample_fleet
from guardrail.cli.terminal import (
    check_target,
    console,
    duration_option,
    json_option,
    print_json,
    target_options,
)
from guardrail.snapshot import Snapshot

_Snapshots = Mapping[str, Snapshot]  # by the ids of their servers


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
            read = partial(sample_fleet, stack.enter_context(connect(redis, name)), name)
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
        console().print(_report(sample, {}))


def _watch(read: Callable[[], Sample], interval: float, as_json: bool) -> None:
    """Prints the status every `interval` seconds until it is interrupted."""
    screen = console()
    latest: _Snapshots = {}
    before: _Snapshots = {}
    with ExitStack() as stack:
        is_live = screen.is_terminal and not as_json
        live = stack.enter_context(Live(console=screen, auto_refresh=False)) if is_live else None
        while True:
            try:
                sample, failure = read(), {}
            except ServerError as error:
                sample, failure = Sample([], str(error)), {"error": str(error)}
            snapshots = {each.id: each.snapshot for each in sample.servers if not each.absence}
            # A server's summary in Redis may not have changed since the last read.
            before = {
                id: before.get(id, old) if old.now == snapshots[id].now else old
                for id, old in latest.items()
                if id in snapshots
            }
            latest = snapshots
            if as_json:
                print_json(_sample_as_json(sample) | failure, one_line=True)
            elif live:
                live.update(_report(sample, before), refresh=True)
            else:
                screen.print(_report(sample, before), "")
            time.sleep(interval)


def _report(sample: Sample, before: _Snapshots) -> RenderableType:
    if sample.problem:
        return format_error(sample.problem)
    if sample.fleet:
        return fleet_report(sample.fleet, before)
    reports = (server_report(s.label, s.snapshot, before.get(s.id)) for s in sample.servers)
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
                "host": each.host,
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
