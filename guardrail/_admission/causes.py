"""Reports a refusal, with the rule and the limit that made it."""

from collections.abc import Sequence
from typing import NamedTuple

from guardrail._cap.cluster import ClusterSlot, Slot
from guardrail._cap.limiter import CapLimiter
from guardrail._clients.keys import name_in
from guardrail._config.counted import is_a_function
from guardrail._core.counters import CIRCUIT_OPEN, OVERLOAD, RATE_LIMIT, REASONS
from guardrail._core.route import Route
from guardrail._core.waits import Request
from guardrail._rate_limit.check import Claim
from guardrail._rate_limit.spending import Spending
from guardrail._routing.modes import NAMED, defining_rule
from guardrail.events import RequestRefused


class Cause(NamedTuple):
    rule: str | None = None
    limit: str | None = None
    key: object = None  # if the app gave one


def cause_of(
    route: Route, reason: int, spending: Spending | None, missing: Sequence[Slot]
) -> Cause:
    """`missing` are the slots that the request has not taken."""
    if reason == CIRCUIT_OPEN:
        forced = route.forced_open or route.opened_since()
        return Cause(forced.route if forced else defining_rule(route.budgets, "breaker").name)
    source: Claim | Slot | None = missing[0] if missing and reason != OVERLOAD else None
    if reason == RATE_LIMIT:
        source = spending.refused_claim() if spending else None
    source = source.own if isinstance(source, ClusterSlot) else source
    if isinstance(source, CapLimiter):
        owner, key = source.record.rule.decode(errors="ignore"), None
        text = f"{source.record.limit} at once"
    elif source:
        limit = source.limit if isinstance(source, Claim) else source.cap
        owner, text = limit.rule, limit.config.describe()
        key = name_in(source.client) if is_a_function(limit.config.per) else None
    else:
        return Cause()
    if not owner.startswith(NAMED):
        return Cause(owner, text, key)
    name = owner.removeprefix(NAMED).partition(" ")[0]
    return Cause(
        next((b.name for b in route.budgets if name in b.limits.limit_names), None), name, key
    )


def report_refusal(
    route: Route,
    request: Request | None,
    reason: int,
    retry_after: int,
    is_shadow: bool,
    cause: Cause,
    waited: float | None = None,
) -> None:
    """Counts it, and tells whoever listens. Call it with no lock held."""
    state, reporter = route.state, route.state.reporter
    with state.store.thread_lock:
        state.count_refusal(route.name, reason, is_shadow)
    if reporter.observer and (route.is_counted or route.is_shadow):
        reporter.observer.refused(
            route.name, REASONS[reason], is_shadow, None if is_shadow else waited
        )
    if reporter.listeners:
        (rule, limit, key), method, path = cause, None, None
        if request and request.has_client:
            method, path = request.target()
            key = state.clients.address_as_text(request) if key is None else key
        facts = route.name, REASONS[reason], retry_after, is_shadow
        reporter.emit(RequestRefused(*facts, rule, limit, key, method, path))
