"""The longer way for an ASGI request: its permit's steps, a wait in a queue, and a deadline."""

import anyio
from anyio.abc import TaskGroup

from guardrail._adapter.asgi import App
from guardrail._adapter.taking_steps import take_async
from guardrail._adapter.waiting import pause_task
from guardrail._core.refusal import Refusal
from guardrail._core.waits import Job, Pause, Step
from guardrail.asgi._deadline import Deadline
from guardrail.asgi._exchange import Exchange
from guardrail.asgi._read_ahead import ReadAhead


async def take_steps(exchange: Exchange, step: Refusal | Step | None) -> Refusal | Pause | None:
    """Takes the permit's steps until it has decided, or must pause."""
    while isinstance(step, Job):
        await take_async(step, exchange.scope)
        step = exchange.permit.admit(exchange, step)
    return step


async def run_with_tasks(app: App, exchange: Exchange, pause: Pause | None) -> None:
    """Runs a request that must first wait, or has a deadline. Each needs a second task."""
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


async def _wait_for_turn(exchange: Exchange, pause: Pause, tasks: TaskGroup) -> bool:
    """Says whether the request may run."""
    reader = ReadAhead(exchange.from_server, tasks, pause.outlasts_client)
    step: Refusal | Pause | None = pause
    while isinstance(step, Pause):
        await pause_task(step, reader.interrupt)
        if reader.client_left and not step.outlasts_client:
            return False
        exchange.permit.client_left = reader.client_left
        step.must_end = reader.is_full
        reader.interrupt = anyio.Event()
        step = await take_steps(exchange, exchange.permit.admit(exchange, step))
    reader.stop()
    exchange.from_server = reader.receive
    if step:
        await exchange.refuse(step)
    return not step


async def _run(app: App, exchange: Exchange, tasks: TaskGroup) -> None:
    settings = exchange.permit.route.settings
    if not settings.response_timeout:
        await app(exchange.scope, exchange.receive, exchange.send)
        return
    deadline = Deadline(exchange, settings.response_timeout)
    tasks.start_soon(deadline.watch)
    with deadline.handler:
        await app(exchange.scope, deadline.receive, deadline.send)
