"""Wraps a function in one of its own kind: plain, async, or a generator of either sort."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from guardrail._config.errors import ConfigError, Problem, shown
from guardrail._introspection import is_async
from guardrail.outbound._binding import Binding
from guardrail.outbound._block import guard_async_generator, guard_generator
from guardrail.outbound._call import Call
from guardrail.outbound._coalescing import Coalescer
from guardrail.outbound._fallbacks import Fallbacks
from guardrail.outbound._keys import key_of
from guardrail.outbound._running import check_blocking_use, run, run_async
from guardrail.outbound._settings import Protection

Function = Callable[..., Any]


def wrap(function: Any, binding: Binding, protection: Protection, fallbacks: Fallbacks) -> Any:
    """The protected function. Raises ConfigError for options that its kind cannot have."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, binding, protection, fallbacks))
    if not callable(function):
        raise ConfigError(f"{shown(function)} cannot be called; protect takes a function")
    if inspect.isgeneratorfunction(function):
        _check_generator(protection)
        check_blocking_use(binding.settings, None)
        wrapper = guard_generator(binding, function)
    elif inspect.isasyncgenfunction(function):
        _check_generator(protection)
        wrapper = guard_async_generator(binding, function)
    elif is_async(function):
        wrapper = _async(function, binding, protection, fallbacks)
    else:
        check_blocking_use(binding.settings, protection.timeout)
        if is_async(protection.fallback):
            message = "a blocking call cannot await it; pass a plain function"
            raise ConfigError(Problem(("fallback",), message))
        wrapper = _plain(function, binding, protection, fallbacks)
    return wraps(function)(wrapper)


def _check_generator(protection: Protection) -> None:
    if protection.timeout:
        message = "it cannot follow a generator, which its reader paces; pass timeout=False here"
        raise ConfigError(Problem(("timeout",), message))
    if protection.fallback or protection.last_good:
        raise ConfigError("a generator can have no fallback, as it may have yielded; catch Refused")
    if protection.coalesce:
        raise ConfigError(Problem(("coalesce",), "a generator has only one reader; return a list"))


def _plain(
    function: Function, binding: Binding, protection: Protection, fallbacks: Fallbacks
) -> Function:
    coalescer = Coalescer() if protection.coalesce else None

    def protected(*args: Any, **kwargs: Any) -> Any:
        key, call = key_of(binding, protection, args, kwargs), Call(binding, protection.timeout)
        runner = partial(coalescer.run, key) if coalescer and key else run
        try:
            value = runner(call, partial(function, *args, **kwargs))
        except Exception:
            if call.failed and (fallback := fallbacks.find(key, args, kwargs)):
                return fallback()
            raise
        if not call.failed:
            fallbacks.remember(key, value)
        elif fallback := fallbacks.find(key, args, kwargs):
            return fallback()
        return value

    return protected


def _async(
    function: Function, binding: Binding, protection: Protection, fallbacks: Fallbacks
) -> Function:
    coalescer = Coalescer() if protection.coalesce else None

    async def protected(*args: Any, **kwargs: Any) -> Any:
        key, call = key_of(binding, protection, args, kwargs), Call(binding, protection.timeout)
        runner = partial(coalescer.run_async, key) if coalescer and key else run_async
        try:
            value = await runner(call, partial(function, *args, **kwargs))
        except Exception:
            if call.failed and (fallback := fallbacks.find(key, args, kwargs)):
                return await _awaited(fallback())
            raise
        if not call.failed:
            fallbacks.remember(key, value)
        elif fallback := fallbacks.find(key, args, kwargs):
            return await _awaited(fallback())
        return value

    return protected


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
