"""`Guardrail`, the ASGI middleware."""

import inspect
from collections.abc import Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup
from pydantic import Field

from guardrail._adapter.asgi import App, Receive, Scope, Send, send_reply
from guardrail._adapter.middleware import Joining, Mount, takes_arguments
from guardrail._adapter.waiting import in_thread, pause_task
from guardrail._admission.marks import CALLS
from guardrail._admission.refusal import Refusal, refused_in
from guardrail._admission.steps import Ask, Block, Pause, Step
from guardrail._config.errors import ConfigError
from guardrail._config.settings import Settings
from guardrail._config.signatures import takes
from guardrail._routing.tables import mount_path
from guardrail._runtime.runtime import Door
from guardrail._state.counters import FAILURE
from guardrail._state.discovery import asgi_server
from guardrail.asgi._deadline import Deadline
from guardrail.asgi._exchange import Exchange
from guardrail.asgi._read_ahead import Listener
from guardrail.asgi._waits import WaitReader
from guardrail.guard import Guard


class _Arguments(Settings):
    """The signature of `Guardrail`, for type checkers."""

    app: App = Field(kw_only=False)
    guard: Guard | None = None


class Guardrail(Mount):
    """Guards an ASGI app: `app.add_middleware(Guardrail)`, or `app = Guardrail(app)`.

    It takes `guard=`, or the arguments of `Guard`. Lifespan and WebSockets pass through.
    """

    @takes(_Arguments)
    def __init__(self, app: App, *, guard: Guard | None = None, **options: Any) -> None:
        self._is_root = False
        self._not_a_server: object = ()
        super().__init__(app, guard, options)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        app = self.app
        if scope["type"] != "http":
            self._is_root |= scope["type"] == "lifespan"
            await app(scope, receive, send)
            return
        door, path = self._door, scope["path"]
        if door is None or not door.is_plain or scope.get("root_path"):
            door = (self._membership.server and door) or self._arrive(scope, receive)
            root = self._table.root_path or scope.get("root_path")
            if root and not self._is_per_handler:
                path = self._table.under(root, path)
            if self._gate.is_scrape(path):
                await send_reply(scope, send, await in_thread(self._metrics))
                return
        if (route := door.router.find(scope["method"], path)) is None:
            await app(scope, receive, send)
            return

        exchange = Exchange()
        exchange.begin(route)
        exchange.scope = scope
        exchange.from_server = receive
        exchange.to_server = send
        exchange.waits = self._waits
        outer_calls = scope.get(CALLS, ())
        try:
            step = exchange.enter()
            if step is not None:
                if not isinstance(step, Refusal):
                    step = await _until_pause(exchange, step)
                if isinstance(step, Refusal):
                    await exchange.refuse(step)
                    return
            scope[CALLS] = outer_calls + (exchange,)  # noqa: RUF005 - three times as fast
            if step is not None or route.response_timeout is not None:
                await self._with_helpers(exchange, step, receive, send)
            else:
                await app(scope, exchange.receive, exchange.send)
            if exchange.outcome is None:
                exchange.settle(FAILURE)  # the server will answer 500
        except Exception as error:
            if not ((refused := refused_in(error)) and (refusal := exchange.pass_on(refused))):
                exchange.settle(FAILURE)
                raise
            await exchange.refuse(refusal)
        finally:
            exchange.finish()
            # The scope and the exchange point at each other, which would wait for the collector.
            if outer_calls:
                scope[CALLS] = outer_calls
            else:
                scope.pop(CALLS, None)

    async def _with_helpers(
        self, exchange: Exchange, step: Step, receive: Receive, send: Send
    ) -> None:
        """The longer way, for a request that waits or has a deadline: each needs a second task."""
        failure = None
        async with anyio.create_task_group() as tasks:
            try:
                if step is None or await _wait_for_turn(exchange, step, receive, send, tasks):
                    await self._run(exchange, send, tasks)
            except Exception as error:  # raised in here, it would be wrapped in a group
                failure = error
            tasks.cancel_scope.cancel()
        if failure:
            raise failure

    async def _run(self, exchange: Exchange, send: Send, tasks: TaskGroup) -> None:
        if not (seconds := exchange.route.response_timeout):
            await self.app(exchange.scope, exchange.receive, exchange.send)
            return
        deadline = Deadline(exchange, seconds)
        tasks.start_soon(deadline.watch, send)
        with deadline.handler:
            await self.app(exchange.scope, deadline.receive, deadline.send)

    def _check_app(self, app: Any) -> None:
        if not takes_arguments(app, 3):
            raise ConfigError(
                "Guardrail guards ASGI apps, and this is not one; for Flask or Django's WSGI "
                "handler use WSGIGuardrail"
            )

    def _adopt(self) -> None:
        super()._adopt()
        self._waits = WaitReader(self._gate, self._membership)

    def _arrive(self, scope: Scope, receive: Receive) -> Door:
        """Until a real server has been joined."""
        door = self._door
        if door and scope.get("server", ()) == self._not_a_server and self._is_prepared():
            return door
        if door is None:
            self._share_one_guard(scope.get("litestar_app"))
            door = self._open_door(self.app, scope.get("app"))
        self._prepare(lambda: self._find_server(scope, receive))
        return door

    def _find_server(self, scope: Scope, receive: Receive) -> Joining | None:
        hint = scope.get("server", ())
        if hint == self._not_a_server:
            return None
        self._not_a_server = hint  # unless one is found, there is no need to look again
        if _is_made_up(hint) or (server := asgi_server(hint)) is None:
            return None
        self._not_a_server = ()
        label = "root"
        if not self._is_root:
            # Sub-apps are built on demand, in any order, so something else must tell them apart.
            routes = sorted(route.name for route in self._table.routes)
            label = f"at {mount_path(scope.get('router'), scope.get('app'))}, routes {routes}"
        return server, label, self._waits.best(scope, receive, on_a_server=True)[0]

    def _share_one_guard(self, litestar: Any) -> None:
        """Litestar builds its middleware anew for every handler, and budgets are the app's."""
        if litestar and self._is_per_handler and self._owns_guard:
            guards = litestar.state.setdefault("guardrail", [])
            guards.append((self._options, self.guard))
            self.guard = next(guard for options, guard in guards if options == self._options)
            self._adopt()


def _is_made_up(address: Any) -> bool:
    """A server gives a socket's address. A test client gives a name, as in ("testserver", 80)."""
    if not address:
        return address is not None
    host, port = address[:2]
    return isinstance(port, int) and port > 0 and host.isalpha()


async def _until_pause(exchange: Exchange, step: Step) -> Step:
    while True:
        if isinstance(step, Ask):
            step = step.then([await _answer(each, exchange.scope) for each in step.functions])
        elif isinstance(step, Block):
            step = step.then(await in_thread(step.function))
        else:
            return step


async def _answer(function: Callable[[Any], object], scope: Scope) -> object:
    try:
        answer = function(scope)
        return await answer if inspect.isawaitable(answer) else answer
    except Exception as error:
        return error


async def _wait_for_turn(
    exchange: Exchange, step: Step, receive: Receive, send: Send, tasks: TaskGroup
) -> bool:
    """Says whether the request may run."""
    listener = Listener(receive, tasks)
    while isinstance(step, Pause):
        await pause_task(step, listener.interrupt)
        if listener.client_left:
            return False
        listener.interrupt = anyio.Event()
        step = step.then()
    listener.stop()
    if isinstance(step, Refusal):
        await exchange.refuse(step)
        return False
    exchange.from_server = listener.receive
    return True
