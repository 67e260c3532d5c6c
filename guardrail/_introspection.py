"""The one place that looks at its caller: its stack frames, closures and event loop.

It serves what no server or framework offers in any other way: who is building a middleware, which
sockets a gunicorn worker serves, and what a wrapper function wraps. Nothing here raises, and an
empty result costs a caller a name or a signal, never a limit.
"""

import asyncio
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType
from typing import Any

import anyio

# Django marks a plain function as async. Before 3.12, only asyncio's own test sees the mark.
_is_coroutine_function = (inspect if sys.version_info >= (3, 12) else asyncio).iscoroutinefunction
_TEST_RUNNERS, _PROCESS_POOLS = ("_pytest", "unittest", "doctest"), ("multiprocessing", "billiard")


def calling_functions(depth: int) -> list[str]:
    """The names of the nearest `depth` functions outside guardrail that led to this call."""
    return [frame.f_code.co_name for frame in islice(_outside_frames(), depth)]


def calling_module() -> str:
    """The name of the nearest module outside guardrail that led to this call."""
    return next((str(frame.f_globals.get("__name__")) for frame in _outside_frames()), "")


def calling_file() -> str:
    """The path of that module's source."""
    return next((frame.f_code.co_filename for frame in _outside_frames()), "")


def calling_instance(kind: type) -> Any:
    """The nearest object of that class with a method on the stack, or None."""
    for frame in _outside_frames():
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and issubclass(type(found := frame.f_locals.get("self")), kind):
            return found
    return None


def variables_of_caller(module: str, function: str) -> dict[str, Any]:
    """The local variables of that function, if it has led to this call."""
    for frame in _outside_frames():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function):
            return dict(frame.f_locals)
    return {}


def is_called_by_a_generator() -> bool:
    """Returns whether the calling `with` block is in a generator, other than a context manager."""
    for frame in _outside_frames():
        if not (_is_contextlib(frame) or (_is_contextlib(frame.f_back) and _is_generator(frame))):
            return _is_generator(frame)
    return False


def _is_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == "contextlib"


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def closure_variables(function: object) -> dict[str, Any]:
    """The variables that a function closes over, without those that are not yet assigned."""
    variables = {}
    if isinstance(function, FunctionType) and function.__closure__:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            with suppress(ValueError):
                variables[name] = cell.cell_contents
    return variables


def _outside_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith("guardrail."):
            yield frame
        frame = frame.f_back


def is_on_an_event_loop() -> bool:
    trio = sys.modules.get("trio")
    for find in (asyncio.get_running_loop, *([trio.lowlevel.current_task] if trio else ())):
        try:
            find()
        except RuntimeError:
            continue
        return True
    return False


def is_in_gevent() -> bool:
    """Returns whether this runs in one of gevent's greenlets, with or without its patches."""
    gevent = sys.modules.get("gevent")
    return gevent is not None and isinstance(gevent.getcurrent(), gevent.Greenlet)


def is_async(function: object) -> bool:
    """Returns whether calling it gives a coroutine."""
    candidates = (function, type(function).__call__) if callable(function) else ()
    return any(map(_is_coroutine_function, candidates))


def is_waiting_in(task: anyio.TaskInfo, module: str) -> bool:
    """Returns whether a task is suspended inside one of that module's coroutines."""
    awaited: Any = task.coro
    while frame := getattr(awaited, "cr_frame", None):
        if frame.f_globals.get("__name__") == module:
            return True
        awaited = awaited.cr_await
    return False


def is_running_tests() -> bool:
    """Returns whether this process runs a test, and is not just a child that a test has started."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _TEST_RUNNERS or package in _PROCESS_POOLS:
            return package in _TEST_RUNNERS
        frame = frame.f_back
    return False
