"""`guardrail open`, `close`, `set` and `reset` override a route on one server or on every host."""

import tomllib
from collections.abc import Iterable
from typing import Any

import click

from guardrail._routing.overrides import Action
from guardrail.cli.formatting import printable
from guardrail.cli.overrides import apply_override, broadcast_override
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
        *parents, key = name.split(".")
        table: Any = settings
        for part in parents:
            table = table.setdefault(part, {}) if isinstance(table, dict) else None
        if not isinstance(table, dict) or key in table:
            raise click.UsageError(f"{name!r} is given twice; keep one")
        table[key] = _parse_value(name, value)
    return settings


def _parse_value(name: str, text: str) -> object:
    """Reads a TOML value. Anything else is taken as text, unless it starts a table or an array."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError) as error:
        if text[0] in "{[":
            raise click.UsageError(f"the value of {name!r} is not valid TOML: {error}") from None
        return text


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
    ) -> None:
        settings = parse_settings(assignments)
        check_target(selector, redis, name)
        if redis and name:
            result = broadcast_override(redis, name, route, action, duration, settings)
        else:
            with attach_to_one(selector) as server:
                result = apply_override(server, route, action, duration, settings)
        if as_json:
            print_json(result._asdict())
            return
        click.echo(printable(result.message))
        for warning in result.warnings:
            warn(warning)

    command = click.command(action, help=f"{_ACTION_HELP[action]}\n\n{_ROUTE_HELP}")(run)
    if action != "reset":
        duration_option("--for", "duration", help="Undo it after this long, such as 10m.")(command)
    if action == "set":
        click.argument("assignments", metavar="NAME=VALUE...", nargs=-1, required=True)(command)
    return command


COMMANDS = [_make_command(action) for action in _ACTION_HELP]
