"""`Guardrail`, the ASGI middleware."""

from typing import Any

from pydantic import Field

from guardrail._adapter.asgi import App, Receive, Scope, Send, header, send_response
from guardrail._adapter.escaped import pass_on
from guardrail._adapter.marks import PERMITS
from guardrail._adapter.middleware import Middleware, is_same_path, takes_arguments
from guardrail._adapter.threads import in_thread
from guardrail._config.errors import ConfigError
from guardrail._config.signatures import takes
from guardrail._core.counters import FAILURE
from guardrail._core.current import current
from guardrail._core.permit import Permit
from guardrail._core.refusal import Refusal
from guardrail._routing.frameworks.litestar import LitestarTable
from guardrail._routing.frameworks.starlette import mount_path
from guardrail._routing.pattern import WEBSOCKET
from guardrail._rules.settings import Settings
from guardrail._runtime.runtime import GuardedApp
from guardrail._runtime.sharing import next_label
from guardrail._shadow.gate import ShadowedPermit
from guardrail._shared.discovery import Server
from guardrail.asgi._exchange import Exchange
from guardrail.asgi._litestar import app_being_built, serve_before_routing
from guardrail.asgi._steps import run_with_tasks, take_steps
from guardrail.asgi._waits import AsgiWaitReader
from guardrail.asgi._websockets import run_websocket
from guardrail.guard import Guard


class _Arguments(Settings):
    """The signature of `Guardrail`, for type checkers."""

    app: App = Field(kw_only=False)
    guard: Guard | None = None


class Guardrail(Middleware):
    """Guards an ASGI app: `app.add_middleware(Guardrail)`, or `app = Guardrail(app)`.

    It takes `guard=`, or the arguments of `Guard`. Lifespan passes through, and so do
    WebSockets that no "WEBSOCKET /path" rule names.
    """

    @takes(_Arguments)
    def __init__(self, app: App, *, guard: Guard | None = None, **options: Any) -> None:
        self._label: str | None = None  # for a guard that has none; see `Sharing.join`
        super().__init__(app, guard, options)
        if self._is_per_handler and (litestar := app_being_built()):
            self._label = litestar.state.setdefault("guardrail_label", next_label(None))
            if self._runtime.settings.metrics_path:
                serve_before_routing(litestar, self._serve_metrics)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        is_http = scope["type"] == "http"
        if not (is_http or scope["type"] == "websocket"):
            self._label = "root" if scope["type"] == "lifespan" else self._label
            await self.app(scope, receive, send)
            return
        guarded, path, root = self._guarded, scope["path"], scope.get("root_path") or ""
        if guarded is None or self._runtime.sharing.server is None:
            guarded = self._get_ready_for(scope, receive)
        table = guarded.table
        if self._is_per_handler and isinstance(table, LitestarTable):
            path, root = table.path_before_routing(scope), ""
        elif (
            self._runtime.settings.metrics_path
            and is_http
            and await self._serve_metrics(scope, send)
        ):
            return
        method = scope["method"] if is_http else WEBSOCKET
        name = names.of(scope) if (names := self._runtime.route_names) and is_http else None
        host = (table.reads_host and header(scope, "host")) or ""
        if (route := guarded.router.find(method, path, name, root, host)) is None:
            await self.app(scope, receive, send)
            return

        permit = (ShadowedPermit if route.shadow else Permit)(route, path)
        exchange = Exchange(permit, scope, receive, send, self._waits)
        outer_permits = scope.get(PERMITS, ())
        token = current.set(exchange)
        try:
            if not is_http:
                await run_websocket(self.app, exchange, send)
                return
            first = permit.admit(exchange)
            step = await take_steps(exchange, first) if first else None
            if isinstance(step, Refusal):
                await exchange.refuse(step)
                return
            scope[PERMITS] = (*outer_permits, permit)
            if step or route.settings.response_timeout:
                await run_with_tasks(self.app, exchange, step)
            else:
                await self.app(scope, exchange.receive, exchange.send)
            if exchange.escaped:
                raise exchange.escaped
            if permit.outcome is None:
                permit.record(FAILURE)  # the server will respond with a 500
        except Exception as error:
            if is_http and (refusal := pass_on(error, permit)):
                permit.release()  # discarding the request's body needs no slot
                await exchange.refuse(refusal)
            elif not (exchange.transfer and exchange.transfer.is_cut):
                permit.record(FAILURE)
                raise
        finally:
            permit.release()
            current.reset(token)
            if outer_permits:
                scope[PERMITS] = outer_permits
            else:
                scope.pop(PERMITS, None)

    async def _serve_metrics(self, scope: Scope, send: Send) -> bool:
        """Says whether the request was for them."""
        table = (self._guarded or self._get_ready_for(scope, None)).table
        path = table.route_path(scope.get("root_path") or "", scope["path"])
        if is_for_them := is_same_path(path, self._runtime.settings.metrics_path or ""):
            await send_response(scope, send, await in_thread(self._metrics))
        return is_for_them

    def _check_app(self, app: Any) -> None:
        if not takes_arguments(app, 3):
            raise ConfigError(
                "Guardrail guards ASGI apps, and this is not one; for Flask or Django's WSGI "
                "handler use WSGIGuardrail"
            )

    def _adopt(self, guard: Guard) -> None:
        super()._adopt(guard)
        self._waits = AsgiWaitReader(self._runtime)

    def _get_ready_for(self, scope: Scope, receive: Receive | None) -> GuardedApp:
        if self._guarded is None:
            self._share_one_guard(scope.get("litestar_app"))
        address = scope.get("server")
        host, port = address if isinstance(address, tuple | list) and address[1:] else ("", None)
        apps = [scope.get("litestar_app")] if self._is_per_handler else [self.app, scope.get("app")]
        return self._get_ready((scope, receive), (host, port, False), *apps)

    def _join(self, server: Server, request: tuple[Scope, Receive]) -> None:
        assert self._guarded
        # Sub-apps are built on demand, in any order, so something else must tell them apart.
        mount = mount_path(request[0].get("router"), request[0].get("app"))
        label = self._label or (f"at {mount}" if mount else f"routes {self._guarded.table.names()}")
        self._runtime.watchdog.watch_running_loop()
        self._runtime.sharing.join(server, label, lambda: self._waits.read(request)[0])

    def _share_one_guard(self, litestar: Any) -> None:
        """Litestar builds its middleware anew for every handler, and budgets are the app's."""
        if litestar and self._is_per_handler and self._owns_guard:
            guards = litestar.state.setdefault("guardrail", [])
            guards.append((self._options, self.guard))
            self._adopt(next(guard for options, guard in guards if options == self._options))
