"""Takes the steps that admission asks for: blocking this thread, or suspending this task."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from guardrail._adapter.threads import in_thread
from guardrail._core.waits import AskRedis, CallFunctions, Job


def take(step: Job, request: object) -> None:
    """`request` is what the user's functions get."""
    if isinstance(step, CallFunctions):
        step.results = [_result(each, request) for each in step.functions]
    elif isinstance(step, AskRedis):
        step.connection.run(*step.operations)
    else:
        step.function()


async def take_async(step: Job, request: object) -> None:
    if isinstance(step, CallFunctions):
        step.results = [await _awaited_result(each, request) for each in step.functions]
    elif isinstance(step, AskRedis) and _can_watch_sockets():
        await step.connection.start(*step.operations)
    else:
        await in_thread(partial(take, step, request))


def _can_watch_sockets() -> bool:
    """Whether this is a task of asyncio, whose usual loop on Windows cannot."""
    try:
        return asyncio.current_task() is not None and sys.platform != "win32"
    except RuntimeError:
        return False


def _result(function: Callable[[Any], object], request: object) -> object:
    try:
        result = function(request)
    except Exception as error:
        return error
    if inspect.iscoroutine(result):
        result.close()
        return TypeError("WSGI cannot await; pass a plain function")
    return result


async def _awaited_result(function: Callable[[Any], object], request: object) -> object:
    try:
        result = function(request)
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        return error
