"""A bare app, in both forms, that lets a test steer its guard and see each worker's view."""

import json
import os
import time

from guardrail import Guard, Guardrail, WSGIGuardrail

guard = Guard.from_file(os.environ["RULES"])


def answer(path):
    if path.startswith("/steer/"):
        getattr(guard, path.removeprefix("/steer/"))("/target")
    elif path == "/pause":
        time.sleep(0.02)  # so that another worker takes the next connection
    return 500 if path == "/fail" else 200, json.dumps(os.getpid()).encode()


def wsgi_app(environ, start_response):
    status, body = answer(environ["PATH_INFO"])
    start_response(f"{status} Whatever", [])
    return [body]


async def asgi_app(scope, receive, send):
    if scope["type"] == "http":
        status, body = answer(scope["path"])
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": body})


wsgi, asgi = WSGIGuardrail(wsgi_app, guard=guard), Guardrail(asgi_app, guard=guard)
