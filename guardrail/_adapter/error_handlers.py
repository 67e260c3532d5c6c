"""Frameworks turn an exception into a 500 before the guard sees it, so they get error handlers."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

from guardrail._adapter.escaped import RefusedMiddleware, response_to
from guardrail._adapter.exchange import current
from guardrail._core.refusal import Refused, refused_in
from guardrail._deadline.timed_out import timed_out_in, timeout_classes


def add_refusal_handlers(apps: Iterable[Any]) -> None:
    """Makes them respond to `Refused` and a dependency's time-out. An app's own handler wins."""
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
    """None unless the error is a refusal, or a dependency's time-out."""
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
    of_the_app = app.error_handler_spec[None][None]
    for by_status in list(app.error_handler_spec.values()):
        handlers = by_status[None]
        if handlers is of_the_app or Exception in handlers:  # a blueprint's catch-all comes first
            own = _error_handler(framework, app, handlers)
            for kind in ExceptionGroup, Refused, *timeout_classes():
                handlers.setdefault(kind, own)


def _error_handler(framework: Any, app: Any, handlers: dict[type, Any]) -> Any:
    """Returns a handler that takes only guardrail's errors, and passes others to the next."""

    def next_for(error: Exception, among: dict[type, Any], but: object = None) -> Any:
        found = (among.get(kind) for kind in type(error).__mro__ if kind is not but)
        return next((x for x in found if x and getattr(x, "__module__", "") != __name__), None)

    def choose(error: Exception) -> tuple[Any, Any]:
        """Returns a response, or else the app's handler. Only a catch-all is passed over."""
        of_the_app = app.error_handler_spec[None][None]
        specific = next_for(error, handlers, Exception) or next_for(error, of_the_app, Exception)
        request = framework.request
        if not specific and (response := response_to(error, request, request.method)):
            return (response.body, response.status, list(response.headers)), None
        is_ours = timed_out_in(error) or refused_in(error)
        if not (handler := specific if is_ours else next_for(error, handlers)):
            raise error
        return None, handler

    def handle(error: Exception) -> Any:
        response, handler = choose(error)
        return response or app.ensure_sync(handler)(error)

    async def handle_async(error: Exception) -> Any:
        response, handler = choose(error)
        return response or await app.ensure_async(handler)(error)

    return handle if framework.__name__ == "flask" else handle_async
