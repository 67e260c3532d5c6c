"""Uploads under a cap of one, and a route that refuses everything, for real HTTP/2 servers."""

from guardrail import Guard, Guardrail, Rule, WSGIGuardrail
from guardrail._adapter import discarding

discarding.MOST_SECONDS = 60  # or a test that is starved of CPU would count as a silent client

guard = Guard(adaptive=False, rules={"/upload": Rule(max_concurrency=1, stall_timeout="300ms")})
guard.open("/refused")


async def _asgi(scope, receive, send):
    if scope["type"] == "http":
        while (message := await receive()).get("more_body"):
            pass
        if message["type"] == "http.request":
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body"})


def _wsgi(environ, start_response):
    environ["wsgi.input"].read()
    start_response("200 OK", [])
    return [b"done"]


asgi, wsgi = Guardrail(_asgi, guard=guard), WSGIGuardrail(_wsgi, guard=guard)
