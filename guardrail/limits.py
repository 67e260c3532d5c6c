"""`Limit`: the handle of a named limit, for code that knows the user, the plan or the cost."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from guardrail._adapter.arguments import fitted
from guardrail._adapter.named import NamedLimit
from guardrail._adapter.protecting import Block, protected
from guardrail._adapter.rest_framework import api_view_class, protected_after_authentication
from guardrail._clients.figures import Usage
from guardrail._rate_limit.settings import whole_cost
from guardrail._runtime.runtime import Runtime

__all__ = ["Limit", "Usage"]

View = TypeVar("View", bound=Callable[..., Any])
_NO_LIMIT = Usage(None, None, 0.0)


class Limit:
    """What `guard.limit(name)` returns. It follows reloads of the rules.

    A key is text, a number or an id. Inside a request it defaults to what the limit's `per` says
    or, for a rate limit, to the client's address, and the response gets the limit's headers. The
    cost defaults to the limit's own, or 1. The methods whose names start with "a" are for async
    code, and never block the event loop.
    """

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.name, self._limit = name, NamedLimit(runtime, name)

    def spend(self, key: object = None, cost: float | None = None, plan: object = None) -> None:
        """Takes that much, or raises `Refused` and takes nothing."""
        self._limit.use("spend", key, cost, plan).run()

    async def aspend(
        self, key: object = None, cost: float | None = None, plan: object = None
    ) -> None:
        await self._limit.use("spend", key, cost, plan).run_async()

    def charge(self, key: object = None, cost: float | None = None, plan: object = None) -> None:
        """Takes a cost after the fact. It is never refused, but an overdraft refuses later ones."""
        self._limit.use("charge", key, cost, plan).run()

    async def acharge(
        self, key: object = None, cost: float | None = None, plan: object = None
    ) -> None:
        with anyio.CancelScope(shield=True):  # a stream is cancelled when its client leaves
            await self._limit.use("charge", key, cost, plan).run_async()

    def usage(self, key: object = None, plan: object = None) -> Usage:
        """Returns what the key has left of a cap, or of its tightest rate. It takes nothing."""
        return self._limit.use("usage", key, 1, plan).run().tokens.get(Usage) or _NO_LIMIT

    async def ausage(self, key: object = None, plan: object = None) -> Usage:
        permit = await self._limit.use("usage", key, 1, plan).run_async()
        return permit.tokens.get(Usage) or _NO_LIMIT

    def reset(self, key: object = None) -> None:
        """Forgets what the key has spent."""
        self._limit.use("reset", key, 1).run()

    async def areset(self, key: object = None) -> None:
        await self._limit.use("reset", key, 1).run_async()

    def hold(self, key: object = None) -> Block:
        """Returns a `with` or `async with` block that takes a `Cap`'s slot, or raises `Refused`."""
        self._limit.check_kind("hold")
        return Block(self._limit, [key])

    def protect(
        self, *, key: object = None, plan: object = None, cost: object = None
    ) -> Callable[[View], View]:
        """Decorates a view with `spend` or `hold`.

        Each may be a function, which gets those of the view's arguments that it takes.
        """
        if not (cost is None or callable(cost)):
            whole_cost(cost)
        return lambda view: self._protected(view, key, cost, plan)

    def _protected(self, view: Callable[..., Any], *settings: object) -> Any:
        fitting = [fitted(x, view) if callable(x) else x for x in settings]

        def values(*arguments: Any, **named: Any) -> list[Any]:
            return [x(*arguments, **named) if callable(x) else x for x in fitting]

        def block(*arguments: Any, **named: Any) -> Block:
            return Block(self._limit, values(*arguments, **named), is_around_a_view=True)

        async def async_block(*arguments: Any, **named: Any) -> Block:
            given = [await x if inspect.isawaitable(x) else x for x in values(*arguments, **named)]
            return Block(self._limit, given, is_around_a_view=True)

        if any(map(callable, settings)) and api_view_class(view):
            return protected_after_authentication(view, block)
        return protected(view, block, async_block)
