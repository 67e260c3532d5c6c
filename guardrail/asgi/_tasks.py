"""The longer way for an ASGI request. A pause, a time limit and a watch each need a task."""

from contextlib import nullcontext
from functools import partial

import anyio
from anyio.abc import TaskGroup

from guardrail._adapter.asgi import App, Receive, Send
from guardrail._core.drivers import drive_async
from guardrail._core.refusal import Refusal
from guardrail._core.waits import Pause, Wait
from guardrail.asgi._disconnect import DisconnectWatch
from guardrail.asgi._exchange import Exchange
from guardrail.asgi._read_ahead import ReadAhead
from guardrail.asgi._response_timeout import ResponseTimeout


async def run_after_waits(app: App, exchange: Exchange, first: Wait | None) -> None:
    """Takes a request through its waits, and then runs or refuses it."""
    step = await drive_async(exchange.permit, first, _take_if_brief)
    if isinstance(step, Refusal):
        await exchange.refuse(step)
    elif step or exchange.permit.route.options.may_cancel:
        await _run_with_tasks(app, exchange, step)
    else:
        await exchange.run(app)


async def _take_if_brief(pause: Pause) -> bool:
    """Spares a worker that sheds a flood the cost of watching each client."""
    if pause.is_brief:
        await pause.wait()
    return pause.is_brief


async def _run_with_tasks(app: App, exchange: Exchange, pause: Pause | None) -> None:
    """Takes the request through its pause, if it has one, and runs or refuses it."""
    failure = None
    async with anyio.create_task_group() as tasks:
        try:
            if pause is None or await _wait_for_turn(exchange, pause, tasks):
                await _run(app, exchange, tasks)
        except Exception as error:  # raised in here, it would be wrapped in a group
            failure = error
        tasks.cancel_scope.cancel()
    if failure:
        raise failure


async def _wait_for_turn(exchange: Exchange, first: Pause, tasks: TaskGroup) -> bool:
    """Returns whether the request may run. One whose client leaves is dropped."""
    reader = ReadAhead(exchange.from_server, tasks, first.outlasts_client)

    async def take_pause(pause: Pause) -> bool:
        await pause.wait(reader.interrupt)
        exchange.permit.client_left, pause.must_end = reader.client_left, reader.is_full
        reader.interrupt = anyio.Event()
        return pause.outlasts_client or not reader.client_left

    if isinstance(step := await drive_async(exchange.permit, first, take_pause), Pause):
        return False
    reader.stop()
    exchange.from_server = reader.receive
    if step:
        await exchange.refuse(step)
    return step is None


async def _run(app: App, exchange: Exchange, tasks: TaskGroup) -> None:
    options = exchange.permit.route.options
    if not options.may_cancel or exchange.answer or exchange.raw["type"] != "http":
        await exchange.run(app)
        return
    receive: Receive = exchange.receive
    send: Send = exchange.send
    timeout = watch = None
    if options.response_timeout:
        timeout = ResponseTimeout(exchange, options.response_timeout)
        receive, send = timeout.receive, timeout.send
        tasks.start_soon(timeout.watch)
    if options.cancel_on_disconnect:
        watch = DisconnectWatch(exchange)
        send = partial(watch.send, send)
        tasks.start_soon(watch.watch)
    with timeout.handler if timeout else nullcontext(), watch.handler if watch else nullcontext():
        await app(exchange.raw, receive, send)
