"""`guardrail check` and `explain`: read a rules file just as a server would."""

import json
from ipaddress import IPv4Network, IPv6Network
from typing import Any
from urllib.parse import unquote, urlsplit

import click

from guardrail._config.breaker import Breaker
from guardrail._config.errors import ConfigError, suggestion
from guardrail._config.model import Model
from guardrail._config.rate_limit import Rate, RateLimit
from guardrail._config.rule import BUDGETS, Rule
from guardrail._routing.pattern import METHODS
from guardrail._routing.rulebook import Policy, Rulebook, parse_rules
from guardrail._runtime.rules_file import RulesFile
from guardrail.cli.formatting import counted, printable, toml
from guardrail.cli.terminal import console, json_option, print_json, table, text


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
@click.argument("file")
@click.argument("method")
@click.argument("path")
@json_option
def explain(file: str, method: str, path: str, as_json: bool) -> None:
    """Show the rules and settings that apply to a request.

    For example: guardrail explain guardrail.toml GET /reports/7
    """
    if (method := method.upper()) not in METHODS:
        hint = suggestion(method, sorted(METHODS))
        raise click.BadParameter(f"{method!r} is not an HTTP method; {hint}", param_hint="METHOD")
    path = _as_the_app_sees(path)
    settings = RulesFile(file, {}).settings
    policy = Rulebook(settings, parse_rules(settings).values()).policy(method, path)
    explanation = {
        "route": policy.route,
        "guarded": policy.is_guarded,
        "rules": [
            {"rule": each.name, "budgets": _plain(_budgets(each.limits)), "mode": each.mode}
            for each in policy.budgets
        ],
        "settings": {
            name: {"value": _plain(getattr(policy.settings, name)), "from": _source(policy, name)}
            for name in Rule.model_fields
            if name not in BUDGETS
        },
        "shadow": _tried(policy),
    }
    if as_json:
        print_json(explanation)
    else:
        _print(f"{method} {path}", explanation)


def _as_the_app_sees(target: str) -> str:
    if target.startswith(("http://", "https://")):
        try:
            target = urlsplit(target).path or "/"
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="PATH") from None
    if not target.startswith("/"):
        raise click.BadParameter(f"{target!r} does not start with /", param_hint="PATH")
    return unquote(target.partition("?")[0])


def _budgets(limits: Model) -> dict[str, Any]:
    return {
        name: value
        for name, value in sorted(limits.given().items())
        if name in BUDGETS and not isinstance(value, dict)
    }


def _tried(policy: Policy) -> dict[str, Any]:
    """The settings with which shadow mode predicts, where they are not those in force."""
    tried = policy.shadow.settings.given() if policy.shadow else {}
    different = {name: v for name, v in tried.items() if v and v != getattr(policy.settings, name)}
    return {name: _plain(value) for name, value in different.items() if name != "mode"}


def _source(policy: Policy, name: str) -> str:
    """The rulebook has decided the value. This finds who asked for it."""
    value = getattr(policy.settings, name)
    givers = [budget for budget in policy.budgets if name in budget.limits.given()]
    for budget in givers:
        if getattr(budget.limits, name) == value:
            return budget.name
    if name == "adaptive" and policy.is_health_check:
        return "health checks are never shed"
    if (givers or name == "adaptive") and (givers or policy.budgets[-1:])[0].mode == "shadow":
        return "shadow mode"
    return "a narrower rule's limits" if givers else "default"


def _plain(value: Any) -> Any:
    """As a rules file would hold it, with the defaults filled in."""
    if isinstance(value, Model):
        fields = type(value).model_fields.items()
        pairs = [(field.alias or name, getattr(value, name)) for name, field in fields]
        if isinstance(value, Breaker):
            pairs = list((dict(pairs) | _as_written(value)).items())
        if isinstance(value, RateLimit) and value.window != "calendar":
            pairs = [pair for pair in pairs if pair[0] not in ("window", "timezone")]
        return {
            name: json.loads(each) if name == "json" else _plain(each)
            for name, each in pairs
            if each not in (None, (), {}, frozenset())
        }
    if isinstance(value, dict):
        return {name: "unlimited" if each == () else _plain(each) for name, each in value.items()}
    if isinstance(value, tuple) and value and isinstance(value[0], Rate):
        return ";".join(f"{rate.limit}/{rate.period:.15g}s" for rate in value)
    if isinstance(value, frozenset):
        numbers = sorted(value)
        is_a_run = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
        return f"{numbers[0]} to {numbers[-1]}" if is_a_run else numbers
    if isinstance(value, IPv4Network | IPv6Network):
        return str(value)
    return [_plain(each) for each in value] if isinstance(value, tuple) else value


def _as_written(breaker: Breaker) -> dict[str, Any]:
    """What is turned off is false, and what a `Breaker` would reject as idle is left out."""
    return {
        "error_rate": breaker.error_rate or False,
        "slow_call_rate": breaker.slow_call_duration and (breaker.slow_call_rate or False),
        "window": None if breaker.window_calls else breaker.window,
    }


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
    for part in text(f"{request} {verdict}", "bold"), "", rules, "", settings:
        console().print(part)
