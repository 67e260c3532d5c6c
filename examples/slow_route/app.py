"""Two routes, of which only /reports calls a dependency. `?takes=` is how long that needs.

GUARD in the environment is "on", "off", or a number: a cap on /reports that was chosen by hand.
"""

import asyncio
import os
import time

from fastapi import FastAPI
from flask import Flask, request

from guardrail import Guardrail, Rule, WSGIGuardrail

GUARD = os.environ.get("GUARD", "on")
LOOKUP = 0.01  # seconds

wsgi = Flask(__name__)


@wsgi.get("/reports")
def flask_reports():
    time.sleep(request.args.get("takes", 0.05, float))
    return "a report"


@wsgi.get("/products")
def flask_products():
    time.sleep(LOOKUP)
    return "products"


on_threads = FastAPI()


@on_threads.get("/reports")
def reports(takes: float = 0.05):
    time.sleep(takes)


@on_threads.get("/products")
def products():
    time.sleep(LOOKUP)


with_a_pool, connections = FastAPI(), asyncio.Semaphore(10)


@with_a_pool.get("/reports")
async def pooled_reports(takes: float = 0.05):
    async with connections:
        await asyncio.sleep(takes)


@with_a_pool.get("/products")
async def pooled_products():
    async with connections:
        await asyncio.sleep(LOOKUP)


if GUARD != "off":
    by_hand = GUARD.isdigit() and {"/reports": Rule(max_concurrency=int(GUARD))}
    options = {"rules": by_hand, "adaptive": False} if by_hand else {}
    wsgi.wsgi_app = WSGIGuardrail(wsgi.wsgi_app, **options)
    on_threads.add_middleware(Guardrail, **options)
    with_a_pool.add_middleware(Guardrail, **options)
