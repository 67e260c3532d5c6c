"""WebSockets under rules, and beside them."""

from starlette.applications import Starlette
from starlette.routing import WebSocketRoute

from guardrail import Cap, Guardrail, RateLimit, Rule


async def echo(socket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)


async def metered(socket):
    messages = app.guard.limit("messages")
    await messages.aspend()
    await socket.accept()
    async for text in socket.iter_text():
        await messages.aspend()
        await socket.send_text(text)


once = RateLimit("1/minute", per="client")
routes = [WebSocketRoute(path, echo) for path in ("/live", "/rated", "/free")]
app = Guardrail(
    Starlette(routes=[*routes, WebSocketRoute("/metered", metered)]),
    limits={"messages": RateLimit("2/minute")},
    rate_limit=once,
    max_concurrency=1,
    rules={
        "WEBSOCKET /live": Rule(max_concurrency=Cap(2, per="client")),
        "WEBSOCKET /rated": Rule(rate_limit=once),
        "/free": Rule(rate_limit=once),
    },
)
