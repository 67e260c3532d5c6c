"""Applies an override for the command line or the dashboard, and says what it will not achieve."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

from guardrail._routing.rulebook import WHOLE_APP
from guardrail._runtime.overrides import Action, Override, Overrides, make_override, replaces
from guardrail.cli.figures import breaker_state
from guardrail.cli.servers import Server, ServerError, attached, now
from guardrail.cli.wording import effect_of
from guardrail.cluster import broadcast
from guardrail.snapshot import Snapshot


class Result(NamedTuple):
    message: str
    warnings: list[str]


def change(
    server: Server,
    route: str,
    action: Action,
    lasting: float | str | None,
    settings: Mapping[str, Any],
) -> Result:
    """Raises ConfigError for an override that a worker could not apply."""
    at, overrides = now(), Overrides(server.store)
    override = make_override(at, route, action, lasting, settings)
    try:
        overrides.apply(at, override)
    except OSError as error:
        raise ServerError(f"the override could not be stored: {error}") from None
    others = [each for each in overrides.active(at) if each.key != override.key]
    return Result(
        f"{override.route}: {effect_of(override, at)} ({server.label})",
        list(_warnings(override, server.snapshot, others)),
    )


def change_everywhere(
    redis: str,
    name: str,
    route: str,
    action: Action,
    lasting: float | None,
    settings: Mapping[str, Any],
) -> Result:
    """Hosts pick it up from Redis, this one too. None of them answers."""
    override = make_override(0.0, route, action, lasting, settings)
    warnings = [f"no server named {name!r} runs here, so the name and the route are unchecked"]
    with suppress(ServerError), attached(name) as servers:
        if servers:
            warnings = list(_warnings(override, servers[0].snapshot, []))
    try:
        broadcast(redis, name, route, action, lasting, settings)
    except OSError as error:
        raise ServerError(f"Redis did not take the override: {error}") from None
    return Result(f"{override.route}: {effect_of(override, 0.0)} (every host of {name})", warnings)


def caps_over(route: str, snapshot: Snapshot) -> Iterator[tuple[Override, int]]:
    """The caps that a route's requests may need, each as an empty override of its rule."""
    for rule, cap in snapshot.caps.items():
        with suppress(ValueError):  # a long rule's name is stored cut short
            if (owner := Override(rule, "set")).covers(route):
                yield owner, cap.limit


def _warnings(override: Override, snapshot: Snapshot, others: list[Override]) -> Iterator[str]:
    covered = [name for name in snapshot.routes if override.covers(name)]
    undoes = override.action in ("close", "reset") and any(
        old.key == override.key or replaces(override, old) for old in snapshot.overrides
    )
    has_breaker = any(breaker_state(snapshot.routes[name]) for name in covered)
    if not (covered or undoes or override.route == WHOLE_APP):
        close = get_close_matches(override.route, snapshot.routes, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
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
            yield f"{other.route!r} has an override ({effect_of(other, snapshot.now)}); {outcome}"
    if (wanted := override.settings.get("max_concurrency")) and override.pattern:
        tighter = {
            owner.route: limit
            for name in covered
            for owner, limit in caps_over(name, snapshot)
            if limit < wanted and owner.key != override.key
        }
        for rule, limit in tighter.items():
            yield f"budgets add up, so the cap of {limit} on {rule!r} still applies"
