"""Apps for real servers. /reports hangs for as long as the file in HANG exists."""

import os
import threading
import time

from fastapi import Depends, FastAPI
from flask import Flask

from guardrail import Fallback, Guard, Guardrail, Rule, WSGIGuardrail

guard = Guard(
    metrics_path="/metrics", rules={"/reports": Rule(fallback=Fallback(json={"busy": True}))}
)


def reports():
    while os.path.exists(os.environ["HANG"]):
        time.sleep(0.02)
    return "a report"


def products():
    return "products"


def slow():
    time.sleep(0.5)
    return "slow"


def stream():
    yield "a "
    yield reports()


wsgi, asgi = Flask(__name__), FastAPI()
for path, view in {"/reports": reports, "/products": products, "/slow": slow}.items():
    wsgi.get(path)(view)
    asgi.get(path)(view)
wsgi.get("/stream", endpoint="stream")(lambda: stream())
wsgi.wsgi_app = WSGIGuardrail(wsgi.wsgi_app, guard=guard)
asgi.add_middleware(Guardrail, guard=guard)

connections = threading.Semaphore(15)


def session():
    if not connections.acquire(timeout=20):
        raise TimeoutError("no connection")
    try:
        yield
    finally:
        connections.release()


@asgi.get("/query", dependencies=[Depends(session)])
def query():
    time.sleep(0.01)


async def work_on_the_loop():
    time.sleep(0.002)


@asgi.get("/block")
async def block():
    time.sleep(0.3)


asgi.get("/busy-loop", dependencies=[Depends(work_on_the_loop), Depends(session)])(query)
