"""A middleware for Django where no guard is mounted. `GuardrailMiddleware` does this too."""

from typing import Any

from django.utils.deprecation import MiddlewareMixin  # type: ignore[import-untyped, unused-ignore]

from guardrail._adapter.error_handlers import django_response_to


class RefusedMiddleware(MiddlewareMixin):  # type: ignore[misc, unused-ignore]
    """Answers `Refused` with a 503. Add it to `MIDDLEWARE`, under WSGI or ASGI."""

    def process_exception(self, request: Any, exception: Exception) -> Any:
        return django_response_to(request, exception)
