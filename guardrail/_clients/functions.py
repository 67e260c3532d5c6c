"""Calls the functions that a limit's settings name: each once for a request, with no lock held."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from inspect import isawaitable, iscoroutine
from typing import Any

from guardrail._config.counted import FUNCTION, is_a_function
from guardrail._core.gate import Passage
from guardrail._core.waits import Wait

Function = Callable[[Any], object]


def function_of(setting: Any, functions: Mapping[str, Function]) -> Function | None:
    """Returns the function that a setting is, or names. A name from an override may be unknown."""
    if not is_a_function(setting):
        return None
    if callable(setting):
        return setting  # type: ignore[no-any-return]
    name = setting.removeprefix(FUNCTION)
    return functions.get(name) or (lambda request: LookupError(f"no function {name!r}"))


def call_functions(permit: Passage, functions: Iterable[Function | None]) -> Wait | None:
    """Calls those that have no result yet. After a wait for an async one, call it again."""
    for function in functions if permit.request.raw is not None else ():
        if function and id(function) not in permit.tokens:
            try:
                result = function(permit.request.raw)
            except Exception as error:
                result = error
            if isawaitable(result):
                return _AwaitResult(permit, function, result)
            permit.tokens[id(function)] = result
    return None


def result_of(permit: Passage, function: Function | None) -> object:
    """Returns a function's result, or None if it was not called. Raises what it raised."""
    if isinstance(result := permit.tokens.get(id(function)), Exception):
        raise result
    return result


class _AwaitResult(Wait):
    def __init__(self, permit: Passage, function: Function, result: Awaitable[object]) -> None:
        self._results, self._key, self._result = permit.tokens, id(function), result

    def block(self) -> None:
        if iscoroutine(self._result):
            self._result.close()
        self._results[self._key] = TypeError("blocking code cannot await; pass a plain function")

    async def wait(self) -> None:
        try:
            self._results[self._key] = await self._result
        except Exception as error:
            self._results[self._key] = error
