"""Apps that respond with what the reader says of their request."""

import asyncio
import ctypes
import json
import os
import time
from urllib.parse import parse_qsl

from guardrail import Guard, Guardrail, WSGIGuardrail
from guardrail.asgi._waits import AsgiWaitReader
from guardrail.wsgi._waits import WsgiWaitReader

guard = Guard(adaptive="ADAPTIVE" in os.environ, request_start_header=os.environ.get("STAMP"))
asgi_waits, wsgi_waits = AsgiWaitReader(guard._runtime), WsgiWaitReader(guard._runtime)
notes = {}


def respond(reader, request, query):
    """`sent` is the client's monotonic time. `hold` keeps the worker while that file exists."""
    reading = {}
    if "unseen" not in query:
        signal, wait = reader.read(request)
        reading = {"signal": signal, **(wait._asdict() if wait else {})}
        reading["true"] = time.monotonic() - float(query.get("sent", 0))
        reading["has_left"] = reader.has_left(request)
    if name := query.get("note"):
        notes[name] = reading
    if path := query.get("hold"):
        open(path, "x").close()
        while os.path.exists(path):
            block(0.005)
    block(float(query.get("work", 0)))
    return json.dumps(notes if "notes" in query else reading).encode() + b"\n"


def block(seconds):
    """Like `time.sleep`, which gevent would replace."""
    ctypes.CDLL(None).usleep(int(seconds * 1e6))


async def _asgi(scope, receive, send):
    if scope["type"] != "http":
        return
    query = dict(parse_qsl(scope["query_string"].decode(), keep_blank_values=True))
    if "outer" in query:
        await asyncio.sleep(float(query["outer"]))
    body = respond(asgi_waits, (scope, receive), query)
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _wsgi(environ, start_response):
    query = dict(parse_qsl(environ["QUERY_STRING"], keep_blank_values=True))
    body = respond(wsgi_waits, environ, query)
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


asgi, wsgi = Guardrail(_asgi, guard=guard), WSGIGuardrail(_wsgi, guard=guard)
