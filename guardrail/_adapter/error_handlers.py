"""Frameworks turn an exception into a 500 before the guard sees it, so they get error handlers."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

from guardrail._adapter.escaped import RefusedMiddleware, response_to
from guardrail._adapter.exchange import current
from guardrail._core.refusal import Refused


def add_refusal_handlers(apps: Iterable[Any]) -> None:
    """Makes them respond to `Refused` with a 503. An app's own handler comes first."""
    for app in apps:
        for name in "flask", "quart":
            framework = sys.modules.get(name)
            if framework and isinstance(app, getattr(framework, name.capitalize())):
                _add_error_handler(framework, app)
                import_module(f"{name}.signals").got_request_exception.connect(_note_error)
        # Where Django keeps its middleware's `process_exception` methods, in the order of asking.
        hooks = getattr(app, "_exception_middleware", None)
        if isinstance(hooks, list) and django_response_to not in hooks:
            hooks.append(django_response_to)
            import_module("django.core.signals").got_request_exception.connect(_note_error)
        if getattr(app, "user_middleware", None) is not None:  # Starlette
            with suppress(RuntimeError):  # it has begun to serve, as the outermost has
                app.add_middleware(RefusedMiddleware)


def django_response_to(request: Any, error: Exception) -> Any:
    """None unless the error is a refusal."""
    if (refusal := response_to(error, request, request.method)) is None:
        return None
    response = import_module("django.http").HttpResponse(
        refusal.body, status=refusal.status, headers=dict(refusal.headers)
    )
    response._has_been_logged = True  # or Django would log it as an error, and mail the admins
    return response


def _note_error(sender: object, exception: Exception | None = None, **details: object) -> None:
    """Hears of an error that no handler has taken, and of which the framework now makes a 500."""
    if exchange := current.get():
        exchange.note_error(exception)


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

    own = handle if framework.__name__ == "flask" else handle_async
    handlers.setdefault(ExceptionGroup, own)
    handlers.setdefault(Refused, own)
    for by_status in app.error_handler_spec.values():  # a blueprint's catch-all would come first
        if Exception in by_status[None]:
            by_status[None].setdefault(Refused, handlers[Refused])
