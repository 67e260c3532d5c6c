"""Apps for real servers, guarded with no numbers. Each can take 15 requests a second."""

import asyncio
import os
import threading
import time

from fastapi import FastAPI
from flask import Flask

from guardrail import Guard, Guardrail, WSGIGuardrail

guard = Guard(request_start_header=os.environ.get("STAMP"))
ran = []
WORK = 1 / 15  # so long that a flood is cheap to send, also on a busy machine


def report():
    snapshot = guard.snapshot()
    return {
        "signals": sorted({worker.signal for worker in snapshot.workers}),
        "ran": ran,
        "waited": sum(route.queueing_time.sum for route in snapshot.routes.values()),
    }


def hold(path):
    """Keeps the worker until the test removes the file."""
    os.rename(f"{path}.wanted", path)
    while os.path.exists(path):
        time.sleep(0.01)
    return "released"


asgi = FastAPI()
pool = asyncio.Semaphore(1)


@asgi.get("/work")
async def blocking_work():
    time.sleep(WORK)


@asgi.get("/pooled")
async def pooled_work():
    async with pool:
        await asyncio.sleep(WORK)


@asgi.get("/hold")
async def hold_the_loop():
    return hold(os.environ["HOLD"])


@asgi.api_route("/note/{name}", methods=["GET", "POST"])
async def note(name: str):
    ran.append(name)


@asgi.get("/healthz")
async def health():
    return report()


asgi.add_middleware(Guardrail, guard=guard)

if os.environ.get("OUTER"):

    @asgi.middleware("http")
    async def outer(request, call_next):
        return await call_next(request)


connection = threading.Semaphore(1)


def pooled():
    with connection:
        return time.sleep(WORK) or ""


wsgi = Flask(__name__)
wsgi.add_url_rule("/pooled", "pooled", pooled)
wsgi.add_url_rule("/work", "work", lambda: time.sleep(WORK) or "")
wsgi.add_url_rule("/hold", "hold", lambda: hold(os.environ["HOLD"]))
wsgi.add_url_rule(
    "/note/<name>", "note", lambda name: ran.append(name) or "", methods=["GET", "POST"]
)
wsgi.add_url_rule("/healthz", "health", report)
wsgi.wsgi_app = WSGIGuardrail(wsgi.wsgi_app, guard=guard)
