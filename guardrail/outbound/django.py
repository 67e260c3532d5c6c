"""Django turns an exception into a 500 before the guard sees it, so it needs a middleware."""

from typing import Any

from django.http import HttpResponse  # type: ignore[import-untyped, unused-ignore]
from django.utils.deprecation import MiddlewareMixin  # type: ignore[import-untyped, unused-ignore]

from guardrail._adapter.escaped import response_to


class RefusedMiddleware(MiddlewareMixin):  # type: ignore[misc, unused-ignore]
    """Answers `Refused` with a 503. Add it to `MIDDLEWARE`, under WSGI or ASGI."""

    def process_exception(self, request: Any, exception: Exception) -> Any:
        if (refusal := response_to(exception, request, request.method)) is None:
            return None
        response = HttpResponse(refusal.body, status=refusal.status, headers=dict(refusal.headers))
        # Django would log every 503 as an error, and mail it to the admins.
        response._has_been_logged = True
        return response
