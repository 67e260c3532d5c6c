"""The click options and the rich output helpers that the commands share."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from guardrail._config.values import positive_duration
from guardrail._rules.settings import Settings
from guardrail.cli.formatting import printable

F = TypeVar("F", bound=Callable[..., Any] | click.Command)

_PIPED_OUTPUT_WIDTH = 200
_MIN_WIDTH_FOR_PADDING = 100

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
server_option = click.option(
    "--server", "-s", "selector", metavar="WHICH", help="A server's name, address or port."
)


def _parse_duration(value: object) -> float:
    try:
        return positive_duration(value)
    except ValueError as error:  # older versions of click drop a ValueError's message
        raise click.BadParameter(str(error)) from None


def duration_option(*names: str, help: str, default: str | None = None) -> Callable[[F], F]:
    """Declares an option that takes a duration such as "10s", and passes it on in seconds."""
    return click.option(
        *names,
        type=_parse_duration,
        metavar="TIME",
        default=default,
        show_default=True,
        help=help,
    )


def console(stderr: bool = False) -> Console:
    """Returns a console that interprets no markup, since route names may look like it."""
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = _PIPED_OUTPUT_WIDTH
    return result


def text(value: object, style: str = "") -> Text:
    """Returns a value as styled text, with its control characters escaped."""
    return Text(printable(str(value)), style)


def table(*left: str, right: tuple[str, ...] = ()) -> Table:
    """Returns a table with the `left` headings aligned left, then the `right` ones right."""
    padding = 1 if console().width >= _MIN_WIDTH_FOR_PADDING else 0
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, padding, 0, 0))
    for heading in (*left, *right):
        result.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    return result


def grid() -> Table:
    """Returns a table with no headings or borders, whose first column wraps."""
    result = Table.grid(padding=(0, 2))
    result.add_column(overflow="fold")
    return result


def print_json(value: object, one_line: bool = False) -> None:
    click.echo(json.dumps(value, indent=None if one_line else 2))


def warn(message: str) -> None:
    click.secho(f"Warning: {printable(message)}", fg="yellow", err=True)


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that choose one server on this host, or all that use one Redis."""
    name = click.option("--name", metavar="NAME", help="With --redis, the guards' name.")
    redis = click.option("--redis", metavar="URL", help="Every server, through the guards' Redis.")
    return server_option(redis(name(command)))


def check_target(selector: str | None, redis: str | None, name: str | None) -> None:
    """Raises an error unless the `target_options` choose either this host or a valid fleet."""
    if (redis is None) != (name is None) or "" in (redis, name) or (redis and selector):
        raise click.UsageError("give --redis with --name for every server, or --server for one")
    if redis:
        Settings.read({"redis": redis, "name": name})
