"""Apps for real servers. Each answers with its process's id."""

import os

from guardrail import Guard, Guardrail, RateLimit, Rule, WSGIGuardrail

guard = Guard(
    name=os.environ.get("NAME", "shop"),
    redis=os.environ.get("REDIS_URL"),
    adaptive=False,
    trusted_proxies="127.0.0.1",
    rules={
        "/five": Rule(rate_limit=RateLimit("5/minute", per="header:X-API-Key")),
        "/fifty": Rule(rate_limit=RateLimit("50/hour", per="all")),
    },
)


def _wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/open":
        guard.open("/closed", everywhere=True)
    start_response("200 OK", [])
    return [b"%d" % os.getpid()]


async def _asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"%d" % os.getpid()})


wsgi, asgi = WSGIGuardrail(_wsgi, guard=guard), Guardrail(_asgi, guard=guard)
