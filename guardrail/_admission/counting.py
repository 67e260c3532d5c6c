"""Counting with no lock, where the interpreter allows it.

CPython's GIL changes hands only at a call or at a loop's end. So `counter += 1` is atomic there,
and so is a test with an assignment after it. A lock would be a tenth of the default guard's cost.
"""

import sys
from collections.abc import Callable
from functools import wraps
from sysconfig import get_config_var
from typing import Any, TypeVar, cast

IS_ATOMIC = sys.implementation.name == "cpython" and not get_config_var("Py_GIL_DISABLED")

Method = TypeVar("Method", bound=Callable[..., Any])


def only_counts(method: Method) -> Method:
    """For a call's method that does no more than that. With no GIL, it takes the thread lock."""
    if IS_ATOMIC:
        return method

    @wraps(method)
    def locked(call: Any, *arguments: object) -> object:
        with call.route.thread_lock:
            return method(call, *arguments)

    return cast(Method, locked)
