"""A held request ends when the test creates a file, so that nothing depends on timing."""

import asyncio
import os
import time
from pathlib import Path

from guardrail import Breaker, Guard, Rule

FOLDER = Path(os.environ["SIGNALS"])


def make_guard(**more_rules):
    rules = {
        "/ping": Rule(exempt=True),
        "/capped/*": Rule(max_concurrency=1),
        "/capped/echo": Rule(max_queueing_time=60),
        "/status/{code:int}": Rule(breaker=Breaker(error_count=2, open_for="200ms", probes=1)),
        "/broken": Rule(breaker=Breaker(error_count=1, open_for="1h")),
    }
    return Guard(adaptive=False, rules=rules | more_rules)


def figures(guard):
    cap = guard.snapshot().caps.get("/capped/*")
    return f"{cap.in_flight} {cap.queued}" if cap else "0 0"


def hold(name):
    (FOLDER / f"{name}.began").touch()
    while not (FOLDER / name).exists():
        time.sleep(0.005)
    return "released"


async def hold_async(name):
    return await asyncio.to_thread(hold, name)


def stream():
    yield b"first"
    yield hold("stream").encode()


async def stream_async():
    yield b"first"
    yield (await hold_async("stream")).encode()
