"""The base of `Guardrail` and `WSGIGuardrail`: mounting, and getting ready on the first request."""

import importlib.util
import inspect
from collections.abc import Mapping
from typing import Any

from guardrail._adapter.error_handlers import add_refusal_handlers
from guardrail._config.errors import ConfigError, shown
from guardrail._core.response import Response
from guardrail._introspection import calling_functions
from guardrail._routing.frameworks import table_of
from guardrail._routing.tables import RouteTable
from guardrail._rules.settings import Settings
from guardrail._runtime.runtime import GuardedApp, Runtime
from guardrail._runtime.serving import serving
from guardrail._shared.discovery import Server, find_server
from guardrail.guard import Guard

# The functions in which frameworks build their middleware. They tell it in no other way.
_STARLETTE, _LITESTAR = "build_middleware_stack", "build_route_middleware_stack"
_CALLERS_SEARCHED = 4
_WRAPPERS_SEARCHED = 32

Address = tuple[object, object, bool]  # the arguments of `find_server`


class Middleware:
    """An app, and the guard that it is mounted under."""

    def __init__(self, app: Any, guard: Guard | None, options: Mapping[str, Any]) -> None:
        self.app, self._options = app, options
        self._guarded: GuardedApp | None = None
        self._not_a_server: Address | None = None
        callers = calling_functions(_CALLERS_SEARCHED)
        self._is_per_handler = _LITESTAR in callers  # and so called after routing
        self._owns_guard = guard is None
        try:
            self._check_app(app)
            self._adopt(_guard(guard, options, self._is_per_handler or _STARLETTE in callers))
        except ConfigError as error:
            if _STARLETTE not in callers:
                raise
            # Starlette builds its middleware inside the first call, and uvicorn takes an
            # exception there for a lack of lifespan support, and starts anyway.
            self.error, self.__class__ = error, _FailedStartup

    def _check_app(self, app: Any) -> None:
        """Raises ConfigError for an app of the other protocol."""
        raise NotImplementedError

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
        self._check_settings(self._runtime.settings)
        self._runtime.checks[type(self)] = self._check_settings

    def _get_ready(self, request: Any, address: Address, *apps: object) -> GuardedApp:
        """Runs for each request until a server is joined, and so always under a test client."""
        runtime = self._runtime
        if self._guarded is None:
            self._check_for_a_loop()
            self._guarded = self._read_routes(apps)
        try:
            if not runtime.sharing.server and address != self._not_a_server:
                if server := find_server(*address):
                    self._join(server, request)
                else:
                    self._not_a_server = address
        except Exception as error:
            runtime.reporter.once("the guard could not join its server; serving goes on", error)
            self._not_a_server = address
        runtime.background.attempt(runtime.follow_overrides)  # there may be no thread to do so
        serving.note_request(runtime)
        runtime.background.start()
        return self._guarded

    def _read_routes(self, apps: tuple[object, ...]) -> GuardedApp:
        """It is done this late, since routes are added after the middleware."""
        try:
            guarded = self._runtime.app(table_of(*apps))
            add_refusal_handlers(guarded.table.apps)
            return guarded
        except Exception as error:
            message = "the app's routes could not be read; rules still hold"
            self._runtime.reporter.once(message, error)
            return self._runtime.app(RouteTable())

    def _check_for_a_loop(self) -> None:
        """Flask and Quart call these attributes, which are assigned after the guard is made."""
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


class _FailedStartup(Middleware):
    """Stands in for a middleware with bad settings, and stops the server through lifespan."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"guardrail: {self.error}"})
        raise ConfigError(*self.error.problems)


def is_same_path(path: str, wanted: str) -> bool:
    """Whether two paths differ at most in slashes, which make no difference to a rule either."""
    if wanted.rstrip("/").rpartition("/")[2] not in path:  # spares most requests the rest
        return False
    return [*filter(None, path.split("/"))] == [*filter(None, wanted.split("/"))]


def takes_arguments(app: Any, count: int) -> bool:
    """Whether the app can be called with that many arguments, as far as can be told."""
    try:
        inspect.signature(app, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # no signature to be had
        return True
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
