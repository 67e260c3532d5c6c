"""The apps of the Redis benchmark. LIMITER in the environment picks what protects them."""

import os

import flask_limiter
import slowapi
from fastapi import FastAPI, Request
from flask import Flask
from slowapi.util import get_remote_address

from guardrail import Cap, Guardrail, RateLimit, WSGIGuardrail

LIMITER, URL, RATE = os.environ["LIMITER"], os.environ["REDIS_URL"], "1000000000/minute"
IN_REDIS = {"name": "bench", "redis": URL}
OPTIONS = {
    "guardrail, no Redis": {"rate_limit": RateLimit(RATE, per="client")},
    "guardrail": {"rate_limit": RateLimit(RATE, per="client"), **IN_REDIS},
    "guardrail, adaptive=False": {
        "rate_limit": RateLimit(RATE, per="client"),
        "adaptive": False,
        **IN_REDIS,
    },
    "guardrail, over its limit": {"rate_limit": RateLimit("1/hour", per="client"), **IN_REDIS},
    "guardrail, a cluster cap": {"max_concurrency": Cap(1000, scope="cluster"), **IN_REDIS},
}.get(LIMITER)

asgi, wsgi = FastAPI(), Flask(__name__)


async def empty(request: Request):
    return None


if LIMITER == "slowapi":
    asgi.state.limiter = slowapi.Limiter(get_remote_address, storage_uri=URL)
    empty = asgi.state.limiter.limit(RATE)(empty)
if LIMITER == "Flask-Limiter":
    address = flask_limiter.util.get_remote_address
    limiter = flask_limiter.Limiter(address, app=wsgi, default_limits=[RATE], storage_uri=URL)

asgi.get("/empty")(empty)
wsgi.add_url_rule("/empty", "empty", lambda: "")
if OPTIONS:
    asgi.add_middleware(Guardrail, **OPTIONS)
    wsgi.wsgi_app = WSGIGuardrail(wsgi.wsgi_app, **OPTIONS)
