"""What applies to one request and why, as plain data for `guardrail explain`."""

import json
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network
from typing import Any

from guardrail._breaker.settings import Breaker
from guardrail._config.fallback import Fallback
from guardrail._config.model import Model
from guardrail._rate_limit.settings import Rate, RateLimit
from guardrail._routing.overrides import Override
from guardrail._routing.rulebook import ResolvedRules
from guardrail._rules.rule import BUDGETS, Rule

_LONGEST_TEXT = 2000  # a fallback can be a whole page


def explain(
    policy: ResolvedRules, overrides: Sequence[Override] = (), now: float = 0.0
) -> dict[str, Any]:
    forced, keys = policy.forced_by(overrides), {each.key for each in policy.budgets}
    forced = forced if policy.is_guarded else None
    applying = [o for o in overrides if o is forced or (o.action == "set" and o.key in keys)]
    return {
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
        "shadow": _shadow_settings(policy),
        "has_handler": False if policy.unknown == "missed" else policy.has_handler,
        "overrides": [
            {
                "route": o.route,
                "action": o.action,
                "settings": o.settings,
                "seconds_left": o.until and o.seconds_left(now),
            }
            for o in applying
        ],
    }


def _budgets(limits: Model) -> dict[str, Any]:
    return {
        name: value
        for name, value in sorted(limits.given().items())
        if name in BUDGETS and not isinstance(value, dict)
    }


def _shadow_settings(policy: ResolvedRules) -> dict[str, Any]:
    """The settings with which shadow mode predicts, where they are not those in force."""
    in_shadow = policy.shadow.settings.given() if policy.shadow else {}
    different = {
        name: v for name, v in in_shadow.items() if v and v != getattr(policy.settings, name)
    }
    return {name: _plain(value) for name, value in different.items() if name != "mode"}


def _source(policy: ResolvedRules, name: str) -> str:
    """The rulebook has decided the value. This finds who asked for it."""
    value = getattr(policy.settings, name)
    defining = [budget for budget in policy.budgets if name in budget.limits.given()]
    for budget in defining:
        if getattr(budget.limits, name) == value:
            return budget.name
    if name == "adaptive" and policy.is_health_check:
        return "health checks are never shed"
    if (defining or name == "adaptive") and (defining or policy.budgets[-1:])[0].mode == "shadow":
        return "shadow mode"
    return "a narrower rule's limits" if defining else "default"


def _plain(value: Any) -> Any:
    """As a rules file would hold it, with the defaults filled in."""
    if isinstance(value, Model):
        fields = type(value).model_fields.items()
        pairs = [(field.alias or name, getattr(value, name)) for name, field in fields]
        if isinstance(value, Breaker):
            pairs = list((dict(pairs) | _as_written(value)).items())
        if isinstance(value, Fallback) and "status" not in value.model_fields_set:
            pairs = [pair for pair in pairs if pair[0] != "status"]  # it is its refusal's
        if isinstance(value, RateLimit) and value.window != "calendar":
            pairs = [pair for pair in pairs if pair[0] not in ("window", "timezone")]
        if isinstance(value, Fallback) and not value.on_error:
            pairs.remove(("on_error", False))
        if isinstance(value, RateLimit) and value.headers:
            pairs.remove(("headers", True))
        return {
            name: json.loads(each)
            if name == "json" and len(each) <= _LONGEST_TEXT
            else _plain(each)
            for name, each in pairs
            if each not in (None, (), {}, frozenset())
        }
    if isinstance(value, bytes | str):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    if callable(value):
        return f"function:{getattr(value, '__name__', type(value).__name__)}"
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
        "window": None if breaker.window_calls or breaker.reaches_back else breaker.window,
    }
