"""Manual changes to a running server. They lie in its store, and every worker follows them."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeVar

from guardrail._config.breaker import Breaker
from guardrail._config.errors import ConfigError, Problem, shown
from guardrail._config.rule import Limits, Rule
from guardrail._config.values import DurationLike, positive_duration
from guardrail._policies.breaker.circuit import Change
from guardrail._routing.pattern import Pattern, parse_pattern
from guardrail._routing.rulebook import WHOLE_APP
from guardrail._state.circuits import circuit_of
from guardrail._state.status import OVERRIDES, TRANSITIONS, Board, RouteNotice
from guardrail._state.store import Store
from guardrail.events import BreakerChanged

Action = Literal["open", "close", "set", "reset"]
L = TypeVar("L", bound=Limits)

DEPENDENCY = "dependency:"
_TRANSITIONS_KEPT = 50


@dataclass(frozen=True, slots=True)
class Override:
    """`route` is a pattern, "*" for the whole app, or "dependency:NAME"."""

    route: str
    action: Action
    settings: Mapping[str, Any] = field(default_factory=dict)
    until: float | None = None  # on the guard's clock

    def __str__(self) -> str:
        settings = (f"{name}={shown(value)}" for name, value in self.settings.items())
        return " ".join((self.action, repr(self.route), *settings))

    @property
    def pattern(self) -> Pattern | None:
        if self.route == WHOLE_APP or self.route.startswith(DEPENDENCY):
            return None
        return parse_pattern(self.route)

    @property
    def key(self) -> str:
        """That of the budget which it changes."""
        return pattern.key if (pattern := self.pattern) else self.route

    def seconds_left(self, now: float) -> float:
        """0 if it has no end."""
        return max(0.0, (self.until or now) - now)

    def applied_to(self, limits: L) -> L:
        changes = Rule.read(self.settings)
        lifts_exemption = {"exempt": False} if changes.protects() else {}
        return limits.model_copy(update=lifts_exemption | changes.given())

    def covers(self, route: str) -> bool:
        """Whether a route, by its name in a snapshot, falls under this override."""
        if route.startswith(DEPENDENCY) or not (pattern := self.pattern):
            return route == self.route or (
                self.route == WHOLE_APP and not route.startswith(DEPENDENCY)
            )
        with suppress(ValueError):
            return pattern.overlaps(parse_pattern(route, from_framework=True))
        return False


def make_override(
    now: float,
    route: str,
    action: Action,
    lasting: DurationLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Override:
    """Raises ConfigError for anything that a worker could not apply."""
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
    try:
        json.dumps(override.settings)
    except TypeError:
        raise ConfigError(
            "an override travels between processes; write its values as in a rules file"
        ) from None
    return override


class Overrides:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._board = Board(store, OVERRIDES)

    @property
    def version(self) -> int:
        return self._board.version

    def active(self, now: float) -> list[Override]:
        everything = (Override(**item) for item in self._board.read())
        return [each for each in everything if each.until is None or now < each.until]

    def apply(self, now: float, new: Override) -> list[BreakerChanged]:
        """A later override wins. What an earlier `set` gave holds again when that has expired."""
        with self._store.lock:
            kept = [old for old in self.active(now) if not replaces(new, old)]
            try:
                self._board.write([asdict(o) for o in (*kept, new) if o.action != "reset"])
            except ValueError as error:
                raise ConfigError(f"too many overrides ({error}); reset some") from None
        return self._close_breakers(now, new) if new.action in ("close", "reset") else []

    def _close_breakers(self, now: float, override: Override) -> list[BreakerChanged]:
        store, events = self._store, []
        for route, notice in store.records(RouteNotice):
            if notice.window and override.covers(route):
                changes: list[Change] = []
                circuit = circuit_of(store, route, notice, Breaker(), changes.append)
                with store.lock:
                    circuit.close(now, "manual")
                events += [post_transition(store, route, change) for change in changes]
        return events


def post_transition(store: Store, route: str, change: Change) -> BreakerChanged:
    """Adds it to the recent transitions that snapshots show."""
    event = BreakerChanged(route, *change, time.time())
    board = Board(store, TRANSITIONS)
    with store.lock:
        board.append(asdict(event), keep=_TRANSITIONS_KEPT)
    return event


def replaces(new: Override, old: Override) -> bool:
    """Whether `old` can never hold again once `new` is in force."""
    if new.action == "reset":
        is_below = new.pattern and old.pattern and new.pattern.includes(old.pattern)
        return old.key == new.key or new.route == WHOLE_APP or bool(is_below)
    if old.key != new.key or (old.action == "set") != (new.action == "set"):
        return False
    outlasts = new.until is None or (old.until is not None and old.until <= new.until)
    return new.action != "set" or (outlasts and old.settings.keys() <= new.settings.keys())
