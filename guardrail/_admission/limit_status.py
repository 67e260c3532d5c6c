"""What snapshots show of each rate limit, and of each cap that counts by key."""

from collections.abc import Iterable

from guardrail._cap.settings import Cap
from guardrail._rate_limit.settings import RateLimit
from guardrail._routing.modes import BoundRule
from guardrail._routing.overrides import DEPENDENCY
from guardrail._shared.status import LimitStatus
from guardrail._shared.store import Store


def open_status(store: Store, budget: BoundRule, config: RateLimit | Cap) -> LimitStatus:
    status = store.record(LimitStatus, _name(budget, config))
    with store.lock:
        store.workers.table.forget_departed(status)
    status.is_in_force, status.is_a_cap = True, isinstance(config, Cap)
    status.is_shadow = (config.mode or budget.mode) == "shadow"
    return status


def retire_others(store: Store, budgets: Iterable[BoundRule]) -> None:
    """Hides the limits that a reload has removed or changed."""
    if records := list(store.records(LimitStatus)):
        owned = ((b, each) for b in budgets for each in (b.limits.rate_limit, b.limits.caps))
        in_force = {_name(budget, each) for budget, limits in owned for each in limits}
        for name, status in records:
            status.is_in_force &= name in in_force or name.startswith(DEPENDENCY)


def _name(budget: BoundRule, config: RateLimit | Cap) -> str:
    if isinstance(config, Cap) and config.is_total:  # a named cap that counts the app's keys
        config = config.model_copy(update={"per": None})
    return f"{budget.name}\n{' '.join(config.describe().split())}"
