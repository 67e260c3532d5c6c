"""The top-level `guardrail` command, which groups the subcommands."""

from typing import Any

import click

from guardrail._config.errors import ConfigError
from guardrail.cli import limit_commands, load, override_commands, rules, status, suggest
from guardrail.cli.dashboard.command import dashboard
from guardrail.cli.formatting import format_error
from guardrail.cli.server_discovery import ServerError


class _CommandGroup(click.Group):
    """A group that lists its commands in the order given, and prints expected errors plainly."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ConfigError, ServerError) as error:
            raise click.ClickException(format_error(error)) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_CommandGroup,
    commands=[
        status.status,
        dashboard,
        *override_commands.COMMANDS,
        limit_commands.limit,
        rules.check,
        rules.explain,
        suggest.suggest,
        load.load,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="guardrail-middleware")
def command() -> None:
    """See and steer the guarded servers that this user runs on this host."""
