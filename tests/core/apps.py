"""Apps for real servers: uploads, downloads, and limits by client."""

import asyncio
import os

import flask
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from guardrail import Guard, Guardrail, RateLimit, Refused, Rule, WSGIGuardrail

CHUNK = bytes(65_536)
guard = Guard(
    adaptive=False,
    trusted_proxies=os.environ.get("TRUSTED"),
    rules={
        "/capped/*": Rule(max_concurrency=2, stall_timeout="500ms"),
        "/daily": Rule(rate_limit=RateLimit("2/day", per="client")),
        "/total": Rule(rate_limit=RateLimit("2/hour", per="all", burst=2)),
        "/minutely": Rule(rate_limit=RateLimit("2/minute", per="client")),
    },
)
guard.open("/closed")


def endless():
    while True:
        yield CHUNK


async def upload(request):
    try:
        return Response(str(len(await request.body())))
    except ClientDisconnect:
        return Response()


async def download(request):
    async def chunks():
        for chunk in endless():
            yield chunk
            await asyncio.sleep(0)  # or nothing could cancel it

    return StreamingResponse(chunks())


def refuse(*request):
    raise Refused("concurrency", 1)


async def anything(request):
    return Response(str(guard.snapshot().in_flight))


routes = [
    ("/capped/upload", upload),
    ("/capped/download", download),
    ("/refused", refuse),
    ("/{name}", anything),
]
asgi = Starlette(routes=[Route(*each, methods=["GET", "POST"]) for each in routes])
asgi = Guardrail(asgi, guard=guard)

wsgi = flask.Flask(__name__)
wsgi.add_url_rule("/capped/upload", "up", lambda: str(len(flask.request.data)), methods=["POST"])
wsgi.add_url_rule("/capped/download", "down", endless)
wsgi.add_url_rule("/refused", "refused", refuse, methods=["POST"])
wsgi.add_url_rule("/<name>", "anything", lambda name: str(guard.snapshot().in_flight))
wsgi.wsgi_app = WSGIGuardrail(wsgi.wsgi_app, guard=guard)
