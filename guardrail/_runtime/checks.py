"""What settings must pass before a worker uses them, at its start or in a reload."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from guardrail._config.errors import ConfigError, Problem
from guardrail._routing.rulebook import parse_rules
from guardrail._rules.references import (
    caps_that_need_redis,
    unknown_functions,
    unknown_limit,
    unknown_limits,
    without_rules_prefix,
)
from guardrail._rules.rule import Rule
from guardrail._rules.settings import Settings

Check = Callable[[Settings], None]  # raises ConfigError


def check_rules(settings: Settings) -> None:
    """Checks what `Settings` cannot, as the command reads a file without its functions or Redis."""
    run_checks([check_references], settings, settings.every_rule())
    parse_rules(settings)


def run_checks(checks: Iterable[Check], settings: Settings, rules: Mapping[str, Rule]) -> None:
    """Checks the settings with those rules for their own, whether or not they have patterns."""
    whole = settings.model_copy(update={"rules": rules})
    try:
        for check in checks:
            check(whole)
    except ConfigError as error:
        raise ConfigError(*map(without_rules_prefix, error.problems)) from None


def check_references(settings: Settings) -> None:
    rules, limits = settings.rules, settings.limits
    problems = [
        *unknown_limits(rules, limits),
        *unknown_functions(settings, rules, limits, settings.functions),
        *(() if settings.redis else caps_that_need_redis(settings, rules, limits)),
    ]
    if problems:
        raise ConfigError(*problems)


@dataclass(frozen=True, slots=True)
class UsedLimit:
    """The check of a named limit that the app's code uses, perhaps as one kind only."""

    name: str
    kind: str = ""  # the name of its class

    def __call__(self, settings: Settings) -> None:
        if self.name not in settings.limits:
            problem = f"the app uses it, but {unknown_limit(self.name, settings.limits)}"
        elif self.kind not in ("", *(x.__name__ for x in type(settings.limits[self.name]).mro())):
            problem = f"the app uses it as a {self.kind}; give the new limit another name"
        else:
            return
        raise ConfigError(Problem(("limits", self.name), problem))
