"""Gathers the subcommands, and turns the errors that they expect into messages."""

from typing import Any

import click

from guardrail._config.errors import ConfigError
from guardrail.cli import load, rules, status, steering, suggest
from guardrail.cli.dashboard.command import dashboard
from guardrail.cli.servers import ServerError
from guardrail.cli.wording import message_of


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ConfigError, ServerError) as error:
            raise click.ClickException(message_of(error)) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="guardrail-middleware")
def command() -> None:
    """See and steer the guarded servers that this user runs on this host."""


for _each in (
    status.status,
    dashboard,
    *steering.COMMANDS,
    rules.check,
    rules.explain,
    suggest.suggest,
    load.load,
):
    command.add_command(_each)
