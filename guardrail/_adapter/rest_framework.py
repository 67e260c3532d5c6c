"""`protect` around a whole REST framework view, which learns its user only further in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import Any

from guardrail._introspection import is_async

_WAITING = "_guardrail_limits"  # on a request: those to meet once it has been authenticated


def api_view_class(view: object) -> Any:
    """Returns the `APIView` class of an `as_view()` or of a bound `dispatch`, or else None."""
    found = getattr(view, "cls", None)
    if found is None and getattr(view, "__name__", "") == "dispatch":
        found = type(getattr(getattr(view, "func", view), "__self__", None))
    return found if hasattr(found, "perform_authentication") else None


def protected_after_authentication(
    view: Callable[..., Any], block: Callable[..., AbstractContextManager[None]]
) -> Any:
    """Returns a wrapper whose limit is met when REST framework's `initial` ends."""
    if is_async(view):
        raise TypeError(
            "the user of an async API view is not known yet; put protect below api_view"
        )
    _meet_limits_in(api_view_class(view))

    @wraps(view)
    def wrapper(request: Any, *arguments: Any, **named: Any) -> Any:
        with ExitStack() as stack:
            vars(request).setdefault(_WAITING, []).append(
                lambda own: stack.enter_context(block(own, *arguments, **named))
            )
            return view(request, *arguments, **named)

    return wrapper


def _meet_limits_in(view_class: Any) -> None:
    if hasattr(original := view_class.initial, _WAITING):
        return

    @wraps(original)
    def initial(self: Any, request: Any, *arguments: Any, **named: Any) -> None:
        try:
            original(self, request, *arguments, **named)
        finally:  # a wrong password is counted too
            for meet in vars(request._request).pop(_WAITING, ()):
                meet(request)

    setattr(initial, _WAITING, True)
    view_class.initial = initial
