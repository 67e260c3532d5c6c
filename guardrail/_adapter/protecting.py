"""Wraps a view of any kind in a block that depends on the view's own arguments."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing
from functools import wraps
from typing import Any

Block = Callable[..., AbstractContextManager[object]]
AsyncBlock = Callable[..., Awaitable[AbstractAsyncContextManager[object]]]
# Django marks a plain function as async. Before 3.12, only asyncio's own test sees the mark.
_is_coroutine_function = (inspect if sys.version_info >= (3, 12) else asyncio).iscoroutinefunction


def is_async(function: object) -> bool:
    """Whether calling it gives a coroutine."""
    candidates = (function, type(function).__call__) if callable(function) else ()
    return any(map(_is_coroutine_function, candidates))


def protected(view: Callable[..., Any], block: Block, async_block: AsyncBlock) -> Any:
    """Frameworks look at a view's kind and signature, so the wrapper has the same."""
    if isinstance(view, type):
        raise TypeError(f"{view.__name__} is a class; protect its methods, or its as_view()")

    def plain(*arguments: Any, **named: Any) -> Any:
        with block(*arguments, **named):
            return view(*arguments, **named)

    def generator(*arguments: Any, **named: Any) -> Iterator[Any]:
        with block(*arguments, **named):
            yield from view(*arguments, **named)

    async def coroutine(*arguments: Any, **named: Any) -> Any:
        async with await async_block(*arguments, **named):
            return await view(*arguments, **named)

    async def async_generator(*arguments: Any, **named: Any) -> AsyncIterator[Any]:
        async with (
            await async_block(*arguments, **named),
            aclosing(view(*arguments, **named)) as items,
        ):
            async for item in items:
                yield item

    kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (is_async, coroutine),
        (inspect.isasyncgenfunction, async_generator),
        (inspect.isgeneratorfunction, generator),
    ]
    return wraps(view)(next((wrapper for is_so, wrapper in kinds if is_so(view)), plain))
