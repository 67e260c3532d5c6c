"""`Guardrail`, the ASGI middleware."""

from typing import Any

from pydantic import Field

from guardrail._adapter.asgi import App, Receive, Scope, Send, header, send_response
from guardrail._adapter.exchange import current
from guardrail._adapter.middleware import Address, Middleware, is_same_path
from guardrail._config.signatures import takes
from guardrail._core.counters import FAILURE
from guardrail._core.drivers import decline_pause, drive_async
from guardrail._core.refusal import Refusal
from guardrail._core.threads import in_thread
from guardrail._routing.frameworks.litestar import LitestarTable
from guardrail._routing.frameworks.starlette import mount_path
from guardrail._routing.pattern import WEBSOCKET
from guardrail._rules.settings import Settings
from guardrail._runtime.live_rules import GuardedApp
from guardrail._runtime.sharing import next_label
from guardrail._shared.discovery import Server
from guardrail.asgi._exchange import Exchange
from guardrail.asgi._litestar import app_being_built, serve_before_routing
from guardrail.asgi._tasks import run_with_tasks
from guardrail.asgi._waits import AsgiWaitReader
from guardrail.asgi._websockets import WebSocketExchange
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

    is_asgi = True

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
        if self._failed or not (is_http or scope["type"] == "websocket"):
            self._label = "root" if scope["type"] == "lifespan" else self._label
            await (self._failed or self.app)(scope, receive, send)
            return
        if (guarded := self._guarded) is None or self._runtime.server is None:
            guarded = self._get_ready((scope, receive), scope.get("server"))
        runtime, table = self._runtime, guarded.table
        path, root = scope["path"], scope.get("root_path") or ""
        if self._is_per_handler and isinstance(table, LitestarTable):
            path, root = table.path_before_routing(scope), ""
        elif runtime.metrics_path and is_http and await self._serve_metrics(scope, send):
            return
        method = scope["method"] if is_http else WEBSOCKET
        name = names.of(scope) if (names := runtime.route_names) and is_http else None
        host = (table.reads_host and header(scope, "host")) or ""
        if (route := guarded.router.find(method, path, name, root, host)) is None:
            await self.app(scope, receive, send)
            return

        kind = Exchange if is_http else WebSocketExchange
        exchange = kind(route, method, scope, receive, send, self._waits)
        permit, token = exchange.permit, current.set(exchange)
        try:
            if (step := permit.admit()) is not None:
                step = await drive_async(permit, step, decline_pause)
                if isinstance(step, Refusal):
                    await exchange.refuse(step)
                    return
            if step or route.options.response_timeout:
                await run_with_tasks(self.app, exchange, step)
            else:
                await exchange.run(self.app)
            if exchange.escaped:
                raise exchange.escaped
            if exchange.kept_back:
                await exchange.let_start_go(at_once=True)
            if permit.outcome is None:
                permit.record(FAILURE)  # the server will respond with a 500
        except Exception as error:
            if refusal := exchange.pass_on(error):
                exchange.close()  # discarding the request's body needs no slot
                await exchange.refuse(refusal)
            elif not exchange.is_cut:
                permit.record(FAILURE)
                raise
        finally:
            exchange.close()
            current.reset(token)

    async def _serve_metrics(self, scope: Scope, send: Send) -> bool:
        """Returns whether the request was for the metrics."""
        table = (self._guarded or self._get_ready((scope, None), scope.get("server"))).table
        path = table.route_path(scope.get("root_path") or "", scope["path"])
        if is_for_them := is_same_path(path, self._runtime.metrics_path or ""):
            await send_response(scope, send, await in_thread(self._metrics))
        return is_for_them

    def _adopt(self, guard: Guard) -> None:
        super()._adopt(guard)
        self._waits = AsgiWaitReader(self._runtime)

    def _address(self, request: tuple[Scope, Receive]) -> Address:
        address = request[0].get("server")
        host, port = address if isinstance(address, tuple | list) and address[1:] else ("", None)
        return host, port, False

    def _first_request(self, request: tuple[Scope, Receive]) -> GuardedApp:
        self._share_one_guard(litestar := request[0].get("litestar_app"))
        if self._is_per_handler:
            return self._read_routes(litestar)
        return self._read_routes(self.app, request[0].get("app"))

    def _join(self, server: Server, request: tuple[Scope, Receive]) -> None:
        assert self._guarded
        # Sub-apps are built on demand, in any order, so something else must tell them apart.
        mount = mount_path(request[0].get("router"), request[0].get("app"))
        label = self._label or (f"at {mount}" if mount else f"routes {self._guarded.table.names()}")
        self._runtime.watchdog.watch_running_loop()
        self._runtime.sharing.join(server, label, lambda: self._waits.read(request)[0])

    def _share_one_guard(self, litestar: Any) -> None:
        """Adopts the app's first guard, as Litestar builds its middleware for every handler."""
        if litestar and self._is_per_handler and self._owns_guard:
            guards = litestar.state.setdefault("guardrail", [])
            guards.append((self._options, self.guard))
            self._adopt(next(guard for options, guard in guards if options == self._options))
