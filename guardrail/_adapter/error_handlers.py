"""Flask, Quart and Django turn an exception into a 500 unseen, so they get an error handler."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

from guardrail._adapter.escaped import response_to
from guardrail._admission.refusal import Refused


def add_refusal_handlers(apps: Iterable[Any]) -> None:
    """Makes them respond to `Refused` with a 503. An app's own handler comes first."""
    for app in apps:
        for name in "flask", "quart":
            framework = sys.modules.get(name)
            if framework and isinstance(app, getattr(framework, name.capitalize())):
                _add_error_handler(framework, app)
        # Where Django keeps its middleware's `process_exception` methods, in the order of asking.
        hooks = getattr(app, "_exception_middleware", None)
        if isinstance(hooks, list) and django_response_to not in hooks:
            hooks.append(django_response_to)


def django_response_to(request: Any, error: Exception) -> Any:
    """None unless the error is a refusal."""
    if (refusal := response_to(error, request, request.method)) is None:
        return None
    response = import_module("django.http").HttpResponse(
        refusal.body, status=refusal.status, headers=dict(refusal.headers)
    )
    response._has_been_logged = True  # or Django would log it as an error, and mail the admins
    return response


def _add_error_handler(framework: Any, app: Any) -> None:
    handlers = app.error_handler_spec[None][None]

    def refusal(error: Exception) -> Any:
        response = response_to(error, framework.request, framework.request.method)
        if not (response or handlers.get(Exception)):
            raise error
        return response and (response.body, response.status, list(response.headers))

    # A group with other errors in it goes where it would have gone.
    def handle(error: Exception) -> Any:
        return refusal(error) or app.ensure_sync(handlers[Exception])(error)

    async def handle_async(error: Exception) -> Any:
        return refusal(error) or await app.ensure_async(handlers[Exception])(error)

    with suppress(AssertionError):  # they take no handler after their first request
        for kind in {Refused, ExceptionGroup} - handlers.keys():
            app.register_error_handler(
                kind, handle if framework.__name__ == "flask" else handle_async
            )
