"""`Guardrail`, the ASGI middleware."""

from typing import Any

from pydantic import Field

from guardrail._adapter.asgi import App, Receive, Scope, Send, header, send_response
from guardrail._adapter.exchange import reset_current, set_current
from guardrail._config.signatures import takes
from guardrail._core.counters import FAILURE
from guardrail._core.pools import ServerPool
from guardrail._core.refusal import Refusal
from guardrail._core.route import Route
from guardrail._core.threads import in_thread
from guardrail._middleware import Address, Middleware, is_same_path, may_be_same_path
from guardrail._routing.frameworks.litestar import LitestarTable
from guardrail._routing.frameworks.starlette import mount_path
from guardrail._routing.pattern import WEBSOCKET
from guardrail._rules.settings import Settings
from guardrail._runtime.live_rules import GuardedApp
from guardrail._runtime.serving import serving
from guardrail._runtime.sharing import next_label
from guardrail._shared.discovery import Server
from guardrail.asgi._exchange import Exchange
from guardrail.asgi._litestar import app_being_built, serve_before_routing
from guardrail.asgi._tasks import run_after_waits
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
    _waits: AsgiWaitReader

    @takes(_Arguments)
    def __init__(self, app: App, *, guard: Guard | None = None, **options: Any) -> None:
        self._label: str | None = None  # for a guard that has none; see `Sharing.join`
        self._settled_version, self._has_a_server, self._goes_by_path = -1, False, False
        super().__init__(app, guard, options)
        if self._is_per_handler and (litestar := app_being_built()):
            self._label = litestar.state.setdefault("guardrail_label", next_label(None))
            if self._runtime.settings.metrics_path:
                serve_before_routing(litestar, self._is_for_metrics, self._serve_metrics)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        guarded, route, is_http = self._guarded, None, scope["type"] == "http"
        if (
            guarded is not None
            and guarded.version == self._settled_version
            and is_http
            and (
                self._has_a_server
                or (serving.noted is self._reference and scope.get("server") == self._not_a_server)
            )
        ):
            method, path = scope["method"], scope["path"]
            target = method, path, None, scope.get("root_path") or "", ""
            route = guarded.router.latest.get(target) or guarded.router.find(*target)
        if route is not None:
            exchange = Exchange(route, method, path, scope, receive, send, self._waits)
        elif opened := await self._open(scope, receive, send):
            exchange = opened
        else:
            return

        permit, token = exchange.permit, set_current(exchange)
        try:
            step = permit.admit()
            if step is None and is_http and not permit.route.options.may_cancel:
                await self.app(scope, exchange.receive, exchange.send)
            elif isinstance(step, Refusal):
                await exchange.refuse(step)
                return
            else:
                await run_after_waits(self.app, exchange, step)
            if exchange.is_special:
                await exchange.end_response()
            if permit.outcome is None:
                permit.record(FAILURE)  # the server will respond with a 500
                if exchange.is_cut:
                    await exchange.end_cut_stream()
                else:
                    await exchange.replace_error()
        except Exception as error:
            if refusal := exchange.pass_on(error):
                sending = exchange.refuse(refusal)
                exchange.close()  # discarding the request's body needs no slot
                await sending
            elif exchange.is_cut:
                await exchange.end_cut_stream()
            else:
                permit.record(FAILURE)
                if not await exchange.replace_error(error):
                    raise
        finally:
            exchange.close()
            reset_current(token)

    async def _open(self, scope: Scope, receive: Receive, send: Send) -> Exchange | None:
        """Does all that may precede admission. Returns None if it has served the request itself."""
        is_http = scope["type"] == "http"
        if self._failed or not (is_http or scope["type"] == "websocket"):
            self._label = "root" if scope["type"] == "lifespan" else self._label
            await (self._failed or self.app)(scope, receive, send)
            return None
        version = self._guarded.version if self._guarded else -1
        if (guarded := self._guarded) is None or self._runtime.server is None:
            guarded = self._get_ready((scope, receive), scope.get("server"))
        runtime = self._runtime
        if runtime.metrics_path:
            if not self._is_per_handler and self._is_for_metrics(scope):
                await self._serve_metrics(scope, send)
                return None
        elif self._goes_by_path and (runtime.server or runtime.is_resting):
            # Until something changes, a request needs only its route.
            self._has_a_server, self._settled_version = runtime.server is not None, version
        method, path = scope["method"] if is_http else WEBSOCKET, scope["path"]
        if (route := self._find_route(guarded, scope, method)) is None:
            await self.app(scope, receive, send)
            return None
        kind = Exchange if is_http else WebSocketExchange
        return kind(route, method, path, scope, receive, send, self._waits)

    def _find_route(self, guarded: GuardedApp, scope: Scope, method: str) -> Route | None:
        table, names = guarded.table, self._runtime.route_names
        path, root = scope["path"], scope.get("root_path") or ""
        if self._is_per_handler and isinstance(table, LitestarTable):
            path, root = table.path_before_routing(scope), ""
        name = names.of(scope) if names and method != WEBSOCKET else None
        host = (table.reads_host and header(scope, "host")) or ""
        return guarded.router.find(method, path, name, root, host)

    def _is_for_metrics(self, scope: Scope) -> bool:
        wanted = self._runtime.metrics_path or ""
        if scope["type"] != "http" or not may_be_same_path(scope["path"], wanted):
            return False
        table = (self._guarded or self._get_ready((scope, None), scope.get("server"))).table
        own_path = table.resolve("GET", scope["path"], scope.get("root_path") or "").paths[0]
        return is_same_path(own_path, wanted)

    async def _serve_metrics(self, scope: Scope, send: Send) -> None:
        await send_response(scope, send, await in_thread(self._metrics))

    def _adopt(self, guard: Guard) -> None:
        super()._adopt(guard)
        self._waits, self._reference = AsgiWaitReader(self._runtime), self._runtime.reference

    def _address(self, request: tuple[Scope, Receive]) -> Address:
        address = request[0].get("server")
        host, port = address if isinstance(address, tuple | list) and address[1:] else ("", None)
        return host, port, False

    def _first_request(self, request: tuple[Scope, Receive]) -> GuardedApp:
        litestar = request[0].get("litestar_app", request[0].get("app"))  # the latter before 2.15
        self._share_one_guard(litestar)
        apps = [litestar] if self._is_per_handler else [self.app, request[0].get("app")]
        guarded = self._read_routes(*apps)
        needs_more = self._is_per_handler or self._runtime.route_names or guarded.table.reads_host
        self._goes_by_path = not needs_more
        return guarded

    def _join(self, server: Server, request: tuple[Scope, Receive]) -> None:
        assert self._guarded
        # Sub-apps are built on demand, in any order, so something else must tell them apart.
        mount = mount_path(request[0].get("router"), request[0].get("app"))
        label = self._label or (f"at {mount}" if mount else f"routes {self._guarded.table.names()}")
        self._runtime.watchdog.watch_running_loop()
        self._runtime.pool = ServerPool(has_a_loop=True)
        self._runtime.sharing.join(server, label, lambda: self._waits.read(request)[0])

    def _share_one_guard(self, litestar: Any) -> None:
        """Adopts the app's first guard, as Litestar builds its middleware for every handler."""
        if litestar and self._is_per_handler and self._owns_guard:
            guards = litestar.state.setdefault("guardrail", [])
            guards.append((self._options, self.guard))
            self._adopt(next(guard for options, guard in guards if options == self._options))
