"""Tells the command what a server is configured with: its rate limits, and its routes' names."""

import json
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from guardrail._config.owner import NAMED
from guardrail._rate_limit.meanings import meaning_of
from guardrail._routing.modes import BoundRule
from guardrail._rules.rule import Rule
from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import Store

_ROOM = 65_536  # bytes: some 400 limits


def in_store(store: Store) -> SharedJson:
    return SharedJson(store, "limits", _ROOM)


def describe(
    budgets: Iterable[BoundRule], uses_redis: bool, has_secret: bool
) -> list[dict[str, Any]]:
    """As many as there is room for, the named ones first. With Redis it is a stored format."""
    described, size = [], 0
    with_rates = (each for each in budgets if each.limits.rate_limit and not _is_a_twin(each))
    for budget in sorted(with_rates, key=lambda each: not each.key.startswith(NAMED)):
        limits = [each.as_counted() for each in budget.limits.rate_limit]
        entry: dict[str, Any] = {
            "name": budget.name,
            "key": budget.key,
            "mode": budget.mode,
            "rate_limit": limits,
            "meanings": [meaning_of(x, x.mode or budget.mode) for x in budget.limits.rate_limit],
        }
        entry |= {"redis": uses_redis, "secret": has_secret}
        if (size := size + len(json.dumps(entry))) > _ROOM:
            break
        described.append(entry)
    return described


def _is_a_twin(rule: BoundRule) -> bool:
    """Returns whether it is the copy of a named limit that rules in another mode use."""
    return rule.key.startswith(NAMED) and rule.key.endswith(f" ({rule.mode})")


def write_names(store: Store, names: Iterable[str]) -> None:
    """Stores the names of the rules and of the app's routes, as many as there is room for."""
    names, shared = list(dict.fromkeys(names)), SharedJson(store, "names", _ROOM)
    sizes = accumulate(len(json.dumps(each)) + 1 for each in names)
    fitting = [name for name, size in zip(names, sizes, strict=True) if size < _ROOM]
    with store.lock:
        shared.write(fitting)


def read_names(store: Store) -> tuple[str, ...]:
    return tuple(SharedJson(store, "names", _ROOM).read()[1])


def rule_from(entry: dict[str, Any]) -> BoundRule:
    return BoundRule(
        entry["name"], entry["key"], Rule(rate_limit=entry["rate_limit"]), entry["mode"]
    )
