"""`GuardrailMiddleware`, which mounts the guard around the handler that loads it.

A link in Django's chain would not do. On ASGI it sees neither the socket nor the upload, its
response may still lack a cookie that an outer link adds, and a sync link above it takes a thread.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.core.handlers.wsgi import WSGIHandler

from guardrail._adapter.error_handlers import add_refusal_handlers
from guardrail._introspection import calling_instance
from guardrail.django._direct import MOUNTS, respond, respond_async
from guardrail.django._mount import AsgiAdapter, Mount, WsgiAdapter


class GuardrailMiddleware:
    """Guards a project as `settings.GUARDRAIL` says, sync or async.

    Wherever it stands in `MIDDLEWARE`, the guard acts before all middleware and sees the finished
    response.
    """

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response, self._mount = get_response, None
        if is_async := iscoroutinefunction(get_response):
            markcoroutinefunction(self)
        self._handler = handler = calling_instance(BaseHandler)
        if handler is None or handler._middleware_chain is not None:  # it is built by hand
            self._handler = None
            self._get_response = partial(respond_async if is_async else respond, get_response)
        elif isinstance(handler, ASGIHandler | WSGIHandler):
            self._mount = _mount_around(handler)
        else:  # a test client's, which has already begun its first request
            handler.get_response = partial(respond, handler.get_response)
            handler.get_response_async = partial(respond_async, handler.get_response_async)
        # Of the handler's kind, or Django would switch threads to call it.
        is_on_a_loop = isinstance(handler, ASGIHandler) or is_async
        self.process_view = self._before_view_async if is_on_a_loop else self._before_view

    def __call__(self, request: Any) -> Any:
        return self._get_response(request)

    def _before_view(self, request: Any, *view: object) -> None:
        if self._handler:  # only now, so that it comes after every other middleware's
            add_refusal_handlers([self._handler])
            self._handler = None
        (self._mount or MOUNTS[hasattr(request, "scope")]).seen.note(request)

    async def _before_view_async(self, request: Any, *view: object) -> None:
        self._before_view(request)


def _mount_around(handler: Any) -> Mount:
    """Makes calls of this one handler go through the guard. Only its class can do that."""
    base = type(handler)

    def wsgi(environ: Any, start_response: Any) -> Any:
        return base.__call__(handler, environ, start_response)

    async def asgi(scope: Any, receive: Any, send: Any) -> None:
        await base.__call__(handler, scope, receive, send)

    def guarded_wsgi(self: object, environ: Any, start_response: Any) -> Any:
        return mount.app_for(environ)(environ, start_response)

    async def guarded_asgi(self: object, scope: Any, receive: Any, send: Any) -> None:
        await mount.app_for(scope)(scope, receive, send)

    is_asgi = isinstance(handler, ASGIHandler)
    mount = Mount(AsgiAdapter, asgi) if is_asgi else Mount(WsgiAdapter, wsgi)
    mount.app_for({})  # bad settings stop the server now
    sender = handler.__class__  # of Django's signals, which receivers may go by
    members = {
        "__call__": guarded_asgi if is_asgi else guarded_wsgi,
        "__class__": property(lambda self: sender),
    }
    object.__dict__["__class__"].__set__(handler, type(base.__name__, (base,), members))
    return mount
