"""Apps for real servers. Each answers with its process's id."""

import os
import time

from guardrail import Guard, Guardrail, RateLimit, Rule, WSGIGuardrail

guard = Guard(
    name=os.environ.get("NAME", "shop"),
    redis=os.environ.get("REDIS_URL"),
    adaptive=False,
    trusted_proxies="127.0.0.1",
    rules={
        "/five": Rule(rate_limit=RateLimit("5/minute", per="header:X-API-Key")),
        "/fifty": Rule(rate_limit=RateLimit("50/hour", per="all")),
        "/busy": Rule(rate_limit=RateLimit("1000/hour", per="all")),
    },
)


def _work(path):
    end = time.thread_time() + 0.02 * (path == "/busy")
    while time.thread_time() < end:
        sum(range(1000))


def _wsgi(environ, start_response):
    _work(environ["PATH_INFO"])
    if environ["PATH_INFO"] == "/open":
        guard.open("/closed", everywhere=True)
    start_response("200 OK", [])
    return [b"%d" % os.getpid()]


async def _asgi(scope, receive, send):
    if scope["type"] == "http":
        _work(scope["path"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"%d" % os.getpid()})


wsgi, asgi = WSGIGuardrail(_wsgi, guard=guard), Guardrail(_asgi, guard=guard)
