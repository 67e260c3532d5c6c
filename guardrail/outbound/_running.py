"""Runs an errand in a thread or a task: the waiting and the calling, and none of the deciding."""

import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import anyio

from guardrail._adapter.waiting import pause_task, pause_thread
from guardrail._admission.refusal import Refused
from guardrail._config.dependency import DependencySettings
from guardrail._config.errors import ConfigError, Problem
from guardrail._state.counters import FAILURE
from guardrail.outbound._attempt import Attempt
from guardrail.outbound._binding import checking
from guardrail.outbound._call import Errand

_LATE = object()


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or (
        callable(function) and inspect.iscoroutinefunction(type(function).__call__)
    )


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


def run(errand: Errand, function: Callable[[], Any]) -> Any:
    while (delay := _try(errand, function)) is not None:
        time.sleep(delay)
    return errand.result()


async def run_async(errand: Errand, function: Callable[[], Awaitable[Any]]) -> Any:
    while (delay := await _try_async(errand, function)) is not None:
        await anyio.sleep(delay)
    return errand.result()


def admit(errand: Errand, attempt: Attempt) -> None:
    """Raises `Refused`, or returns once the attempt may run."""
    step = attempt.enter()
    while pause := errand.pause_for(step):
        pause_thread(pause, attempt.route.ledger.store)
        step = pause.then()
    if errand.needs_health_check(attempt):
        answer = _call(errand, attempt, partial(_check_health, errand), lambda late: None)
        errand.health_checked(attempt, answer is not _LATE and answer)


async def admit_async(errand: Errand, attempt: Attempt) -> None:
    step = attempt.enter()
    while pause := errand.pause_for(step):
        await pause_task(pause, anyio.Event())
        step = pause.then()
    if errand.needs_health_check(attempt):
        answer = await _call_async(errand, partial(_check_health_async, errand))
        errand.health_checked(attempt, answer is not _LATE and answer)


def _try(errand: Errand, function: Callable[[], Any]) -> float | None:
    with errand.attempt(blocks_a_thread=True) as attempt:
        try:
            admit(errand, attempt)
        except Refused as refused:
            return errand.refused(refused)
        try:
            value = _call(errand, attempt, function, errand.close)
        except Exception as error:
            return errand.raised(attempt, error)
        if value is _LATE:
            return errand.timed_out(attempt)
        if inspect.iscoroutine(value):
            value.close()
            raise ConfigError(
                "a plain function returned a coroutine, which would run unprotected; "
                "protect an async def"
            )
        if (delay := errand.returned(attempt, value)) is None:
            errand.hand_over(attempt, value)
        else:
            errand.make_way(value)
        return delay


async def _try_async(errand: Errand, function: Callable[[], Awaitable[Any]]) -> float | None:
    with errand.attempt(blocks_a_thread=False) as attempt:
        try:
            await admit_async(errand, attempt)
        except Refused as refused:
            return errand.refused(refused)
        try:
            value = await _call_async(errand, function)
        except Exception as error:
            return errand.raised(attempt, error)
        if value is _LATE:
            return errand.timed_out(attempt)
        if (delay := errand.returned(attempt, value)) is None:
            errand.hand_over(attempt, value)
        else:
            await errand.make_way_async(value)
        return delay


def _call(
    errand: Errand, attempt: Attempt, function: Callable[[], Any], close: Callable[[Any], None]
) -> Any:
    if errand.settings.isolation != "thread":
        return function()

    def ended_late(future: Future[Any]) -> None:
        try:
            if future.exception() is None:
                close(future.result())
        finally:
            attempt.finish()

    future = errand.binding.pool.submit(function)
    attempt.kept = True  # if its caller leaves, it holds the slot until it really ends
    try:
        if wait([future], errand.time_left()).done:
            attempt.kept = False
            return future.result()
        attempt.settle(FAILURE)  # now, or an end just after this would count as abandoned
        return _LATE
    finally:
        if attempt.kept:
            future.add_done_callback(ended_late)


async def _call_async(errand: Errand, function: Callable[[], Awaitable[Any]]) -> Any:
    if (left := errand.time_left()) is None:
        return await function()
    with anyio.move_on_after(left):
        return await function()
    return _LATE


def _check_health(errand: Errand) -> object:
    assert errand.settings.health_check
    token = checking.set(errand.binding)
    try:
        return errand.settings.health_check()
    except Exception as error:
        return error
    finally:
        checking.reset(token)


async def _check_health_async(errand: Errand) -> object:
    check: Any = errand.settings.health_check
    token = checking.set(errand.binding)
    try:
        if is_async(check):
            return await check()
        answer = await anyio.to_thread.run_sync(check, abandon_on_cancel=True)
        # As from `lambda: client.get("/healthz")`.
        return await answer if inspect.isawaitable(answer) else answer
    except Exception as error:
        return error
    finally:
        checking.reset(token)
