"""An empty route's throughput with a limit in Redis, and what that costs Redis. Needs wrk."""

import re
import statistics
import subprocess
import time
from contextlib import ExitStack
from typing import NamedTuple

from tests.support.redis_servers import RedisServer
from tests.support.servers import GUNICORN, UVICORN, serve

OURS = "guardrail, no Redis", "guardrail", "guardrail, adaptive=False"
MORE = "guardrail, over its limit", "guardrail, a cluster cap"
SETUPS = {
    "FastAPI, uvicorn": (UVICORN, "asgi", (*OURS, "slowapi", *MORE)),
    "Flask, gunicorn gthread": (f"{GUNICORN} --threads 8", "wsgi", (*OURS, "Flask-Limiter")),
    "Flask, gunicorn sync": (GUNICORN, "wsgi", (*OURS, "Flask-Limiter", MORE[1])),
}
ROUNDS, IDLE_FOR = 7, 10


class Round(NamedTuple):
    rate: float
    redis_time: float  # for each request, like the next
    round_trips: float


def redis_load(redis):
    """The CPU time that it has used, and the scripts that it has run."""
    cpu, calls = redis.client.info("cpu"), redis.client.info("commandstats")
    scripts = calls.get("cmdstat_evalsha", {}).get("calls", 0)
    return cpu["used_cpu_sys"] + cpu["used_cpu_user"], scripts


def measure(server, redis):
    before = redis_load(redis)
    command = ["wrk", "-t1", "-c64", "-d1s", f"{server.url}/empty"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    count = int(re.search(r"(\d+) requests in", report)[1])
    used = ((after - old) / count for after, old in zip(redis_load(redis), before, strict=True))
    return Round(float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]), *used)


def start(stack, command, protocol, limiter, redis):
    env = {"LIMITER": limiter, "REDIS_URL": redis.bare_url}
    server = stack.enter_context(serve(command, f"benchmarks.redis_apps:{protocol}", env))
    assert server.get("/empty").status_code in (200, 429)
    return server


def compare(title, command, protocol, limiters, redis):
    with ExitStack() as stack:
        servers = [start(stack, command, protocol, each, redis) for each in limiters]
        rounds = [[measure(each, redis) for each in servers] for _ in range(1 + ROUNDS)][1:]
        assert not any("cannot be used" in each.log() for each in servers)
    print(title)
    for column, limiter in enumerate(limiters):
        kept = statistics.median(each[column].rate / each[0].rate for each in rounds)
        rate, cpu, trips = map(statistics.median, zip(*(r[column] for r in rounds), strict=True))
        print(
            f"  {limiter:28}{rate:7,.0f} a second {kept:5.0%}; for each request, Redis takes "
            f"{cpu * 1e6:5.1f} us and {trips:.2f} round trips",
            flush=True,
        )


def idle_cost(redis):
    """Counts round trips only, as their CPU time is lost among Redis's own idling."""
    with ExitStack() as stack:
        for _ in range(4):
            start(stack, UVICORN, "asgi", "guardrail", redis)
        before = redis_load(redis)[1]
        time.sleep(IDLE_FOR)
        trips = (redis_load(redis)[1] - before) / IDLE_FOR / 4
    print(f"an idle server of one worker: {trips:.1f} round trips a second")


def main():
    with RedisServer() as redis:
        for title, setup in SETUPS.items():
            compare(title, *setup, redis)
        idle_cost(redis)


if __name__ == "__main__":
    main()
