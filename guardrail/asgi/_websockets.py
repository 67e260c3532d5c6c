"""A WebSocket. Under a "WEBSOCKET /path" rule it holds its slots for as long as it is open."""

import anyio

from guardrail._adapter.asgi import App, Message, Send
from guardrail._adapter.escaped import pass_on
from guardrail._adapter.marks import PERMITS
from guardrail._adapter.waiting import pause_task
from guardrail._core.counters import FAILURE
from guardrail._core.refusal import Refusal, refused_in
from guardrail._core.waits import Pause
from guardrail.asgi._exchange import Exchange
from guardrail.asgi._steps import take_steps

_DENIAL = "websocket.http.response"
_STATUS_OF = {"websocket.accept": 101, "websocket.close": 403}
_REFUSED = 4429  # a close code. Daphne cannot send the standard one, 1013


async def run_websocket(app: App, exchange: Exchange, send: Send) -> None:
    """The caller releases the permit."""
    permit, is_open = exchange.permit, False

    async def watched_send(message: Message) -> None:
        nonlocal is_open
        is_open = message["type"] in ("websocket.accept", "websocket.send")
        status = _STATUS_OF.get(message["type"]) or message.get("status")
        if status and not permit.has_responded:
            await exchange.settle(status)
            permit.record(status=status)
            permit.response_is_complete = True  # how the connection ends says nothing of the route
        await send(message)

    step = await take_steps(exchange, permit.admit(exchange))
    while isinstance(step, Pause):
        await pause_task(step, anyio.Event())
        step = await take_steps(exchange, permit.admit(exchange, step))
    try:
        if step is None:
            exchange.scope[PERMITS] = (*exchange.scope.get(PERMITS, ()), permit)
            await app(exchange.scope, exchange.from_server, watched_send)
    except Exception as error:
        if is_open and refused_in(error):
            await send({"type": "websocket.close", "code": _REFUSED})
        elif (step := pass_on(error, permit)) is None:
            permit.record(FAILURE)
            raise
    if step:
        await _refuse(exchange, step, send)


async def _refuse(exchange: Exchange, refusal: Refusal, send: Send) -> None:
    """With a real status where the server can. Otherwise the client gets a 403."""
    if _DENIAL not in (exchange.scope.get("extensions") or ()):
        await send({"type": "websocket.close", "code": _REFUSED})
        return
    response = refusal.response
    headers = response.raw_headers.copy()
    await send({"type": f"{_DENIAL}.start", "status": response.status, "headers": headers})
    await send({"type": f"{_DENIAL}.body", "body": response.body})
