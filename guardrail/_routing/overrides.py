"""An override: a manual change to the rules of a running server."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal, TypeVar

from guardrail._config.errors import ConfigError, Problem, shown
from guardrail._config.owner import DEPENDENCY
from guardrail._config.values import DurationLike, positive_duration
from guardrail._routing.modes import WHOLE_APP
from guardrail._routing.pattern import Pattern, parse_pattern
from guardrail._rules.rule import Limits, Rule

Action = Literal["open", "close", "set", "reset"]
L = TypeVar("L", bound=Limits)

ONLY = "only"  # in the settings of a reset: the id of the one override that it drops


@dataclass(frozen=True, slots=True)
class Override:
    """One change. `route` is a pattern, "*" for the whole app, or "dependency:NAME"."""

    route: str
    action: Action
    settings: Mapping[str, Any] = field(default_factory=dict)
    until: float | None = None  # on the guard's clock

    def __str__(self) -> str:
        settings = (f"{name}={shown(value)}" for name, value in self.settings.items())
        return " ".join((self.action, repr(self.route), *settings))

    @property
    def id(self) -> str:
        """A short name for it, which is the same on every server."""
        text = json.dumps([self.route, self.action, self.settings], sort_keys=True)
        return blake2b(text.encode(), digest_size=3).hexdigest()

    @property
    def resets_all(self) -> bool:
        return self.action == "reset" and ONLY not in self.settings

    @property
    def pattern(self) -> Pattern | None:
        if self.route == WHOLE_APP or self.route.startswith(DEPENDENCY):
            return None
        return parse_pattern(self.route)

    @property
    def key(self) -> str:
        """The key of the budget that it changes."""
        return pattern.key if (pattern := self.pattern) else self.route

    def seconds_left(self, now: float) -> float:
        """How long it still lasts, or 0 if it has no end."""
        return max(0.0, (self.until or now) - now)

    def applied_to(self, limits: L) -> L:
        changes = Rule.read(self.settings)
        lifts_exemption = {"exempt": False} if changes.protects() else {}
        return limits.model_copy(update=lifts_exemption | changes_to(limits, changes))

    def covers(self, route: str) -> bool:
        """Whether a route, by its name in a snapshot, falls under this override."""
        if route.startswith(DEPENDENCY) or not (pattern := self.pattern):
            return route == self.route or (
                self.route == WHOLE_APP and not route.startswith(DEPENDENCY)
            )
        with suppress(ValueError):
            return pattern.overlaps(parse_pattern(route, from_framework=True))
        return False


def changes_to(limits: Limits, changes: Limits) -> dict[str, Any]:
    """What `changes` gives. A plain number changes the total cap's limit, and keeps the rest."""
    given = changes.given()
    if isinstance(limit := changes.max_concurrency, int) and isinstance(
        limits.max_concurrency, tuple
    ):
        total = (limits.total_cap or changes.caps[0]).model_copy(update={"limit": limit})
        given["max_concurrency"] = (*(each for each in limits.caps if not each.is_total), total)
    return given


def make_override(
    now: float,
    route: str,
    action: Action,
    lasting: DurationLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Override:
    """A checked override. Raises ConfigError for anything that a worker could not apply."""
    part = "for"
    try:
        until = None if lasting is None else now + positive_duration(lasting)
        part = "route"
        if not isinstance(route, str) or route.strip() == DEPENDENCY:
            raise ValueError(
                f'{shown(route)} is not a route; write "GET /path", "*" or "dependency:NAME"'
            )
        override = Override(route.strip(), action, dict(settings or {}), until)
        if pattern := override.pattern:
            override = Override(pattern.name, action, override.settings, until)
    except ValueError as error:
        raise ConfigError(Problem((part,), str(error))) from None
    if action == "set" and not Rule.read(override.settings).given():
        raise ConfigError("there is nothing to set; give a setting, such as max_concurrency=4")
    if override.route == WHOLE_APP and "exempt" in override.settings:
        raise ConfigError(Problem(("exempt",), 'only a rule can be exempt; use mode="off"'))
    if not override.pattern and "limits" in override.settings:
        raise ConfigError(Problem(("limits",), 'only a rule can use them; set them on "/*"'))
    try:
        json.dumps(override.settings)
    except TypeError:
        raise ConfigError(
            "an override travels between processes; write its values as in a rules file"
        ) from None
    return override


def replaces(new: Override, old: Override) -> bool:
    """Whether `old` can never hold again once `new` is in force."""
    if new.action == "reset" and not new.resets_all:
        return bool(old.id == new.settings[ONLY])
    if new.action == "reset":
        is_below = new.pattern and old.pattern and new.pattern.includes(old.pattern)
        return old.key == new.key or new.route == WHOLE_APP or bool(is_below)
    if old.key != new.key or (old.action == "set") != (new.action == "set"):
        return False
    outlasts = new.until is None or (old.until is not None and old.until <= new.until)
    return new.action != "set" or (outlasts and old.settings.keys() <= new.settings.keys())
