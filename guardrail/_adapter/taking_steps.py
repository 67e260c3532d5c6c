"""Takes the steps that admission asks for: blocking this thread, or suspending this task."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from typing import Any

from guardrail._adapter.threads import in_thread
from guardrail._admission.steps import CallFunctions, RunBlocking


def take(step: CallFunctions | RunBlocking, request: object) -> None:
    """`request` is what the user's functions get."""
    if isinstance(step, CallFunctions):
        step.results = [_result(each, request) for each in step.functions]
    else:
        step.result = step.function()


async def take_async(step: CallFunctions | RunBlocking, request: object) -> None:
    if isinstance(step, CallFunctions):
        step.results = [await _awaited_result(each, request) for each in step.functions]
    else:
        step.result = await in_thread(step.function)


def is_on_an_event_loop() -> bool:
    trio = sys.modules.get("trio")
    for find in (asyncio.get_running_loop, *([trio.lowlevel.current_task] if trio else ())):
        try:
            find()
        except RuntimeError:
            continue
        return True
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
