"""A guard's settings from `GUARDRAIL_*` variables."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import TypeAdapter

from guardrail._config.errors import ConfigError, Problem, suggestion
from guardrail._config.text import parse_value, put
from guardrail._rules.settings import Settings

PREFIX = "GUARDRAIL_"
RULES_FILE = f"{PREFIX}RULES_FILE"
_NOT_SETTINGS = RULES_FILE, f"{PREFIX}STATE_DIR"
_ONLY_IN_CODE = "functions", "on_event", "route_name", "clock"
_TEXTS = "name", "secret", "mode", "body", "html"  # even if they look like a number or a switch
_LISTS = "trusted_proxies", "cors_origins", "exempt", "failure_statuses", "count_statuses"
_SWITCHES = "adaptive", "breaker", "cancel_on_disconnect"
_WORDS = "true", "false", "yes", "no", "on", "off"
_SERVICE_LINK = re.compile(r"(.*?)_(?:SERVICE_HOST|SERVICE_PORT(?:_\w+)?|PORT(?:_\d+_\w+)?)")
_CREDENTIALS = re.compile(r"(?<=://)(?!\[user:)\S*@")


def read_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    """The settings as a rules file would hold them. "__" leads into a table, as "." does there."""
    settings: dict[str, Any] = {}
    known = [name for name in Settings.setting_names() if name not in _ONLY_IN_CODE]
    problems = []
    for variable in sorted(each for each in environ if each.upper().startswith(PREFIX)):
        if variable in _NOT_SETTINGS or _is_from_kubernetes(variable, environ):
            continue
        path, text = variable[len(PREFIX) :].lower().split("__"), environ[variable].strip()
        try:
            if path[0] in _ONLY_IN_CODE:
                raise ValueError("takes a function; pass it in code")
            if path[0] not in known:
                names = [*(PREFIX + each.upper() for each in known), *_NOT_SETTINGS]
                raise ValueError(f"is no setting; {suggestion(PREFIX + path[0], names)}")
            if text:  # a template leaves a variable empty to mean "not set"
                put(settings, *_entry(path, _value(path[-1], text)))
        except ValueError as error:
            problems.append(f"{variable} {error}")
    if problems:
        raise ConfigError(*problems)
    return settings


@contextmanager
def naming_variables(settings: Mapping[str, Any]) -> Iterator[None]:
    """Words an error in those settings by its variable, and without a URL's password."""
    try:
        yield
    except ConfigError as error:
        problems = (
            Problem(
                (PREFIX + "__".join(each for each in path if isinstance(each, str)).upper(),),
                message,
            )
            if path and path[0] in settings
            else Problem(path, message)
            for path, message in error.problems
        )
        raise ConfigError(*(_CREDENTIALS.sub("***@", str(each)) for each in problems)) from None


def _entry(path: list[str], value: object) -> tuple[list[str], object]:
    """Makes a table of a short form, so that further variables can add to it."""
    if path[-1] == "rate_limit" and isinstance(value, str):
        return [*path, "rate"], value
    return path, {} if path[-1] == "breaker" and value is True else value


def _value(name: str, text: str) -> object:
    if name in _TEXTS:
        return text
    if text.lower() in _WORDS or (name in _SWITCHES and text in ("0", "1")):
        return TypeAdapter(bool).validate_python(text)
    if name in _LISTS and not text.startswith("["):
        items = [parse_value(each.strip()) for each in text.split(",") if each.strip()]
        return items[0] if len(items) == 1 else items
    return parse_value(text)


def _is_from_kubernetes(variable: str, environ: Mapping[str, str]) -> bool:
    """It gives every pod such variables for each service whose name starts with "guardrail"."""
    found = _SERVICE_LINK.fullmatch(variable)
    return bool(found and f"{found[1]}_SERVICE_HOST" in environ)
