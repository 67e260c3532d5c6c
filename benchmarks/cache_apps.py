"""The apps of `cache.py`. FEATURE says whether they have a cache, and DOWN names a file."""

import asyncio
import os
import time

from fastapi import FastAPI
from flask import Flask

from guardrail import Breaker, Guard, Guardrail, ResponseCache, Rule, WSGIGuardrail

REBUILD = 0.5  # seconds


def rules():
    stale = ResponseCache(per="all", stale_for="10m")
    on = os.environ["FEATURE"] == "on"
    return {
        "/rebuild/{key}": Rule(cache=on and ResponseCache(per="all", fresh_for="1m")),
        "/hit": Rule(cache=on and ResponseCache(per="all", fresh_for="1m")),
        "/fails/{key}": Rule(cache=on and stale, breaker=Breaker(open_for="1s")),
        "/hangs/{key}": Rule(cache=on and stale),
    }


def note(line):
    with open(os.environ["RUNS"], "a") as file:
        print(line, os.getpid(), file=file)


def is_down():
    return os.path.exists(os.environ["DOWN"])


def rebuild(key: str):
    note(key)
    time.sleep(REBUILD)
    return key


async def rebuild_async(key: str):
    note(key)
    await asyncio.sleep(REBUILD)
    return key


def fails(key: str):
    if is_down():
        note("failed")
        raise ConnectionError
    return key


def hangs(key: str):
    if is_down():
        time.sleep(3)
    return key


def empty():
    return ""


async def empty_async():
    return ""


guard = Guard(rules=rules())
bare_asgi, bare_wsgi = FastAPI(), Flask(__name__)
for view in rebuild, fails, hangs:
    bare_wsgi.get(f"/{view.__name__}/<key>")(view)
    bare_asgi.get(f"/{view.__name__}/{{key}}")(rebuild_async if view is rebuild else view)
for path in "/hit", "/other":
    bare_wsgi.get(path, endpoint=path)(empty)
    bare_asgi.get(path)(empty_async)


def failures():
    routes = guard.snapshot().routes
    return str(sum(routes[name].outcomes["failure"] for name in routes if "/fails/" in name))


bare_wsgi.get("/failures")(failures)
bare_asgi.get("/failures")(failures)
asgi, wsgi = Guardrail(bare_asgi, guard=guard), WSGIGuardrail(bare_wsgi, guard=guard)
