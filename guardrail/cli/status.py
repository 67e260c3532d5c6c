"""`guardrail status` prints a table of routes for each running server, or for a whole fleet."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import click
from rich.console import Group, RenderableType
from rich.live import Live

from guardrail._redis.connection import RedisConnection
from guardrail.cli.fleet import connect, read_fleet
from guardrail.cli.formatting import format_error
from guardrail.cli.report import fleet_report, server_report
from guardrail.cli.server_discovery import ServerError, attach_to_servers, not_found_error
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


class _Reading(NamedTuple):
    snapshots: _Snapshots
    as_json: object
    report: Callable[[_Snapshots], RenderableType]  # it gets earlier snapshots
    problem: ServerError | None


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
        read = partial(_read_this_host, selector)
        if redis and name:
            read = partial(_read_redis, stack.enter_context(connect(redis, name)), name)
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(read, interval, as_json)
            return
        reading = read()
    if as_json:
        print_json(reading.as_json)
    if reading.problem:
        raise reading.problem
    if not as_json:
        console().print(reading.report({}))


def _watch(read: Callable[[], _Reading], interval: float, as_json: bool) -> None:
    """Prints the status every `interval` seconds until it is interrupted."""
    screen = console()
    latest: _Snapshots = {}
    before: _Snapshots = {}
    with ExitStack() as stack:
        is_live = screen.is_terminal and not as_json
        live = stack.enter_context(Live(console=screen, auto_refresh=False)) if is_live else None
        while True:
            try:
                reading = read()
            except ServerError as error:
                reading = _Reading({}, {"servers": [], "error": str(error)}, str, error)
            # A server's summary in Redis may not have changed since the last look.
            before = {
                id: before.get(id, old) if old.now == reading.snapshots[id].now else old
                for id, old in latest.items()
                if id in reading.snapshots
            }
            latest = reading.snapshots
            if as_json:
                print_json(reading.as_json, one_line=True)
            else:
                shown = format_error(reading.problem) if reading.problem else reading.report(before)
                live.update(shown, refresh=True) if live else screen.print(shown, "")
            time.sleep(interval)


def _read_this_host(selector: str | None) -> _Reading:
    """It attaches afresh each time, so that it follows servers as they start and stop."""
    with attach_to_servers(selector) as servers:
        problem = None if servers else not_found_error(selector)

    def report(before: _Snapshots) -> Group:
        reports = (server_report(s.label, s.snapshot, before.get(s.id)) for s in servers)
        return Group(*[part for each in reports for part in ("", each)][1:])

    as_json = {"servers": [_as_json(each.snapshot) for each in servers]}
    return _Reading({each.id: each.snapshot for each in servers}, as_json, report, problem)


def _as_json(snapshot: Snapshot) -> dict[str, object]:
    overrides = [asdict(each) | {"id": each.id} for each in snapshot.overrides]
    return asdict(snapshot) | {"overrides": overrides}


def _read_redis(connection: RedisConnection, name: str) -> _Reading:
    fleet = read_fleet(connection, name)
    as_json = {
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
    problem = ServerError(text) if (text := fleet.problem()) else None
    snapshots = {each.id: each.snapshot for each in fleet.running}
    return _Reading(snapshots, as_json, partial(fleet_report, fleet), problem)
