"""A named limit in the app's own code. Each use takes a permit through a route of one gate."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from guardrail._adapter.exchange import BaseExchange, current, noted
from guardrail._cap.settings import Cap
from guardrail._clients.keys import given_key, is_a_name
from guardrail._config.errors import ConfigError, shown
from guardrail._config.owner import NAMED
from guardrail._core.drivers import drive, drive_async
from guardrail._core.permit import Permit
from guardrail._core.refusal import LimitRefused, Refusal
from guardrail._core.request import Request, Transfer
from guardrail._core.route import Route
from guardrail._core.waits import Pause, Wait
from guardrail._rate_limit.headers import SHOWN
from guardrail._rate_limit.settings import RateLimit, whole_cost
from guardrail._rate_limit.spending import Claim, Spending
from guardrail._rules.references import unknown_limit
from guardrail._runtime.bind import Method
from guardrail._runtime.checks import UsedLimit
from guardrail._runtime.runtime import Runtime

_OUTSIDE_A_REQUEST = Request()

# For a guard that another may replace, as under Django's `override_settings`: the one in force.
successors: dict[weakref.ref[Runtime], Callable[[], Runtime]] = {}


class _Bound(NamedTuple):
    """One method of a named limit, under one version of the rules."""

    name: str
    method: Method
    config: RateLimit | Cap
    route: Route
    needs_a_key: bool  # outside a request


class NamedLimit:
    """Follows one named limit through reloads."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.name, self._runtime = name, runtime
        if not self._is_found():
            raise ConfigError(unknown_limit(name, runtime.settings.limits))

    def _successor(self) -> "NamedLimit | None":
        """Returns the limit of this name in a guard that has replaced its own, if there is one."""
        find = successors.get(self._runtime.reference)
        if find is None or (runtime := find()) is self._runtime:
            return None
        return NamedLimit(runtime, self.name) if self.name in runtime.settings.limits else None

    def is_a_cap(self) -> bool:
        if successors and (successor := self._successor()):
            return successor.is_a_cap()
        if not self._runtime.server:  # no request may ever come, as in a script or a task queue
            self._runtime.keep_up()
        return isinstance(self._runtime.settings.limits[self.name], Cap)

    def check_kind(self, method: Method) -> None:
        """Raises TypeError if the limit is not of the kind that has this method."""
        if method == "hold" and not self._is_found(Cap):
            raise TypeError(f"{self.name!r} is a rate limit, which has no slots to hold; use spend")
        if method not in ("hold", "usage") and not self._is_found(RateLimit):
            raise TypeError(f"{self.name!r} is a cap, which has no count to {method}; use hold")

    def _is_found(self, kind: type | None = None) -> bool:
        """Returns whether the limit is of that kind. If so, no reload can change that."""
        try:
            self._runtime.use_limit(UsedLimit(self.name, kind.__name__ if kind else ""))
        except ConfigError:
            return False
        return True

    def use(self, method: Method, key: object, cost: object = None, plan: object = None) -> "Use":
        """Returns a call of that method, which has yet to run. Raises for bad arguments."""
        if successors and (successor := self._successor()):
            return successor.use(method, key, cost, plan)
        runtime, exchange = self._runtime, current.get()
        if not runtime.server:
            runtime.keep_up() if exchange else runtime.share_outside_a_request()
        known, which = runtime.binder.bound, (self.name, method, key is None)
        if (bound := known.get(which)) is None:
            bound = known[which] = self._bind(method, has_key=key is not None)
        if key is None and exchange is None and bound.needs_a_key:
            raise ValueError(f"outside a request the limit {self.name!r} needs a key; pass one")
        if not (key is None or isinstance(key, str)):
            if not is_a_name(key):
                raise TypeError(f"{shown(key)} cannot be a key; pass text, a number or an id")
            given_key(None, key)  # its `str` may raise, which inside a gate would only be logged
        return Use(bound, exchange, key, None if cost is None else whole_cost(cost), plan)

    def _bind(self, method: Method, has_key: bool) -> _Bound:
        self.check_kind(method)
        runtime = self._runtime
        limits = (rule := runtime.binder.rules[NAMED + self.name]).limits
        config = limits.rate_limit[0] if limits.rate_limit else limits.caps[0]
        is_for_all = config.per == "all" or (isinstance(config, Cap) and config.is_total)
        # A cap with no `per` counts the app's keys apart, unless a rule shares it with the app.
        is_on_a_rule = any(self.name in each.limits for each in runtime.every_rule().values())
        has_no_per = config.per is None or "per" not in config.model_fields_set
        by_key = has_key and has_no_per and not is_on_a_rule
        route = runtime.binder.named_route(rule, method, by_key)
        return _Bound(self.name, method, config, route, not is_for_all)


class Use(Request):
    """One call of a handle's method. Whatever the caller has not given comes from its request."""

    def __init__(
        self,
        bound: _Bound,
        exchange: BaseExchange | None,
        key: object,
        cost: int | None,
        plan: object,
    ) -> None:
        self._bound, self._exchange = bound, exchange
        self._origin = origin = exchange or _OUTSIDE_A_REQUEST
        self.raw, self.has_client = origin.raw, origin.has_client
        self.key, self.cost, self.plan = key, cost, plan
        self.looks_up = bound.method in ("usage", "reset")

    def header(self, name: str) -> str | None:
        return self._origin.header(name)

    def header_lines(self, name: str) -> Sequence[str]:
        return self._origin.header_lines(name)

    def peer(self) -> str | None:
        return self._origin.peer()

    def connected_peer(self) -> str | None:
        return self._origin.connected_peer()

    def watch_transfer(self) -> Transfer | None:
        return self._origin.watch_transfer()

    def earlier_permits(self) -> Sequence[Permit]:
        return (self._exchange.permit, *self._exchange.inner) if self._exchange else ()

    def run(self) -> Permit:
        """Returns its permit, or raises `Refused`."""
        self.blocks_a_thread, permit = True, Permit(self._bound.route, self)
        try:
            step = drive(permit, permit.admit(), _skip if permit.route.is_shadow else None)
        except BaseException:
            permit.release()
            raise
        return self._finish(permit, step)

    async def run_async(self) -> Permit:
        permit = Permit(self._bound.route, self)
        if (step := permit.admit()) is not None:
            try:
                step = await drive_async(
                    permit, step, _skip_async if permit.route.is_shadow else None
                )
            except BaseException:
                permit.release()
                raise
        return self._finish(permit, step)

    def _finish(self, permit: Permit, step: Refusal | Wait | None) -> Permit:
        exchange, (_, method, _, route, _) = self._exchange, self._bound
        spending: Spending | None = permit.tokens.get(Spending)
        if isinstance(step, Refusal):
            if spending:  # or a handler that spends item by item would get its first items free
                self._keep_spent([spending.deciding])
            self._refuse(step, permit)
        elif spending and method == "reset":  # a refund would take what others spend from now on
            self._keep_spent(spending.claims)
        elif spending and exchange and method != "usage":
            if route.is_shadow or (method == "charge" and self._is_plan_unknown()):
                permit.tokens.pop(SHOWN, None)
            exchange.add_inner(permit)
            if method == "charge":
                exchange.note_work()
        return permit

    def _is_plan_unknown(self) -> bool:
        config = self._bound.config
        return (
            isinstance(config, RateLimit) and bool(config.plans) and not (config.plan or self.plan)
        )

    def _keep_spent(self, claims: Sequence[Claim]) -> None:
        for permit in self.earlier_permits():
            if spending := permit.tokens.get(Spending):
                spending.keep_spent(claims)

    def _refuse(self, refusal: Refusal, permit: Permit) -> None:
        name, _, config, route, _ = self._bound
        refused = LimitRefused(
            refusal.reason, refusal.retry_after, name, config.fallback, refusal.rate_values
        )
        refused.key = None if str(config.per).startswith("header:") else self.key
        if not route.is_shadow:
            raise noted(refused, permit)
        if self._exchange:
            self._exchange.report_named_refusal(refused, is_shadow=True)


def _skip(pause: Pause) -> bool:
    """Leaves a pause out, as shadow mode delays nothing."""
    return True


async def _skip_async(pause: Pause) -> bool:
    return True
