"""The apps that the benchmarks serve. GUARD in the environment picks what protects them."""

import asyncio
import os
import time

from fastapi import FastAPI
from flask import Flask

from guardrail import Breaker, Guardrail, RateLimit, WSGIGuardrail

OPTIONS = {
    "none": None,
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
