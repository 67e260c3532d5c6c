"""The base of `Guardrail` and `WSGIGuardrail`: mounting, and getting ready on the first request."""

import importlib.util
import inspect
from collections.abc import Mapping
from typing import Any, Self, cast

from guardrail._adapter.error_handlers import add_refusal_handlers
from guardrail._adapter.waits import WaitReader
from guardrail._config.errors import ConfigError, shown
from guardrail._core.response import Response
from guardrail._introspection import calling_functions, calling_module
from guardrail._routing.frameworks import table_of
from guardrail._routing.tables import FailedTable, RouteTable
from guardrail._rules.settings import Settings
from guardrail._runtime.forks import notice_fork
from guardrail._runtime.live_rules import GuardedApp
from guardrail._runtime.runtime import Runtime
from guardrail._runtime.serving import serving
from guardrail._shared.discovery import Server, find_server
from guardrail.guard import Guard

# The functions in which frameworks build their middleware. They tell it in no other way.
_STARLETTE, _LITESTAR = "build_middleware_stack", "build_route_middleware_stack"
_CALLERS_SEARCHED = 4
_WRAPPERS_SEARCHED = 32

_UNSEEN = object()
_NOT_ASGI = (
    "Guardrail guards ASGI apps, and this is not one; for Flask or Django's WSGI handler use "
    "WSGIGuardrail"
)
_NOT_WSGI = (
    "WSGIGuardrail guards WSGI apps, and this is not one; for FastAPI, Starlette or Django's ASGI "
    "handler use Guardrail"
)
NOT_FOR_DJANGO = (
    '{} wraps a whole app, and cannot be in MIDDLEWARE; use "guardrail.django.GuardrailMiddleware"'
)

Address = tuple[object, object, bool]  # the arguments of `find_server`


class FailedStartup:
    """Stands in for a middleware with bad settings, and stops the server through lifespan.

    Starlette builds its middleware inside the first call. uvicorn takes an exception there for a
    lack of lifespan support, and starts anyway.
    """

    def __init__(self, error: ConfigError) -> None:
        self._error = error

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"guardrail: {self._error}"})
        raise ConfigError(*self._error.problems)


class Middleware:
    """An app, and the guard that it is mounted under."""

    is_asgi: bool
    _waits: WaitReader[Any]
    is_for_django = False  # `GuardrailMiddleware` builds it

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        if not cls.is_asgi and _STARLETTE in calling_functions(_CALLERS_SEARCHED):
            return cast(Self, FailedStartup(ConfigError(_NOT_WSGI)))
        return super().__new__(cls)

    def __init__(self, app: Any, guard: Guard | None, options: Mapping[str, Any]) -> None:
        self.app, self._options = app, options
        self._guarded: GuardedApp | None = None
        self._failed: FailedStartup | None = None
        self._not_a_server: object = _UNSEEN  # what the last request without one said of it
        callers = calling_functions(_CALLERS_SEARCHED)
        self._is_per_handler = _LITESTAR in callers  # and so called after routing
        self._owns_guard = guard is None
        try:
            self._check_app(app)
            self._adopt(_guard(guard, options, self._is_per_handler or _STARLETTE in callers))
        except ConfigError as error:
            if _STARLETTE not in callers:
                raise
            self._failed = FailedStartup(error)

    def _check_app(self, app: Any) -> None:
        """Raises ConfigError for an app of the other protocol."""
        if not self.is_for_django and calling_module() == "django.core.handlers.base":
            raise ConfigError(NOT_FOR_DJANGO.format(type(self).__name__))
        if self.is_asgi and not _takes_arguments(app, 3):
            raise ConfigError(_NOT_ASGI)
        if not self.is_asgi and (not _takes_arguments(app, 2) or inspect.iscoroutinefunction(app)):
            raise ConfigError(_NOT_WSGI)

    def _check_settings(self, settings: Settings) -> None:
        """Raises ConfigError for what this adapter cannot do. It runs on every reload too."""
        if settings.metrics_path and not importlib.util.find_spec("prometheus_client"):
            raise ConfigError(
                "metrics_path: prometheus-client is missing; add the prometheus extra"
            )

    def _join(self, server: Server, request: Any) -> None:
        raise NotImplementedError

    def _adopt(self, guard: Guard) -> None:
        self.guard, self._runtime = guard, guard._runtime
        self._runtime.require(type(self), self._check_settings)

    def _address(self, request: Any) -> Address:
        raise NotImplementedError

    def _first_request(self, request: Any) -> GuardedApp:
        """Reads the app's routes. That is done this late, since routes follow the middleware."""
        raise NotImplementedError

    def _get_ready(self, request: Any, where: object) -> GuardedApp:
        """Runs for each request until a server is joined, and so always under a test client.

        `where` is what the request says of its server.
        """
        notice_fork()
        if (guarded := self._guarded) is None:
            self._check_for_a_loop()
            guarded = self._first_request(request)
            self._waits.site, self._guarded = id(guarded.table.app or self.app), guarded
        runtime = self._runtime
        if where != self._not_a_server and not runtime.server:
            self._look_for_a_server(request, where)
        if not runtime.is_resting:
            runtime.keep_up()
        serving.note_request(runtime)
        return guarded

    def _look_for_a_server(self, request: Any, where: object) -> None:
        try:
            if server := find_server(*self._address(request)):
                self._join(server, request)
                return
        except Exception as error:
            self._runtime.reporter.once(
                "the guard could not join its server; serving goes on", error
            )
        self._not_a_server = where

    def _table_of(self, *apps: object) -> RouteTable:
        return table_of(*apps)

    def _read_routes(self, *apps: object) -> GuardedApp:
        try:
            guarded = self._runtime.app(self._table_of(*apps))
            add_refusal_handlers(guarded.table.apps)
            return guarded
        except Exception as error:
            message = "the app's routes could not be read; rules still hold"
            self._runtime.reporter.once(message, error)
            return self._runtime.app(FailedTable())

    def _check_for_a_loop(self) -> None:
        """Raises ConfigError if Flask or Quart would call the guard, and the guard them."""
        for name in "wsgi_app", "asgi_app":
            inner = getattr(self.app, name, None)
            for _ in range(_WRAPPERS_SEARCHED):
                if inner is self:
                    raise ConfigError(
                        f"the guard and the app call each other without end; pass app.{name}, "
                        f"not app: app.{name} = {type(self).__name__}(app.{name})"
                    )
                inner = getattr(inner, "app", None)

    def _metrics(self) -> Response:
        from guardrail.metrics import CONTENT_TYPE, exposition  # it needs an extra

        return Response(200, exposition(self.guard), CONTENT_TYPE)


def may_be_same_path(path: str, wanted: str) -> bool:
    """Returns False for most paths that are not the wanted one, and does so quickly."""
    return wanted.rstrip("/").rpartition("/")[2] in path


def is_same_path(path: str, wanted: str) -> bool:
    """Returns whether two paths differ at most in slashes, which rules ignore too."""
    return may_be_same_path(path, wanted) and [*filter(None, path.split("/"))] == [
        *filter(None, wanted.split("/"))
    ]


def _takes_arguments(app: Any, count: int) -> bool:
    """Returns whether the app can be called with that many arguments, as far as can be told."""
    try:
        signature = inspect.signature(app, follow_wrapped=False)
    except (TypeError, ValueError):  # there is none, as for Sentry's, whose `__call__` is a slot
        return callable(app)
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _guard(guard: Guard | None, options: Mapping[str, Any], is_built_on_demand: bool) -> Guard:
    if guard is None and is_built_on_demand:  # in any order, so it gets its label when it joins
        settings = Settings.read(options)
        return Guard._around(Runtime(settings, settings.name or ""))
    if guard is None:
        return Guard(**options)
    if not isinstance(guard, Guard):
        raise ConfigError(f"guard: {shown(guard)} is not a Guard; pass Guard(...)")
    if options:
        raise ConfigError(f"{', '.join(options)}: cannot go beside guard=; give it to Guard(...)")
    return guard
