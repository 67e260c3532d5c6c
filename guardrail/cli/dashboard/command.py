"""`guardrail dashboard` starts the dashboard's web server and prints its link."""

import webbrowser
from contextlib import suppress

import click

from guardrail.cli.server_discovery import ServerError
from guardrail.cli.sources import ThisHost, ThroughRedis
from guardrail.cli.terminal import check_target, target_options, warn


@click.command()
@target_options
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
@click.option("--open", "in_browser", is_flag=True, help="Open it in the browser.")
def dashboard(
    selector: str | None, redis: str | None, name: str | None, port: int, in_browser: bool
) -> None:
    """Serve a live page with charts and overrides, on loopback."""
    # Imported late, so that the other commands start without a web server.
    from guardrail.cli.dashboard.app import Dashboard

    check_target(selector, redis, name)
    source = ThroughRedis(redis, name) if redis and name else ThisHost(selector)
    try:
        problem = source.read().problem
    except ServerError as error:  # the page goes on trying
        problem = str(error)
    if problem:
        warn(problem.replace("\n", ""))
    try:
        web_server = Dashboard(source, port)
    except OSError as error:
        raise click.ClickException(f"cannot listen on port {port}: {error.strerror}") from None
    click.echo(web_server.url)
    click.echo("Whoever has this link can override routes. Ctrl-C stops it.", err=True)
    if in_browser:
        webbrowser.open(web_server.url)
    with suppress(KeyboardInterrupt):
        web_server.run()
