"""`Limit`: the handle of a named limit, for code that knows the user, the plan or the cost."""

import inspect
from collections.abc import Callable
from decimal import Decimal
from math import ceil, inf
from numbers import Real
from typing import Any, TypeVar

import anyio

from guardrail._adapter.protecting import protected
from guardrail._adapter.taking_steps import take, take_async
from guardrail._adapter.waiting import pause_task, pause_thread
from guardrail._admission.named import Steps, Usage
from guardrail._admission.named_cap import NamedCap
from guardrail._admission.named_rate import NamedRate
from guardrail._cap.settings import Cap
from guardrail._config.errors import ConfigError, shown
from guardrail._config.values import LARGEST_COUNT
from guardrail._core.current import Current, current
from guardrail._core.waits import Pause
from guardrail._introspection import is_on_an_event_loop
from guardrail._routing.modes import NAMED, named_rule
from guardrail._rules.references import unknown_limit
from guardrail._runtime.runtime import Runtime

__all__ = ["Limit", "Usage"]

_NUMBERS: Any = Real, Decimal
T = TypeVar("T")
View = TypeVar("View", bound=Callable[..., Any])


class Limit:
    """What `guard.limit(name)` returns. It follows reloads of the rules.

    A key is text, a number or an id. Inside a request it defaults to the client's address, or to
    what the limit's `per` says, and the response gets the limit's headers. The cost defaults to the
    limit's own, which is 1 unless it says otherwise. The methods whose names start with "a" are for
    async code, and never block the event loop.
    """

    def __init__(self, runtime: Runtime, name: str) -> None:
        if name not in runtime.settings.limits:
            raise ConfigError(unknown_limit(name, runtime.settings.limits))
        self.name, self._runtime = name, runtime
        self._bound: NamedRate | NamedCap | None = None
        mode = runtime.settings.mode
        self._budget = named_rule(name, runtime.settings.limits[name], mode, mode)

    def spend(self, key: object = None, cost: float | None = None, plan: object = None) -> None:
        """Takes that much, or raises `Refused` and takes nothing."""
        self._run(self._spending(key, cost, plan, _may_block))

    async def aspend(
        self, key: object = None, cost: float | None = None, plan: object = None
    ) -> None:
        await _run_async(self._spending(key, cost, plan, lambda: True))

    def charge(self, key: object = None, cost: float | None = None, plan: object = None) -> None:
        """Takes a cost after the fact. It is never refused, but an overdraft refuses later ones."""
        self._run(self._spending(key, cost, plan, bool, is_charge=True))

    async def acharge(
        self, key: object = None, cost: float | None = None, plan: object = None
    ) -> None:
        with anyio.CancelScope(shield=True):  # a stream is cancelled when its client leaves
            await _run_async(self._spending(key, cost, plan, bool, is_charge=True))

    def usage(self, key: object = None, plan: object = None) -> Usage:
        """What the key has left under the tightest of its rates, or of a cap. It takes nothing."""
        return self._run(self._bind().usage(key, plan, current.get()))

    async def ausage(self, key: object = None, plan: object = None) -> Usage:
        return await _run_async(self._bind().usage(key, plan, current.get()))

    def reset(self, key: object = None) -> None:
        """Forgets what the key has spent."""
        self._run(self._rate("reset").reset(key, current.get()))

    async def areset(self, key: object = None) -> None:
        await _run_async(self._rate("reset").reset(key, current.get()))

    def hold(self, key: object = None) -> "_Block":
        """A slot of a `Cap` for a `with` or `async with` block, or else `Refused`."""
        return self._holding(key, _Block)

    def protect(
        self, *, key: object = None, plan: object = None, cost: object = None
    ) -> Callable[[View], View]:
        """Decorates a view with `spend` or `hold`. Each may be a function of its arguments."""

        def block(own_key: object, own_plan: object, own_cost: Any) -> _Block:
            if isinstance(self._runtime.settings.limits.get(self.name), Cap):
                return self._holding(own_key, _AroundAView)
            return _Block(
                self, lambda may_wait: self._spending(own_key, own_cost, own_plan, may_wait)
            )

        def values(*arguments: Any, **named: Any) -> list[Any]:
            return [x(*arguments, **named) if callable(x) else x for x in (key, plan, cost)]

        async def async_block(*arguments: Any, **named: Any) -> _Block:
            given = values(*arguments, **named)
            return block(*[await x if inspect.isawaitable(x) else x for x in given])

        if not callable(cost):
            _whole(cost)
        return lambda view: protected(view, lambda *a, **k: block(*values(*a, **k)), async_block)

    def _holding(self, key: object, kind: "type[_Block]") -> "_Block":
        if not isinstance(cap := self._bind(), NamedCap):
            raise TypeError(f"{self.name!r} is a rate limit, which has no slots to hold; use spend")
        return kind(self, lambda may_wait: cap.hold(key, current.get()))

    def _spending(
        self,
        key: object,
        cost: object,
        plan: object,
        may_wait: Callable[[], bool],
        is_charge: bool = False,
    ) -> Steps[None]:
        rate = self._rate("charge" if is_charge else "spend")
        return rate.spend(key, _whole(cost), plan, current.get(), may_wait, is_charge)

    def _rate(self, method: str) -> NamedRate:
        if not isinstance(rate := self._bind(), NamedRate):
            raise TypeError(f"{self.name!r} is a cap, which has no count to {method}; use hold")
        return rate

    def _bind(self) -> NamedRate | NamedCap:
        runtime, bound = self._runtime, self._bound
        if not runtime.sharing.server:  # no request may ever come, as in a script or a task queue
            runtime.follow_overrides()
            runtime.start_outside_a_server(is_in_a_request=current.get() is not None)
        state = runtime.state
        if (
            bound is None
            or bound.state is not state
            or bound.config_version != state.config_version
        ):
            # A reload may have removed it, which must not break the code that uses it.
            budget = state.budgets.get(NAMED + self.name)
            budget = self._budget = budget or self._budget._replace(mode="off")
            if budget.limits.rate_limit:
                self._bound = bound = NamedRate(budget, state)
            else:
                is_on_a_rule = any(self.name in r.limits for r in runtime.settings.rules.values())
                self._bound = bound = NamedCap(budget, state, is_on_a_rule)
        return bound

    def _run(self, steps: Steps[T]) -> T:
        try:
            while True:
                if isinstance(step := next(steps), Pause):
                    pause_thread(step, self._runtime.state.store)
                else:
                    take(step, getattr(current.get(), "raw", None))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


class _Block:
    """Takes its steps on entering. They may return a function to call on leaving."""

    def __init__(self, limit: Limit, begin: Callable[[Callable[[], bool]], Steps[Any]]) -> None:
        self._limit, self._begin = limit, begin
        self._ends: list[Callable[[], None] | None] = []

    def __enter__(self) -> None:
        self._ends.append(end := self._limit._run(self._begin(_may_block)))
        permit = request.permit if (request := current.get()) else None
        if end and permit and permit.has_responded and not permit.response_is_complete:
            # Starlette never closes a plain generator whose client has left.
            permit.named_slots[end] = lambda: None if permit.response_is_complete else end()

    async def __aenter__(self) -> None:
        self._ends.append(await _run_async(self._begin(lambda: True)))

    def __exit__(self, *error: object) -> None:
        if end := self._ends.pop():
            self._end(end, current.get())

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    def _end(self, end: Callable[[], None], request: Current | None) -> None:
        if request:
            request.permit.named_slots.pop(end, None)
        end()


class _AroundAView(_Block):
    """Keeps its slot to the end of the request, as the view may have returned a stream."""

    def _end(self, end: Callable[[], None], request: Current | None) -> None:
        if request and not request.permit.has_responded:
            is_kept = request.permit.named_slots.setdefault(self._limit.name, end) is end
            if is_kept and not request.permit.is_released:
                return
        super()._end(end, request)


async def _run_async(steps: Steps[T]) -> T:
    try:
        while True:
            if isinstance(step := next(steps), Pause):
                await pause_task(step, anyio.Event())
            else:
                await take_async(step, getattr(current.get(), "raw", None))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()  # if it was cancelled


def _may_block() -> bool:
    return not is_on_an_event_loop()


def _whole(cost: Any) -> int | None:
    if cost is None:
        return None
    if type(cost) is not int and (isinstance(cost, bool) or not isinstance(cost, _NUMBERS)):
        raise TypeError(f"cost: {shown(cost)} is not a number; pass one of 0 or more")
    if cost != cost or not 0 <= cost < inf:
        raise ValueError(f"cost: {shown(cost)} cannot be spent; pass a number of 0 or more")
    whole: int = ceil(cost)
    return min(whole, LARGEST_COUNT + 1)
