"""The service that the commands attach to."""

import asyncio
import os
import time
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from guardrail import Breaker, Guardrail, Rule, mark_ignored

# Markup to rich, to TOML and to HTML.
ODD_PATH = '/odd/[bold red]"\\:smile:/<img src=x onerror=alert(1)>'


async def respond(request):
    if "ignored" in request.query_params:
        mark_ignored(request)
    return PlainTextResponse("ok", int(request.query_params.get("status", 200)))


async def slow(request):
    await asyncio.sleep(0.2)
    return PlainTextResponse("ok")


async def freeze(request):
    """Blocks the worker's event loop for as long as a file exists."""
    while Path(request.query_params["while"]).exists():
        time.sleep(0.01)
    return PlainTextResponse("ok")


plain = ("/fast", "/flaky", "/healthz", "/capped/{id}", ODD_PATH)
routes = [
    *(Route(path, respond, name=path) for path in plain),
    Route("/slow", slow),
    Route("/freeze", freeze),
]
guarded = Guardrail(
    Starlette(routes=routes),
    name=os.environ.get("GUARD_NAME"),
    redis=os.environ.get("GUARD_REDIS"),
    adaptive=False,
    rules={
        "/flaky": Rule(breaker=Breaker(min_calls=4, window_calls=4, open_for="10m")),
        "/capped/{id}": Rule(max_concurrency=2),
    },
)


async def app(scope, receive, send):
    """Says which worker answered, on refusals too."""

    async def send_with_pid(message):
        if message["type"] == "http.response.start":
            headers = [*message["headers"], (b"pid", str(os.getpid()).encode())]
            message = message | {"headers": headers}
        await send(message)

    await guarded(scope, receive, send_with_pid)
