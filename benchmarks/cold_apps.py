"""The apps of the benchmarks of warm-up and of a fleet's breaker. The environment sets them up."""

import asyncio
import os
import time

from fastapi import FastAPI, Response

from guardrail import Breaker, Dependency, Guard, Guardrail, RateLimit, Refused, Rule

CAP, RATE, TAKES, OPEN_FOR = 30, 150, 0.2, 3

cold = FastAPI()
warm_up = os.environ.get("WARM_UP") or None
rules = {
    "/cap": Rule(max_concurrency=CAP, max_queueing_time=1, warm_up=warm_up),
    "/rate": Rule(rate_limit=RateLimit(f"{RATE}/second", per="all"), warm_up=warm_up),
}
cold.add_middleware(Guardrail, rules=rules)


@cold.get("/cap")
@cold.get("/rate")
async def use_backend():
    began = time.monotonic()
    await asyncio.sleep(TAKES)
    return began


member = FastAPI()
breaker = Breaker(error_count=5, open_for=OPEN_FOR, probes=1, scope="cluster")
backend = Dependency("backend", breaker=breaker)
if url := os.environ.get("REDIS_URL"):
    guard = Guard(name="bench", redis=url)
    member.add_middleware(Guardrail, guard=guard)


@member.get("/call")
async def call(fails: bool = False, takes: float = 0.0):
    began = time.monotonic()
    try:
        async with backend.guarded():
            await asyncio.sleep(takes)
            if fails:
                raise ConnectionError
    except ConnectionError:
        return Response(status_code=502)
    return began, time.monotonic()


def run_tasks(seconds=20):
    """Calls the dependency as a task worker would, and prints when it is first refused."""
    with backend.guarded():
        print("ready", flush=True)
    give_up = time.monotonic() + seconds
    try:
        while time.monotonic() < give_up:
            with backend.guarded():
                time.sleep(0.005)
    except Refused:
        pass
    print(time.monotonic(), flush=True)


if __name__ == "__main__":
    run_tasks()
