"""The path of one request stays short enough to read."""

import asyncio
import sys
from pathlib import Path

import guardrail
from guardrail import Breaker, Guardrail, RateLimit
from guardrail._state.discovery import ListeningSocket, Server

PACKAGE = str(Path(guardrail.__file__).parent)


def test_a_cap_a_breaker_and_a_rate_take_at_most_40_calls_in_15_files(join):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def ignore(message): ...

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            files.append(frame.f_code.co_filename)

    async def request():
        await guarded({"type": "http", "method": "GET", "path": "/"}, None, ignore)

    rate, files = RateLimit("100/second", per="all"), []
    guarded = Guardrail(app, max_concurrency=9, breaker=Breaker(), rate_limit=rate)
    runtime = guarded.guard._runtime
    runtime.clock = float  # it stands still, and is not among the calls
    runtime.sharing.server = Server(ListeningSocket("127.0.0.1", 8000, 1))
    runtime.background.start = lambda: None
    runtime.use(join(), None)
    for _ in range(20):  # a route is watched more closely until its latency is known
        asyncio.run(request())
    sys.setprofile(note)
    try:
        asyncio.run(request())
    finally:
        sys.setprofile(None)
    assert 20 < len(files) <= 40 and len(set(files)) <= 15
