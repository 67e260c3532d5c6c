"""`guardrail check` and `explain`: read a rules file as a server would, or ask a server."""

from typing import Any
from urllib.parse import unquote, urlsplit

import click

from guardrail._config.errors import ConfigError, suggestion
from guardrail._routing.explanation import explain as explain_policy
from guardrail._routing.overrides import Override
from guardrail._routing.pattern import METHODS
from guardrail._routing.rulebook import Rulebook, parse_rules
from guardrail._runtime.questions import ask
from guardrail._runtime.rules_file import RulesFile
from guardrail.cli.formatting import counted, describe_override, printable, toml
from guardrail.cli.server_discovery import as_server_error, attach_to_one
from guardrail.cli.terminal import console, json_option, print_json, server_option, table, text

_LONGEST_PATH = 600


@click.command()
@click.argument("file")
@json_option
def check(file: str, as_json: bool) -> None:
    """Validate a rules file."""
    try:
        rules = len(RulesFile(file, {}).settings.rules)
    except ConfigError as error:
        if not as_json:
            raise
        print_json({"valid": False, "problems": [str(problem) for problem in error.problems]})
        raise SystemExit(1) from None
    if as_json:
        print_json({"valid": True, "problems": [], "rules": rules})
    else:
        click.echo(f"{printable(file)} is valid: {counted(rules, 'rule')}")


@click.command()
@click.argument("arguments", nargs=-1, metavar="[FILE] METHOD PATH")
@server_option
@json_option
def explain(arguments: tuple[str, ...], selector: str | None, as_json: bool) -> None:
    """Show the rules and settings that apply to a request.

    For example: guardrail explain GET /reports/7. Without FILE it asks a running server, which
    also knows its overrides and the app's routes.
    """
    if len(arguments) not in ((2,) if selector else (2, 3)):
        raise click.UsageError("give METHOD and PATH, after a rules FILE or with a running server")
    *file, method, path = arguments
    if (method := method.upper()) not in METHODS:
        hint = suggestion(method, sorted(METHODS))
        raise click.BadParameter(f"{method!r} is not an HTTP method; {hint}", param_hint="METHOD")
    path = _as_the_app_sees(path)
    if file:
        settings = RulesFile(file[0], {}).settings
        rulebook = Rulebook(settings, parse_rules(settings).values())
        explanation = explain_policy(rulebook.policy(method, path))
    else:
        with attach_to_one(selector) as server, as_server_error(f"{server.label} cannot be asked"):
            explanation = ask(server.store, method, path)
    if as_json:
        print_json(explanation)
    else:
        _print(f"{method} {path}", explanation)


def _as_the_app_sees(target: str) -> str:
    """Returns the decoded path of a URL or a request target, without its query."""
    if target.startswith(("http://", "https://")):
        try:
            target = urlsplit(target).path or "/"
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="PATH") from None
    if not target.startswith("/"):
        raise click.BadParameter(f"{target!r} does not start with /", param_hint="PATH")
    if len(path := unquote(target.partition("?")[0])) > _LONGEST_PATH:
        raise click.BadParameter(f"it is over {_LONGEST_PATH} characters long", param_hint="PATH")
    return path


def _print(request: str, explanation: dict[str, Any]) -> None:
    rules = table("Matching rules, most specific first", "Budgets, which all apply")
    for rule in explanation["rules"]:
        budgets = ", ".join(f"{name} = {toml(each)}" for name, each in rule["budgets"].items())
        budgets += f" ({rule['mode']})" if budgets and rule["mode"] != "enforce" else ""
        rules.add_row(text(rule["rule"]), text(budgets) if budgets else text("none", "dim"))
    settings = table("Setting", "In force", "From")
    for name, setting in explanation["settings"].items():
        style = "dim" if setting["from"] == "default" else ""
        settings.add_row(name, text(toml(setting["value"])), text(setting["from"]), style=style)
    for name, value in explanation["shadow"].items():
        settings.add_row(name, text(toml(value)), "only tried, in shadow mode", style="yellow")
    verdict = "is guarded" if explanation["guarded"] else "is never counted, delayed or refused"
    parts: list[object] = [text(f"{request} {verdict}", "bold")]
    if explanation["has_handler"] is not None:
        reaches = "reaches a handler" if explanation["has_handler"] else "matches no known route"
        parts.append(text(f"It {reaches}, and counts under the route {explanation['route']}"))
    for each in explanation["overrides"]:
        override = Override(each["route"], each["action"], each["settings"], each["seconds_left"])
        effect = describe_override(override, 0.0)
        parts.append(text(f"Override {override.id} on {override.route}: {effect}", "yellow"))
    for part in *parts, "", rules, "", settings:
        console().print(part)
