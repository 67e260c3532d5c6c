"""What both middlewares do before their first request, and whenever they are not on a server."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from guardrail._admission.refusal import Reply
from guardrail._config.errors import ConfigError, shown
from guardrail._config.settings import Settings
from guardrail._routing.tables import RouteTable, read_table
from guardrail._runtime.runtime import Door
from guardrail._runtime.serving import note_serving, serving, serving_gate
from guardrail._state.discovery import Server
from guardrail.guard import Guard

_STARLETTE, _LITESTAR = "build_middleware_stack", "build_route_middleware_stack"
_FRAMES_SEARCHED = 6
_WRAPPERS_SEARCHED = 32

Joining = tuple[Server, str, str]  # the server, the guard's label, and how waits are measured


class Mount:
    """The base of `Guardrail` and `WSGIGuardrail`."""

    def __init__(self, app: Any, guard: Guard | None, options: Mapping[str, Any]) -> None:
        self.app = app
        self._options = options
        self._door: Door | None = None
        self._table = RouteTable()
        self._prepared: object = None
        builder = _builder()
        self._is_per_handler = builder == _LITESTAR  # and so called after routing
        self._owns_guard = guard is None
        try:
            self._check_app(app)
            self.guard = _guard(guard, options, made_by_framework=bool(builder))
            self._adopt()
        except ConfigError as error:
            if builder != _STARLETTE:
                raise
            # Starlette builds its middleware inside the first call, and uvicorn takes an
            # exception there for a lack of lifespan support, and starts anyway.
            self.error, self.__class__ = error, _FailedStartup

    def _check_app(self, app: Any) -> None:
        raise NotImplementedError

    def _check_settings(self, settings: Settings) -> None:
        """Also on every reload."""
        if settings.metrics_path and not importlib.util.find_spec("prometheus_client"):
            raise ConfigError(
                "metrics_path: prometheus-client is missing; add the prometheus extra"
            )

    def _adopt(self) -> None:
        self._gate, self._membership = self.guard._gate, self.guard._membership
        self._check_settings(self._gate.settings)
        self._gate.checks[type(self)] = self._check_settings

    def _open_door(self, *apps: object) -> Door:
        """Reads the route table as late as this, since routes are added after the middleware."""
        self._check_for_a_loop()
        try:
            self._table = next((t for t in map(read_table, apps) if t.routes), RouteTable())
        except Exception as error:
            self._gate.reporter.once("the app's routes could not be read; rules still hold", error)
        self._door = self._gate.door(self._table)
        return self._door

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

    def _is_prepared(self) -> bool:
        """Whether the last `_prepare` still holds for a request from the same test client."""
        ledger = self._gate.ledger
        if ledger is self._prepared and not ledger.overrides and serving_gate() is self._gate:
            serving.visits += 1
            return True
        return False

    def _prepare(self, find_server: Callable[[], Joining | None]) -> None:
        try:
            if not self._membership.server and (found := find_server()):
                self._membership.join(*found)
            elif not self._membership.server:
                self._gate.follow_overrides()  # no thread does so under a test client
                self._gate.ledger.store.run_effects()
        except Exception as error:
            self._gate.reporter.once("the guard could not get ready; serving goes on", error)
        note_serving(self._gate, on_a_server=bool(self._membership.server))
        if self.guard._housekeeper.is_needed():
            self.guard._housekeeper.start()
        self._prepared = self._gate.ledger

    def _metrics(self) -> Reply:
        from guardrail.metrics import CONTENT_TYPE, exposition  # it needs an extra

        return Reply(200, exposition(self.guard.snapshot()), CONTENT_TYPE)


class _FailedStartup(Mount):
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"guardrail: {self.error}"})
        raise ConfigError(*self.error.problems)


def takes_arguments(app: Any, count: int) -> bool:
    try:
        inspect.signature(app, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # no signature to be had
        return True
    return True


def _guard(guard: Guard | None, options: Mapping[str, Any], made_by_framework: bool) -> Guard:
    if guard is None:
        guard = Guard.__new__(Guard)
        guard._set_up(Settings.read(options), made_by_framework=made_by_framework)
    elif not isinstance(guard, Guard):
        raise ConfigError(f"guard: {shown(guard)} is not a Guard; pass Guard(...)")
    elif options:
        raise ConfigError(f"{', '.join(options)}: cannot go beside guard=; give it to Guard(...)")
    return guard


def _builder() -> str | None:
    """The framework's function that is constructing this middleware, if it is not the user."""
    frame: Any = sys._getframe()
    for _ in range(_FRAMES_SEARCHED):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name in (_STARLETTE, _LITESTAR):
            return str(frame.f_code.co_name)
    return None
