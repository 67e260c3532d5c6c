"""Holds a named limit around a block, or around a view of any kind."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing, suppress
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any

import anyio.from_thread

from guardrail._adapter.exchange import BaseExchange, current
from guardrail._adapter.named import NamedLimit, Use
from guardrail._core.permit import Permit
from guardrail._introspection import is_async, is_called_by_a_generator


class Block:
    """Holds a cap's slot, or spends from a rate limit, for a `with` or `async with` block."""

    def __init__(
        self,
        limit: NamedLimit,
        arguments: Sequence[object],
        is_around_a_view: bool = False,
    ) -> None:
        """`arguments` are the key and, around a view, the cost and the plan."""
        self._limit, self._arguments = limit, arguments
        self._is_around_a_view, self._is_in_a_generator = is_around_a_view, False
        self._entered: list[tuple[Permit, BaseExchange | None]] = []
        self._reserved: tuple[Permit, BaseExchange] | None = None

    def in_a_generator(self) -> "Block":
        self._is_in_a_generator = True
        return self

    def reserve(self, exchange: BaseExchange) -> None:
        """Meets the limit now, for a `with` that comes later or never.

        The request keeps the slot until then. If it has given that up, the `with` takes another.
        """
        self._reserved = (permit := self._use().run()), exchange
        if permit.route.left and not exchange.keep_hold(self._limit.name, permit):
            permit.release()

    def __enter__(self) -> None:
        reserved, self._reserved = self._reserved, None
        if reserved and not reserved[0].is_released:
            permit, exchange = reserved
            exchange.forget_hold(self._limit.name)
        else:
            permit = self._use().run()
        self._keep(permit)

    async def __aenter__(self) -> None:
        self._keep(await self._use().run_async())

    def __exit__(self, *error: object) -> None:
        permit, exchange = self._entered.pop()
        if permit.is_released or not permit.route.left:
            return
        if exchange:
            exchange.forget_hold(permit)
            # The view may have returned a stream, so its slot is kept to the end of the request.
            if self._is_around_a_view and exchange.keep_hold(self._limit.name, permit):
                return
        permit.route.context.store.call_when_unlocked(permit.release)

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    def _use(self) -> Use:
        limit = self._limit
        if self._is_around_a_view and not limit.is_a_cap():
            return limit.use("spend", *self._arguments)
        if (exchange := current.get()) and (earlier := exchange.forget_hold(limit.name)):
            earlier.release()  # the protected function that kept it was not the view, then
        return limit.use("hold", self._arguments[0])

    def _keep(self, permit: Permit) -> None:
        self._entered.append((permit, exchange := current.get()))
        if not (exchange and permit.route.left) or exchange.permit.is_complete:
            return
        # Starlette never closes a plain generator whose client has left.
        if exchange.permit.status or self._is_in_a_generator or is_called_by_a_generator():
            exchange.keep_hold(permit, permit)


def protected(
    view: Callable[..., Any],
    block: Callable[..., Block],
    async_block: Callable[..., Awaitable[Block]],
) -> Any:
    """Returns a wrapper of the view's own kind and signature, since frameworks look at those."""
    if isinstance(view, type):
        raise TypeError(f"{view.__name__} is a class; protect its methods, or its as_view()")

    def plain(*arguments: Any, **named: Any) -> Any:
        with block(*arguments, **named):
            return view(*arguments, **named)

    async def coroutine(*arguments: Any, **named: Any) -> Any:
        async with await async_block(*arguments, **named):
            return await view(*arguments, **named)

    def generator(
        keeper: BaseExchange | None, /, *arguments: Any, **named: Any
    ) -> Generator[Any, Any, Any]:
        with block(*arguments, **named).in_a_generator():
            items = view(*arguments, **named)  # first, as another limit may protect it too
            if keeper:
                with suppress(RuntimeError):  # outside anyio's threads, the first chunk sends it
                    anyio.from_thread.run(keeper.let_start_go)
            return (yield from items)

    def reserving(exchange: BaseExchange, /, *arguments: Any, **named: Any) -> Any:
        (reserved := block(*arguments, **named).in_a_generator()).reserve(exchange)
        return _within(reserved, view(*arguments, **named))

    async def async_generator(
        keeper: BaseExchange | None, /, *arguments: Any, **named: Any
    ) -> AsyncIterator[Any]:
        entered = (await async_block(*arguments, **named)).in_a_generator()
        async with entered, aclosing(view(*arguments, **named)) as items:
            if keeper:
                await keeper.let_start_go()
            async for item in items:
                yield item

    if inspect.isgeneratorfunction(view):
        return update_wrapper(_ProtectedGenerator(generator, at_once=reserving), view)
    if inspect.isasyncgenfunction(view):
        return update_wrapper(_ProtectedGenerator(async_generator), view)
    return wraps(view)(coroutine if is_async(view) else plain)


def _within(block: Block, items: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    with block:
        return (yield from items)


class _ProtectedGenerator(partial[Any]):
    """A generator function that acts when it is called. `inspect` sees a partial's function.

    A framework starts the response before it runs the generator, which would be too late for a 429.
    So on WSGI the limit is met `at_once`. On ASGI, where that could block the event loop, the
    response's start is kept back until the generator has met it.
    """

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        exchange = current.get()
        if exchange is None or exchange.permit.status or exchange.permit.is_released:
            return self.func(None, *arguments, **named)
        if exchange.blocks_a_thread and (at_once := self.keywords.get("at_once")):
            return at_once(exchange, *arguments, **named)
        exchange.keep_start_back()
        return self.func(exchange, *arguments, **named)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)
