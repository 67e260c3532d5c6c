"""A gateway to a language model. Every limit holds over all of its replicas.

REDIS_URL and PROVIDER_URL say where Redis and the provider are. `run.py` starts all of it.
"""

import os
from typing import Annotated

import httpx
from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

from guardrail import Breaker, Cap, Dependency, Guard, Guardrail, RateLimit, Rule
from guardrail.outbound.httpx import AsyncGuardedTransport

guard = Guard(
    name="gateway",
    redis=os.environ["REDIS_URL"],
    limits={"tokens": RateLimit("1000/day", window="calendar")},
    rules={
        "POST /chat": Rule(
            max_concurrency=[
                Cap(8, scope="cluster"),
                Cap(2, per="header:X-API-Key", scope="cluster"),
            ],
            max_queueing_time="30s",
            breaker=Breaker(slow_call_duration="3s", min_calls=4, window_calls=4),
            timed_until="first_chunk",
        ),
    },
)
tokens = guard.limit("tokens")
provider = httpx.AsyncClient(
    base_url=os.environ["PROVIDER_URL"],
    transport=AsyncGuardedTransport(Dependency("provider", rate_limit="40/minute")),
    timeout=60,
)

app = FastAPI()
app.add_middleware(Guardrail, guard=guard)


@app.post("/chat")
async def chat(x_api_key: Annotated[str, Header()], length: int = 10):
    # A real gateway checks the key here. One token is spent now, so that a key which has none left
    # is refused before its stream begins.
    await tokens.aspend(x_api_key)
    request = provider.build_request(
        "POST", "/complete", json={"user": x_api_key, "length": length}
    )
    completion = await provider.send(request, stream=True)
    if completion.is_error:
        await completion.aclose()
        raise HTTPException(502, "the model is not available")

    async def relay():
        sent = 0
        try:
            async for line in completion.aiter_lines():
                if line.startswith("data:"):
                    sent += 1
                    yield f"{line}\n\n"
        finally:  # also when the client leaves
            await tokens.acharge(x_api_key, cost=max(0, sent - 1))
            await completion.aclose()

    return StreamingResponse(relay(), media_type="text/event-stream")
