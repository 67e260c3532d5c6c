"""Runs a call in a thread or a task: the waiting and the calling, and none of the deciding."""

import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import anyio

from guardrail._config.errors import ConfigError, Problem
from guardrail._core.drivers import drive, drive_async
from guardrail._core.refusal import Refused
from guardrail._core.waits import Pause
from guardrail._introspection import is_async
from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import checking
from guardrail.outbound._call import Call
from guardrail.outbound._settings import DependencySettings

_LATE = object()


def check_blocking_use(
    settings: DependencySettings, timeout: float | None, can_move_to_a_thread: bool = True
) -> None:
    """Raises ConfigError for what a caller with no event loop could not be given."""
    if timeout and not (can_move_to_a_thread and settings.isolation == "thread"):
        remedy = (
            'add isolation="thread", or leave the time-out to the client library'
            if can_move_to_a_thread
            else 'protect a function with isolation="thread", or pass timeout=False here'
        )
        message = f"{timeout:g}s cannot interrupt blocking code in its caller's thread; {remedy}"
        raise ConfigError(Problem((settings.name, "timeout"), message))
    if is_async(settings.health_check):
        message = "a blocking call cannot await it; pass a plain function"
        raise ConfigError(Problem((settings.name, "health_check"), message))


def run(call: Call, function: Callable[[], Any]) -> Any:
    """Makes the call's attempts, and returns or raises the last one's result."""
    while (delay := _try(call, function)) is not None:
        time.sleep(delay)
    return call.result()


async def run_async(call: Call, function: Callable[[], Awaitable[Any]]) -> Any:
    while (delay := await _try_async(call, function)) is not None:
        await anyio.sleep(delay)
    return call.result()


def admit(call: Call, attempt: Attempt) -> None:
    """Raises `Refused`, or returns once the attempt may run."""
    step = attempt.permit.admit()
    ended = drive(attempt.permit, step, partial(_take_pause, call)) if step else None
    if call.admitted(attempt, ended):
        result = _invoke(call, attempt, partial(_check_health, call), lambda late: None)
        call.health_checked(attempt, result, is_late=result is _LATE)


async def admit_async(call: Call, attempt: Attempt) -> None:
    step = attempt.permit.admit()
    ended = (
        await drive_async(attempt.permit, step, partial(_take_pause_async, call)) if step else None
    )
    if call.admitted(attempt, ended):
        result = await _invoke_async(call, partial(_check_health_async, call))
        call.health_checked(attempt, result, is_late=result is _LATE)


def _take_pause(call: Call, pause: Pause) -> bool:
    call.shorten(pause).block()
    return True


async def _take_pause_async(call: Call, pause: Pause) -> bool:
    await call.shorten(pause).wait()
    return True


def _try(call: Call, function: Callable[[], Any]) -> float | None:
    with call.attempt(blocks_a_thread=True) as attempt:
        try:
            admit(call, attempt)
        except Refused as refused:
            return call.refused(refused)
        try:
            value = _invoke(call, attempt, function, call.close)
        except Exception as error:
            return call.raised(attempt, error)
        if value is _LATE:
            return call.timed_out(attempt)
        if inspect.iscoroutine(value):
            value.close()
            raise ConfigError(
                "a plain function returned a coroutine, which would run unprotected; "
                "protect an async def"
            )
        if (delay := call.returned(attempt, value)) is None:
            call.hand_over(attempt, value)
        else:
            call.make_way(value)
        return delay


async def _try_async(call: Call, function: Callable[[], Awaitable[Any]]) -> float | None:
    with call.attempt(blocks_a_thread=False) as attempt:
        try:
            await admit_async(call, attempt)
        except Refused as refused:
            return call.refused(refused)
        try:
            value = await _invoke_async(call, function)
        except Exception as error:
            return call.raised(attempt, error)
        if value is _LATE:
            return call.timed_out(attempt)
        if (delay := call.returned(attempt, value)) is None:
            call.hand_over(attempt, value)
        else:
            await call.make_way_async(value)
        return delay


def _invoke(
    call: Call, attempt: Attempt, function: Callable[[], Any], close: Callable[[Any], None]
) -> Any:
    if call.settings.isolation != "thread":
        return function()

    def ended_late(future: Future[Any]) -> None:
        try:
            if future.exception() is None:
                close(future.result())
        finally:
            attempt.permit.release()

    future = call.binding.pool.submit(function)
    attempt.kept = True  # if its caller leaves, it holds the slot until it really ends
    try:
        if wait([future], call.time_left()).done:
            attempt.kept = False
            return future.result()
        call.record_lateness(attempt)  # now, or an end just after this would count as abandoned
        return _LATE
    finally:
        if attempt.kept:
            future.add_done_callback(ended_late)


async def _invoke_async(call: Call, function: Callable[[], Awaitable[Any]]) -> Any:
    if (left := call.time_left()) is None:
        return await function()
    with anyio.move_on_after(left):
        return await function()
    return _LATE


def _check_health(call: Call) -> object:
    assert call.settings.health_check
    token = checking.set(call.binding)
    try:
        return call.settings.health_check()
    except Exception as error:
        return error
    finally:
        checking.reset(token)


async def _check_health_async(call: Call) -> object:
    check: Any = call.settings.health_check
    token = checking.set(call.binding)
    try:
        if is_async(check):
            return await check()
        result = await anyio.to_thread.run_sync(check, abandon_on_cancel=True)
        # As from `lambda: client.get("/healthz")`.
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        return error
    finally:
        checking.reset(token)
