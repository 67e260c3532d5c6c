"""`guardrail open`, `close`, `set` and `reset` override a route on one server or on all."""

from collections.abc import Iterable
from typing import Any

import click

from guardrail._config.text import parse_value, put
from guardrail._routing.overrides import ONLY, Action
from guardrail.cli.formatting import printable
from guardrail.cli.overrides import Change, apply_override, broadcast_override
from guardrail.cli.server_discovery import attach_to_one
from guardrail.cli.terminal import (
    check_target,
    duration_option,
    json_option,
    print_json,
    target_options,
    warn,
)

_ROUTE_HELP = (
    'ROUTE is a pattern such as "GET /reports/{id}" or "/admin/*", "*" or "dependency:NAME".'
)
_ACTION_HELP: dict[Action, str] = {
    "open": "Refuse a route, as an open breaker would.",
    "close": "Close a route's breaker, and keep it closed.",
    "set": "Change a route's settings, such as max_concurrency=4.\n\n"
    "Values are written as in a rules file; text needs no quotes.",
    "reset": "Drop a route's overrides, and close its breaker.",
}


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Turns assignments such as "breaker.open_for=5s" into a nested dictionary of settings."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not (name and equals and value):
            raise click.UsageError(f"{assignment!r} is not a setting; write max_concurrency=4")
        try:
            put(settings, name.split("."), parse_value(value))
        except ValueError as error:
            raise click.UsageError(f"{name!r} {error}") from None
    return settings


def _make_command(action: Action) -> click.Command:
    """Builds the subcommand for one override action."""

    @click.argument("route")
    @target_options
    @json_option
    def run(
        route: str,
        selector: str | None,
        redis: str | None,
        name: str | None,
        as_json: bool,
        duration: float | None = None,
        assignments: tuple[str, ...] = (),
        only: str | None = None,
    ) -> None:
        settings = parse_settings(assignments) if only is None else {ONLY: only}
        change = Change(route, action, duration, settings)
        check_target(selector, redis, name)
        if redis and name:
            result = broadcast_override(redis, name, change)
        else:
            with attach_to_one(selector) as server:
                result = apply_override(server, change)
        if as_json:
            print_json(result._asdict())
            return
        click.echo(printable(result.message))
        for warning in result.warnings:
            warn(warning)

    command = click.command(action, help=f"{_ACTION_HELP[action]}\n\n{_ROUTE_HELP}")(run)
    if action != "reset":
        duration_option("--for", "duration", help="Undo it after this long, such as 10m.")(command)
    else:
        only = "Drop just the override with this id, as status lists it, and leave the breaker."
        click.option("--only", metavar="ID", help=only)(command)
    if action == "set":
        click.argument("assignments", metavar="NAME=VALUE...", nargs=-1, required=True)(command)
    return command


COMMANDS = [_make_command(action) for action in _ACTION_HELP]
