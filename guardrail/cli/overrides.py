"""Applies overrides for the commands and the dashboard, and warns of those that may surprise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from guardrail._config.owner import DEPENDENCY, OF_ROUTES
from guardrail._routing.modes import WHOLE_APP
from guardrail._routing.overrides import ONLY, Action, Override, make_override, replaces
from guardrail._routing.pattern import Pattern
from guardrail._runtime.descriptions import read_names
from guardrail._runtime.overrides import Overrides
from guardrail.cli.fleet import Fleet, connect, read_fleet
from guardrail.cli.formatting import counted, describe_override
from guardrail.cli.route_metrics import breaker_state
from guardrail.cli.server_discovery import RunningServer, ServerError, as_server_error, now
from guardrail.cluster import broadcast
from guardrail.snapshot import Snapshot


class Change(NamedTuple):
    """An override as the user asked for it, before it is checked."""

    route: str
    action: Action
    lasting: float | str | None
    settings: Mapping[str, Any]


class OverrideResult(NamedTuple):
    """The confirmation and the warnings to show to the user who made an override."""

    message: str
    warnings: list[str]


def apply_override(server: RunningServer, change: Change) -> OverrideResult:
    """Stores an override on one server. Raises ConfigError if a worker could not apply it."""
    applied_at, overrides = now(), Overrides(server.store)
    override = make_override(applied_at, *change)
    _check_only(override, overrides.active(applied_at))
    with as_server_error("the override could not be stored"):
        overrides.apply(applied_at, override)
    others = [each for each in overrides.active(applied_at) if each.key != override.key]
    return OverrideResult(
        f"{override.route}: {describe_override(override, applied_at)} ({server.label})",
        list(_warnings(override, server.snapshot, others, read_names(server.store))),
    )


def broadcast_override(redis: str, name: str, change: Change) -> OverrideResult:
    """Publishes an override through Redis to every server whose guard has this name.

    The warnings come from what the servers have published there.
    """
    override, failure = make_override(0.0, *change), "Redis did not take the override"
    with connect(redis, name, failure) as connection:
        fleet = read_fleet(connection, name)
    _check_only(
        override, [*fleet.overrides, *(o for s in fleet.running for o in s.snapshot.overrides)]
    )
    with as_server_error(failure):
        broadcast(redis, name, *change)
    warnings = [
        f"no server named {name!r} uses this Redis, so the name and the route are unchecked"
    ]
    if fleet.running:
        total = fleet.total()
        # An override's number is one server's, so it is compared with one server's caps.
        caps = {rule: min(fleet.caps(rule), key=lambda cap: cap.limit) for rule in total.caps}
        total = replace(total, caps=caps, overrides=tuple(fleet.overrides))
        names = [*dict.fromkeys(name for each in fleet.running for name in each.summary.names)]
        warnings = list(_warnings(override, total, [], names))
    where = f"every server of {name}{_total_of_cap(override, fleet)}"
    return OverrideResult(
        f"{override.route}: {describe_override(override, 0.0)} ({where})", warnings
    )


def _total_of_cap(override: Override, fleet: Fleet) -> str:
    """Says what a new `max_concurrency` comes to on the whole fleet, if its scope is known."""
    limit, servers = override.settings.get("max_concurrency"), len(fleet.running)
    caps = [
        cap
        for server in fleet.running
        for rule, cap in server.snapshot.caps.items()
        if _is_changed_by(override, rule)
    ]
    if not (caps and isinstance(limit, int)):
        return ""
    if caps[0].scope == "cluster":
        return f"; {limit} for all together"
    return f"; {limit} on each of {counted(servers, 'server')}, so {limit * servers} in all"


def _is_changed_by(override: Override, rule: str) -> bool:
    return (pattern.key if (pattern := pattern_of(rule)) else rule) == override.key


def pattern_of(name: str) -> Pattern | None:
    """Returns the pattern that the name of a rule or a route spells, or None if it is not one."""
    with suppress(ValueError):  # a named limit, or a long pattern that is stored cut short
        return Override(name, "set").pattern
    return None


def is_own_rule(rule: str, route: str) -> bool:
    """Returns whether a rule is for that route in particular, however it spells the pattern."""
    own, wanted = pattern_of(rule), pattern_of(route)
    return bool(own and wanted and not own.is_open_ended and own.includes(wanted))


def _check_only(override: Override, in_force: Sequence[Override]) -> None:
    """Raises ServerError if a `reset --only` names an override that is not in force."""
    if override.action != "reset" or override.resets_all:
        return
    own = [each for each in in_force if each.key == override.key]
    if not any(replaces(override, each) for each in own):
        found = "".join(f"\n  {each.id}  {each}" for each in own)
        hint = f"these are in force:{found}" if own else "status lists those in force"
        raise ServerError(f"{override.route!r} has no override {override.settings[ONLY]!r}; {hint}")


def _warnings(
    override: Override, snapshot: Snapshot, others: list[Override], names: Sequence[str]
) -> Iterator[str]:
    """Yields a warning for each way in which an override may not do what the user expects.

    `names` are those of the rules and of the app's routes, whether used or not.
    """
    if override.action == "reset" and not override.resets_all:
        return
    covered = [name for name in snapshot.routes if override.covers(name)]
    undoes = override.action in ("close", "reset") and any(
        old.key == override.key or replaces(override, old) for old in snapshot.overrides
    )
    has_breaker = any(breaker_state(snapshot.routes[name]) for name in covered)
    if not (covered or undoes or override.route == WHOLE_APP):
        is_known = any(map(override.covers, (each for each in names if not each.endswith("*"))))
        if not (is_known or any(_is_changed_by(override, each) for each in names)):
            hint = _hint(override.route, [*snapshot.routes, *names])
            yield f"{override.route!r} matches no route that has had a request so far{hint}"
        elif override.action == "open":
            yield f"{override.route!r} has had no request so far, unless it is exempt"
        if override.action == "open" and override.pattern:
            yield "an exempt route is never listed or refused, so on one this does nothing"
    elif override.action == "close" and not (undoes or has_breaker):
        yield f"{override.route!r} has no breaker to close"
    may_lose_settings = not covered or any(snapshot.routes[name].breaker for name in covered)
    if isinstance(override.settings.get("breaker"), Mapping) and may_lose_settings:
        yield "this replaces the whole breaker: settings that it leaves out go back to the defaults"
    for other in others:
        opposed = {override.action, other.action} == {"open", "close"}
        if (opposed or override.action == "reset") and any(map(other.covers, covered)):
            outcome = "the more specific one wins" if opposed else "that one stays"
            effect = describe_override(other, snapshot.now)
            yield f"{other.route!r} has an override ({effect}); {outcome}"
    if (new_limit := override.settings.get("max_concurrency")) and override.pattern:
        for rule in dict.fromkeys(rule for name in covered for rule in snapshot.routes[name].caps):
            limit = snapshot.caps[rule].limit if rule in snapshot.caps else new_limit
            under_it = [name for name, each in snapshot.routes.items() if rule in each.caps]
            is_replaced = _is_changed_by(override, rule) or (
                rule.startswith(OF_ROUTES) and all(is_own_rule(override.route, x) for x in under_it)
            )
            if isinstance(new_limit, int) and limit < new_limit and not is_replaced:
                yield f"budgets add up, so the cap of {limit} on {rule!r} still applies"


def _hint(route: str, names: Sequence[str]) -> str:
    """Suggests a like name. Dependencies' names would all be alike by their prefix alone."""
    prefix = DEPENDENCY if route.startswith(DEPENDENCY) else ""
    own = [x.removeprefix(prefix) for x in names if x.startswith(DEPENDENCY) == bool(prefix)]
    similar = get_close_matches(route.removeprefix(prefix), own, n=1)
    return f"; did you mean {prefix + similar[0]!r}?" if similar else ""
