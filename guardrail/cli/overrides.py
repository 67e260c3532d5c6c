"""Applies overrides for the commands and the dashboard, and warns of those that may surprise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from guardrail._redis.connection import RedisConnection
from guardrail._routing.modes import WHOLE_APP
from guardrail._routing.overrides import ONLY, Action, Override, make_override, replaces
from guardrail._runtime.overrides import Overrides
from guardrail.cli.fleet import read_fleet
from guardrail.cli.formatting import describe_override
from guardrail.cli.route_metrics import breaker_state
from guardrail.cli.server_discovery import RunningServer, ServerError, now
from guardrail.cluster import broadcast
from guardrail.snapshot import Snapshot


class OverrideResult(NamedTuple):
    """The confirmation and the warnings to show to the user who made an override."""

    message: str
    warnings: list[str]


def apply_override(
    server: RunningServer,
    route: str,
    action: Action,
    duration: float | str | None,
    settings: Mapping[str, Any],
) -> OverrideResult:
    """Stores an override on one server. Raises ConfigError if a worker could not apply it."""
    applied_at, overrides = now(), Overrides(server.store)
    override = make_override(applied_at, route, action, duration, settings)
    _check_only(override, overrides.active(applied_at))
    try:
        overrides.apply(applied_at, override)
    except OSError as error:
        raise ServerError(f"the override could not be stored: {error}") from None
    others = [each for each in overrides.active(applied_at) if each.key != override.key]
    return OverrideResult(
        f"{override.route}: {describe_override(override, applied_at)} ({server.label})",
        list(_warnings(override, server.snapshot, others)),
    )


def broadcast_override(
    redis: str,
    name: str,
    route: str,
    action: Action,
    duration: float | str | None,
    settings: Mapping[str, Any],
) -> OverrideResult:
    """Publishes an override through Redis to every server whose guard has this name.

    The warnings come from what the servers have published there.
    """
    override = make_override(0.0, route, action, duration, settings)
    try:
        with RedisConnection(redis, name) as connection:
            fleet = read_fleet(connection, name)
        _check_only(
            override, [*fleet.overrides, *(o for s in fleet.running for o in s.snapshot.overrides)]
        )
        broadcast(redis, name, route, action, duration, settings)
    except OSError as error:
        raise ServerError(f"Redis did not take the override: {error}") from None
    warnings = [
        f"no server named {name!r} uses this Redis, so the name and the route are unchecked"
    ]
    if fleet.running:
        total = replace(fleet.total(), overrides=tuple(fleet.overrides))
        warnings = list(_warnings(override, total, []))
    return OverrideResult(
        f"{override.route}: {describe_override(override, 0.0)} (every server of {name})", warnings
    )


def _check_only(override: Override, in_force: Sequence[Override]) -> None:
    if override.action != "reset" or override.resets_all:
        return
    own = [each for each in in_force if each.key == override.key]
    if not any(replaces(override, each) for each in own):
        found = "".join(f"\n  {each.id}  {each}" for each in own)
        hint = f"these are in force:{found}" if own else "status lists those in force"
        raise ServerError(f"{override.route!r} has no override {override.settings[ONLY]!r}; {hint}")


def _warnings(override: Override, snapshot: Snapshot, others: list[Override]) -> Iterator[str]:
    """Yields a warning for each way in which an override may not do what the user expects."""
    if override.action == "reset" and not override.resets_all:
        return
    covered = [name for name in snapshot.routes if override.covers(name)]
    undoes = override.action in ("close", "reset") and any(
        old.key == override.key or replaces(override, old) for old in snapshot.overrides
    )
    has_breaker = any(breaker_state(snapshot.routes[name]) for name in covered)
    if not (covered or undoes or override.route == WHOLE_APP):
        similar = get_close_matches(override.route, snapshot.routes, n=1)
        hint = f"; did you mean {similar[0]!r}?" if similar else ""
        yield f"{override.route!r} matches no route that has had a request so far{hint}"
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
            if isinstance(new_limit, int) and limit < new_limit and not _is_on(override, rule):
                yield f"budgets add up, so the cap of {limit} on {rule!r} still applies"


def _is_on(override: Override, rule: str) -> bool:
    with suppress(ValueError):  # a named limit, or a long pattern that is stored cut short
        return Override(rule, "set").key == override.key
    return False
