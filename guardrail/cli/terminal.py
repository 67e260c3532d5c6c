"""The options that commands share, and output in which users' text stays text."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from guardrail._config.values import positive_duration
from guardrail.cli.wording import printable

F = TypeVar("F", bound=Callable[..., Any] | click.Command)

_WIDTH_OF_A_PIPE = 200
_ROOMY = 100

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
server_option = click.option(
    "--server", "-s", "wanted", metavar="WHICH", help="A server's name, address or port."
)


def _duration(value: object) -> float:
    try:
        return positive_duration(value)
    except ValueError as error:  # older versions of click drop a ValueError's message
        raise click.BadParameter(str(error)) from None


def duration_option(*names: str, help: str, default: str | None = None) -> Callable[[F], F]:
    return click.option(
        *names,
        type=_duration,
        metavar="TIME",
        default=default,
        show_default=True,
        help=help,
    )


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _WIDTH_OF_A_PIPE
    return made


def text(words: object, style: str = "") -> Text:
    return Text(printable(str(words)), style)


def table(*left: str, right: tuple[str, ...] = ()) -> Table:
    gap = 1 if console().width >= _ROOMY else 0
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap, 0, 0))
    for heading in (*left, *right):
        made.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    return made


def grid() -> Table:
    made = Table.grid(padding=(0, 2))
    made.add_column(overflow="fold")
    return made


def print_json(value: object, one_line: bool = False) -> None:
    click.echo(json.dumps(value, indent=None if one_line else 2))


def warn(words: str) -> None:
    click.secho(f"Warning: {printable(words)}", fg="yellow", err=True)
