"""A dependency's own time-out, and the response to one that escapes a handler.

It has the very class that its caller expects, such as `TimeoutError`, and is known by its
message. An attribute would be lost: asyncio rebuilds a thread's `TimeoutError` from its arguments.
"""

import sys

from guardrail._config.fallback import Fallback
from guardrail._core.counters import DEADLINE
from guardrail._core.refusal import Refusal, Refusals, gateway_timeout, refused_in

_CLIENT_LIBRARIES = "httpx", "httpx2", "requests"
_OWN = Refusal(DEADLINE, 0, gateway_timeout("dependency_timeout"))


class TimedOut(str):
    """The message of a dependency's time-out."""


class CallerTimedOut(TimedOut):
    """The same, if the deadline in a request's header has caused it."""


def is_callers(error: BaseException | None) -> bool:
    return isinstance(_message(error), CallerTimedOut)


def timed_out_in(error: BaseException | None) -> BaseException | None:
    """Returns such a time-out itself, or one from a group that holds only those and refusals."""
    if not isinstance(error, BaseExceptionGroup):
        return error if isinstance(_message(error), TimedOut) else None
    others = (each for each in error.exceptions if not refused_in(each))
    found = [timed_out_in(each) for each in others]
    return None if any(each is None for each in found) else min(found, key=is_callers, default=None)


def refusal_for(timed_out: BaseException, method: str, fallback: Fallback | None = None) -> Refusal:
    """Returns what the client is told. A guarded caller takes `deadline` for no failure."""
    return Refusals(method, fallback).make(DEADLINE) if is_callers(timed_out) else _OWN


def timeout_classes() -> list[type]:
    """Returns those that a dependency may raise, in the libraries that the app has imported."""
    found = (getattr(sys.modules.get(name), "ReadTimeout", None) for name in _CLIENT_LIBRARIES)
    return [TimeoutError, *filter(None, found)]


def _message(error: BaseException | None) -> object:
    if error is None or type(error) not in timeout_classes():
        return None
    return error.args[0] if error.args else None
