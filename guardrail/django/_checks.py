"""What `manage.py check` reports: bad settings, the wrong middleware, and rules with no URL."""

from typing import Any

from django.conf import settings
from django.core import checks

from guardrail._config.errors import ConfigError
from guardrail._introspection import variables_of_caller
from guardrail._middleware import NOT_FOR_DJANGO
from guardrail._routing.binding import Bindings
from guardrail._routing.decorated import find_places
from guardrail._routing.pattern import WEBSOCKET
from guardrail._routing.rulebook import parse_rules
from guardrail.django._settings import get_guard
from guardrail.django._urlconfs import UrlconfTable
from guardrail.guard import Guard

_ADAPTERS = "Guardrail", "WSGIGuardrail"
_OTHER_URLCONF = "If it is for a request.urlconf, add {} to SILENCED_SYSTEM_CHECKS."


def check_guardrail(**options: object) -> list[Any]:
    found = [
        checks.Error(NOT_FOR_DJANGO.format(name), id="guardrail.E002")
        for path in settings.MIDDLEWARE
        if path.startswith("guardrail.") and (name := path.rpartition(".")[2]) in _ADAPTERS
    ]
    try:
        guard = get_guard()
    except ConfigError as error:
        bad = (checks.Error(str(x), obj="GUARDRAIL", id="guardrail.E001") for x in error.problems)
        return [*found, *bad]
    if root := getattr(settings, "ROOT_URLCONF", None):
        table = UrlconfTable((root,), False)
        for name in _rules_without_a_url(guard, table):
            found.append(_warning(f"the rule {name!r} matches no URL", "guardrail.W001"))
        for name in _views_without_a_url(guard, table):
            message = f"no URL leads to {name!r}, so its @guard.rule has no effect"
            found.append(_warning(message, "guardrail.W002"))
    return found


def _warning(message: str, code: str) -> Any:
    return checks.Warning(message, _OTHER_URLCONF.format(code), "GUARDRAIL", code)


def _views_without_a_url(guard: Guard, table: UrlconfTable) -> list[str]:
    routes = table.routes  # first, as reading them imports the views
    decorated = guard._runtime.handlers
    routed = {rule for rules in find_places(decorated, routes).values() for rule in rules}
    return [each.name for each in decorated if each not in routed]


def _rules_without_a_url(guard: Guard, table: UrlconfTable) -> list[str]:
    rules = (pattern for pattern, _ in parse_rules(guard._runtime.settings).values())
    for_http = [each for each in rules if WEBSOCKET not in each.methods]
    return [each.name for each in Bindings(for_http, table).likely_typos()]


def register_checks() -> None:
    """Registers the check, also with a run that has begun.

    Django imports `MIDDLEWARE` only in its own checks, by when it has listed those to run.
    """
    checks.register(check_guardrail)
    run = variables_of_caller("django.core.checks.registry", "run_checks")
    if isinstance(listed := run.get("checks"), list) and not run.get("tags"):
        listed.append(check_guardrail)
