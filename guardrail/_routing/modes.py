"""The settings that a request inherits from its rules: enforced, and in shadow mode.

Shadow mode covers what it is set on. A request meets the enforced settings as if no shadow rule
had been written, and shadow mode predicts what the others would add.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from guardrail._cache.settings import ResponseCache
from guardrail._cap.settings import Cap, OwnedCap, own_caps
from guardrail._config.owner import NAMED, Owner
from guardrail._config.values import Mode
from guardrail._rate_limit.settings import RateLimit
from guardrail._rules.rule import BUDGETS, Limits, Rule

WHOLE_APP = "*"
_PROTECTING = "breaker", "response_timeout", "cache"
_ONLY_IF_ENFORCED = "response_timeout", "cancel_on_disconnect", "deadline_header", "warm_up"
_Given = dict[str, Any]


class BoundRule(NamedTuple):
    """A rule, with the name and the mode that it has in one guard."""

    name: str
    key: str  # the same in every worker, however the pattern is spelt
    limits: Limits
    mode: Mode = "enforce"  # its own, or else the guard's

    @property
    def owner(self) -> Owner:
        return Owner(self.name, self.key, self.mode)

    def cache(self) -> tuple[Owner, ResponseCache] | None:
        config = getattr(self.limits, "cache", None)
        return (self.owner, config) if config else None

    def caps(self) -> list[OwnedCap]:
        return list(own_caps(self.owner, self.limits.caps, self.limits.max_queue_size))

    def has_cap(self, mode: Mode) -> bool:
        """Returns whether it has a cap on everybody together in that mode."""
        cap = self.limits.total_cap
        return cap is not None and (cap.mode or self.mode) == mode

    def keyed_caps(self, mode: Mode) -> list[Cap]:
        return [c for c in self.limits.caps if not c.is_total and (c.mode or self.mode) == mode]

    def limits_in(self, mode: Mode) -> bool:
        """Returns whether it has a cap or a rate limit in that mode."""
        return bool(self.has_cap(mode) or self.keyed_caps(mode) or self.rate_limits(mode))

    def rate_limits(self, mode: Mode) -> list[RateLimit]:
        return [each for each in self.limits.rate_limit if (each.mode or self.mode) == mode]

    def breaker_mode(self) -> Mode:
        return (self.limits.breaker and self.limits.breaker.mode) or self.mode


def named_rule(name: str, limit: RateLimit | Cap, of_guard: Mode, of_rule: Mode) -> BoundRule:
    """Returns a named limit as a rule. A shadow rule gets a twin, to spend nothing enforced."""
    mode = limit.mode or of_rule
    key = NAMED + name + ("" if mode == (limit.mode or of_guard) else f" ({mode})")
    setting = "max_concurrency" if isinstance(limit, Cap) else "rate_limit"
    return BoundRule(key, key, Rule.model_construct(None, **{setting: (limit,)}), mode)


def enforced_settings(budgets: Sequence[BoundRule], is_health_check: bool) -> Rule:
    """Returns the settings in force under a request's rules, which come most specific first."""
    return _inherited(_as_enforced(budgets), is_health_check)


def shadow_settings(budgets: Sequence[BoundRule], is_health_check: bool) -> Rule | None:
    """Returns the settings with which shadow mode predicts, or None if nothing is in it."""
    layers = ((_inheritable(each.limits), each.limits.protects()) for each in reversed(budgets))
    if not is_guarded(whole := _inherited(layers, is_health_check)):
        return None
    breaker = (
        whole.breaker if defining_rule(budgets, "breaker").breaker_mode() == "shadow" else None
    )
    adaptive = whole.adaptive and defining_rule(budgets, "adaptive").mode == "shadow"
    has_budgets = any(each.limits_in("shadow") for each in budgets)
    if whole.warm_up and defining_rule(budgets, "warm_up").mode == "shadow":
        has_budgets |= any(each.limits_in("enforce") for each in budgets)
    is_on_trial = defining_rule(budgets, "deadline_header").mode == "shadow"
    header = whole.deadline_header if is_on_trial else None
    if not (breaker or adaptive or has_budgets or header):
        return None
    on_trial = {"breaker": breaker, "adaptive": adaptive, "deadline_header": header}
    return whole.model_copy(update=on_trial | {"mode": "shadow"})


def is_on_trial(rule: BoundRule, of_guard: Mode) -> bool:
    """Returns whether all of a rule's limits are in shadow mode, while the guard is not."""
    limits = rule.limits
    modes = {cap.mode or rule.mode for cap in limits.caps}
    modes |= {rate.mode or rule.mode for rate in limits.rate_limit}
    modes |= {rule.breaker_mode()} if limits.breaker else set()
    return (modes or {rule.mode}) == {"shadow"} and of_guard != "shadow"


def is_guarded(settings: Rule) -> bool:
    return not settings.exempt and settings.mode != "off"


def _as_enforced(budgets: Sequence[BoundRule]) -> Iterator[tuple[_Given, bool]]:
    """Yields what each rule gives, outermost first, and whether it enforces a limit."""
    for budget in reversed(budgets):
        limits, is_outermost = budget.limits, budget is budgets[-1]
        given = _inheritable(limits)
        if given.get("mode") == "shadow":
            given = given | {"mode": "enforce"} if is_outermost else {}
        if budget.mode != "enforce":
            given = {k: v for k, v in given.items() if k not in _ONLY_IF_ENFORCED}
            if limits.adaptive and (is_outermost or "adaptive" in limits.model_fields_set):
                given["adaptive"] = False
        if limits.breaker and budget.breaker_mode() == "shadow":
            given.pop("breaker", None)
        elif limits.breaker:
            given["breaker"] = limits.breaker if budget.breaker_mode() == "enforce" else None
        has_budgets = budget.limits_in("enforce") or (
            limits.limit_names and budget.mode == "enforce"
        )
        yield given, bool(has_budgets or any(map(given.get, _PROTECTING)))


def _inherited(layers: Iterator[tuple[_Given, bool]], is_health_check: bool) -> Rule:
    settings, _ = next(layers)
    if is_health_check:
        settings["adaptive"] = False
    for given, protects in layers:
        if protects:  # a broad exemption must not cancel a narrower rule's limits
            settings["exempt"] = False
        settings |= given
    return Rule.model_construct(**settings)


def defining_rule(budgets: Sequence[BoundRule], setting: str) -> BoundRule:
    """Returns the most specific rule that gives the setting, or else the outermost."""
    return next((each for each in budgets if setting in each.limits.model_fields_set), budgets[-1])


def rule_in_force(budgets: Sequence[BoundRule], setting: str) -> BoundRule | None:
    """Returns the rule whose setting applies: an enforced one, or else one on trial."""
    giving = [each for each in budgets if setting in each.limits.model_fields_set]
    for mode in "enforce", "shadow":
        found = next((each for each in giving if each.mode in ("enforce", mode)), None)
        if found and getattr(found.limits, setting):
            return found
    return None


def _inheritable(limits: Limits) -> _Given:
    names = Rule.model_fields.keys() - BUDGETS
    return {name: value for name, value in limits.given().items() if name in names}
