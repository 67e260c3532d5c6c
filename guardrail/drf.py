"""A throttle for Django REST framework, which counts in a named limit of the project's guard."""

from typing import Any

from rest_framework.throttling import BaseThrottle

from guardrail._adapter.escaped import response_to
from guardrail._adapter.exchange import current
from guardrail._adapter.handlers import client_address
from guardrail._core.refusal import LimitRefused
from guardrail.django import get_guard

__all__ = ["Throttle"]


class Throttle(BaseThrottle):  # type: ignore[misc, unused-ignore]
    """Spends the named limit that the view's `throttle_scope` names, by user, or else by address.

    A view without a scope is not limited, unless a subclass sets `scope`. The 429 is REST
    framework's own, or the limit's `fallback`.
    """

    scope: str | None = None
    _retry_after: float | None = None

    def get_key(self, request: Any, view: Any) -> object:
        """Returns who is counted. None means the limit's `per`, or else the client's address."""
        user = request.user
        return user.pk if user is not None and user.is_authenticated else None

    def get_plan(self, request: Any, view: Any) -> object:
        """Returns the request's plan. None means the limit's own."""
        return None

    def allow_request(self, request: Any, view: Any) -> bool:
        if not (scope := self.scope or getattr(view, "throttle_scope", None)):
            return True
        if (key := self.get_key(request, view)) is None and current.get() is None:
            key = client_address(request)  # a test has called the view itself
        try:
            get_guard().limit(scope).spend(key, plan=self.get_plan(request, view))
        except LimitRefused as refused:
            if refused._fallback or not (response := response_to(refused, request, request.method)):
                raise
            view.headers.update(x for x in response.headers if not x[0].lower().startswith(_BODY))
            self._retry_after = refused.retry_after
            return False
        return True

    def wait(self) -> float | None:
        return self._retry_after


_BODY = "content-", "vary"  # the headers that describe the guard's own body
