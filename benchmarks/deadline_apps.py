"""The apps of the deadline benchmark. FEATURE=on turns on deadlines and coalescing.

Each is one link of a chain. NEXT is the next one's URL, and the last has none.
"""

import os
import time

import anyio
import flask
import httpx
import requests
from fastapi import FastAPI, Response

from guardrail import Dependency, Guardrail, Rule, WSGIGuardrail
from guardrail.outbound.httpx import AsyncGuardedTransport
from guardrail.outbound.requests import GuardedAdapter

IS_ON, NEXT = os.environ["FEATURE"] == "on", os.environ.get("NEXT")
CALLS, LAST_TAKES = 2, 0.3  # calls to the next link; seconds
QUEUE = {"max_concurrency": 4, "max_queue_size": 100, "max_queueing_time": "1m"}  # the last one's
OPTIONS = {
    "adaptive": False,  # so that only the deadlines save any work
    "deadline_header": IS_ON and "X-Timeout-Ms",
    "rules": {} if NEXT else {"/work": Rule(**QUEUE)},
}

following, database = Dependency("next", use_deadline=IS_ON), Dependency("database")
client = httpx.AsyncClient(transport=AsyncGuardedTransport(following), timeout=60, trust_env=False)
session = requests.Session()
session.trust_env = False
session.mount("http://", GuardedAdapter(following, pool_maxsize=100))
starts, ends, readers, reads = [], [], [], []  # `starts` has whether each was late

asgi, wsgi = FastAPI(), flask.Flask(__name__)
asgi.add_middleware(Guardrail, **OPTIONS)
wsgi.wsgi_app = WSGIGuardrail(wsgi.wsgi_app, **OPTIONS)


@asgi.get("/counts")
@wsgi.get("/counts")
def counts():
    return {
        "started": len(starts),
        "late": sum(starts),
        "running": len(starts) - len(ends),
        "reads": len(reads),
        "breaker": following.snapshot().breaker.state,
    }


@asgi.get("/work")
async def work_async(gives_up_at: float):
    starts.append(time.time() > gives_up_at)
    try:
        for _ in range(CALLS if NEXT else 0):
            response = await client.get(f"{NEXT}/work", params={"gives_up_at": gives_up_at})
            if response.is_error:
                return Response(status_code=response.status_code)
        await anyio.sleep(0 if NEXT else LAST_TAKES)
        return Response()
    finally:
        ends.append(None)


@wsgi.get("/work")
def work():
    starts.append(time.time() > float(flask.request.args["gives_up_at"]))
    try:
        for _ in range(CALLS if NEXT else 0):
            response = session.get(f"{NEXT}/work", params=flask.request.args, timeout=60)
            if not response.ok:
                return "", response.status_code
        time.sleep(0 if NEXT else LAST_TAKES)
        return ""
    finally:
        ends.append(None)


# A read lasts until all its readers have come, so that their calls are in flight together.


@database.protect(coalesce=IS_ON)
async def read_async(expected):
    reads.append(None)
    while len(readers) < expected:
        await anyio.sleep(0.01)
    await anyio.sleep(0.2)


@database.protect(coalesce=IS_ON)
def read(expected):
    reads.append(None)
    while len(readers) < expected:
        time.sleep(0.01)
    time.sleep(0.2)


@asgi.get("/read/{expected}")
async def reader_async(expected: int):
    readers.append(None)
    await read_async(expected)


@wsgi.get("/read/<int:expected>")
def reader(expected):
    readers.append(None)
    return read(expected) or ""
