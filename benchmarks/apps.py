"""The apps that the benchmarks serve. GUARD in the environment picks what protects them."""

import asyncio
import os
import time

from fastapi import FastAPI
from flask import Flask

from guardrail import Breaker, Guardrail, RateLimit, WSGIGuardrail

OPTIONS = {
    "none": None,
    "only wraps send": None,
    "pyresilience": None,
    "defaults": {},
    "fixed cap": {"max_concurrency": 20, "adaptive": False},
    "cap and breaker": {"max_concurrency": 1000, "breaker": Breaker()},
    "everything": {
        "max_concurrency": 1000,
        "breaker": Breaker(),
        "rate_limit": RateLimit("1000000000/second", per="all"),
    },
}[os.environ["GUARD"]]

asgi = FastAPI()
pool = asyncio.Semaphore(10)


@asgi.get("/empty")
async def empty():
    return None


@asgi.get("/cpu")
async def ten_milliseconds_of_cpu():
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        sum(range(200))


@asgi.get("/pool")
async def a_tenth_of_a_second_in_a_pool_of_ten():
    async with pool:
        await asyncio.sleep(0.1)


wsgi = Flask(__name__)
wsgi.add_url_rule("/empty", "empty", lambda: "")
wsgi.add_url_rule("/sleep", "sleep", lambda: time.sleep(0.04) or "")

if OPTIONS is not None:
    asgi.add_middleware(Guardrail, **OPTIONS)
    wsgi.wsgi_app = WSGIGuardrail(wsgi.wsgi_app, **OPTIONS)


def with_pyresilience(app):
    import pyresilience  # only this benchmark needs it
    from pyresilience.contrib.fastapi import ResilientMiddleware

    config = pyresilience.ResilienceConfig(
        bulkhead=pyresilience.BulkheadConfig(max_concurrent=1000),
        circuit_breaker=pyresilience.CircuitBreakerConfig(sliding_window_size=100),
        rate_limiter=pyresilience.RateLimiterConfig(max_calls=10**9),
    )
    return ResilientMiddleware(app, config)


def wrapping_send(app):
    """Returns the least that a middleware must do in order to see responses."""

    async def middleware(scope, receive, send):
        async def watched(message):
            await send(message)

        await app(scope, receive, watched)

    return middleware


if os.environ["GUARD"] == "only wraps send":
    asgi.add_middleware(wrapping_send)
elif os.environ["GUARD"] == "pyresilience":
    asgi.add_middleware(with_pyresilience)
