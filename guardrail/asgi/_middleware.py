"""`Guardrail`, the ASGI middleware."""

from typing import Any

from pydantic import Field

from guardrail._adapter.asgi import App, Receive, Scope, send_response
from guardrail._adapter.escaped import pass_on
from guardrail._adapter.middleware import Middleware, is_same_path, takes_arguments
from guardrail._admission.marks import PERMITS
from guardrail._admission.permit import Permit
from guardrail._admission.refusal import Refusal
from guardrail._config.errors import ConfigError
from guardrail._config.settings import Settings
from guardrail._config.signatures import takes
from guardrail._routing.tables import mount_path
from guardrail._runtime.runtime import GuardedApp
from guardrail._state.counters import FAILURE
from guardrail._state.discovery import Server
from guardrail.asgi._exchange import Exchange
from guardrail.asgi._steps import in_thread, run_with_tasks, take_steps
from guardrail.asgi._waits import AsgiWaitReader
from guardrail.guard import Guard


class _Arguments(Settings):
    """The signature of `Guardrail`, for type checkers."""

    app: App = Field(kw_only=False)
    guard: Guard | None = None


class Guardrail(Middleware):
    """Guards an ASGI app: `app.add_middleware(Guardrail)`, or `app = Guardrail(app)`.

    It takes `guard=`, or the arguments of `Guard`. Lifespan and WebSockets pass through.
    """

    @takes(_Arguments)
    def __init__(self, app: App, *, guard: Guard | None = None, **options: Any) -> None:
        self._is_root = False
        super().__init__(app, guard, options)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            self._is_root |= scope["type"] == "lifespan"
            await self.app(scope, receive, send)
            return
        guarded, path = self._guarded, scope["path"]
        if guarded is None or self._runtime.sharing.server is None:
            guarded = self._get_ready_for(scope, receive)
        if (root := guarded.table.root_path or scope.get("root_path")) and not self._is_per_handler:
            path = guarded.table.under(root, path)
        if (scraped := self._runtime.settings.metrics_path) and is_same_path(path, scraped):
            await send_response(scope, send, await in_thread(self._metrics))
            return
        name = names.of(scope) if (names := self._runtime.route_names) else None
        if (route := guarded.router.find(scope["method"], path, name)) is None:
            await self.app(scope, receive, send)
            return

        permit = Permit(route, path)
        exchange = Exchange(permit, scope, receive, send, self._waits)
        outer_permits = scope.get(PERMITS, ())
        try:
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
            if permit.outcome is None:
                permit.record(FAILURE)  # the server will respond with a 500
        except Exception as error:
            if not (refusal := pass_on(error, permit)):
                permit.record(FAILURE)
                raise
            await exchange.refuse(refusal)
        finally:
            permit.release()
            if outer_permits:
                scope[PERMITS] = outer_permits
            else:
                scope.pop(PERMITS, None)

    def _check_app(self, app: Any) -> None:
        if not takes_arguments(app, 3):
            raise ConfigError(
                "Guardrail guards ASGI apps, and this is not one; for Flask or Django's WSGI "
                "handler use WSGIGuardrail"
            )

    def _adopt(self, guard: Guard) -> None:
        super()._adopt(guard)
        self._waits = AsgiWaitReader(self._runtime)

    def _get_ready_for(self, scope: Scope, receive: Receive) -> GuardedApp:
        if self._guarded is None:
            self._share_one_guard(scope.get("litestar_app"))
        address = scope.get("server")
        host, port = address if isinstance(address, tuple | list) and address[1:] else ("", None)
        return self._get_ready((scope, receive), (host, port, False), self.app, scope.get("app"))

    def _join(self, server: Server, request: tuple[Scope, Receive]) -> None:
        assert self._guarded
        scope, label = request[0], "root"
        if not self._is_root:
            # Sub-apps are built on demand, in any order, so something else must tell them apart.
            routes = sorted(route.name for route in self._guarded.table.routes)
            label = f"at {mount_path(scope.get('router'), scope.get('app'))}, routes {routes}"
        self._runtime.sharing.join(server, label, lambda: self._waits.read(request)[0])

    def _share_one_guard(self, litestar: Any) -> None:
        """Litestar builds its middleware anew for every handler, and budgets are the app's."""
        if litestar and self._is_per_handler and self._owns_guard:
            guards = litestar.state.setdefault("guardrail", [])
            guards.append((self._options, self.guard))
            self._adopt(next(guard for options, guard in guards if options == self._options))
