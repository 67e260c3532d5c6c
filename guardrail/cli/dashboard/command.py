"""`guardrail dashboard` starts the dashboard's web server and prints its link."""

import webbrowser
from contextlib import suppress

import click

from guardrail.cli.server_discovery import attach_to_servers, not_found_error
from guardrail.cli.terminal import server_option, warn


@click.command()
@server_option
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
@click.option("--open", "in_browser", is_flag=True, help="Open it in the browser.")
def dashboard(selector: str | None, port: int, in_browser: bool) -> None:
    """Serve a live page with charts and overrides, on loopback."""
    # Imported late, so that the other commands start without a web server.
    from guardrail.cli.dashboard.app import Dashboard

    with attach_to_servers(selector) as servers:
        if not servers:
            warn(str(not_found_error(selector)).replace("\n", ""))
    try:
        web_server = Dashboard(port, selector)
    except OSError as error:
        raise click.ClickException(f"cannot listen on port {port}: {error.strerror}") from None
    click.echo(web_server.url)
    click.echo("Whoever has this link can override routes. Ctrl-C stops it.", err=True)
    if in_browser:
        webbrowser.open(web_server.url)
    with suppress(KeyboardInterrupt):
        web_server.run()
