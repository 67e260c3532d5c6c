"""How soon three servers and a task worker follow one server's breaker, and how they probe."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from benchmarks.cold_apps import OPEN_FOR
from tests.support.redis_servers import RedisServer
from tests.support.servers import ROOT, UVICORN, serve

RUNS, PROBE_TAKES = 3, 3


@contextmanager
def task_worker(env):
    command = [sys.executable, "-m", "benchmarks.cold_apps"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | env, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def first(server, status, seconds=15, **query):
    """Returns when the server first answered with that status, and the response."""
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up:
        if (response := server.get("/call", params=query)).status_code == status:
            return time.monotonic(), response
        time.sleep(0.005)
    return None, None


def open_on(server):
    """Returns when the last failure was sent. Calls from one address would open it for that one."""
    for number in range(100):
        sent_at, headers = time.monotonic(), {"X-Forwarded-For": f"192.0.2.{number}"}
        server.get("/call?fails=true", headers=headers)
        if server.get("/call").status_code == 503:
            return sent_at
    raise AssertionError("the breaker did not open")


def with_redis(servers, env, pool):
    with task_worker(env) as tasks:
        opened_at = open_on(servers[0])
        refused_at = [at for at, _ in pool.map(lambda each: first(each, 503), servers)]
        tasks_at = float(tasks.stdout.readline())
    spans = [x.json() for _, x in pool.map(lambda s: first(s, 200, takes=PROBE_TAKES), servers)]
    closed_at = min(end for _, end in spans)
    print(
        f"all servers refuse after {max(refused_at) - opened_at:.2f} s, the task worker after "
        f"{tasks_at - opened_at:.2f} s; {sum(x < closed_at for x, _ in spans)} probing at once; "
        f"all admit {max(x for x, _ in spans) - closed_at:.2f} s after its success",
        flush=True,
    )


def without_redis(servers):
    opened_at = open_on(servers[0])
    time.sleep(1)
    others = [each.get("/call").status_code for each in servers[1:]]
    closed_after = first(servers[0], 200)[0] - opened_at
    print(
        f"Redis stopped: one server opens alone, the others answer {others}; "
        f"it closes after {closed_after:.2f} s, with a cool-down of {OPEN_FOR} s"
    )


def main():
    with ExitStack() as stack:
        redis, pool = stack.enter_context(RedisServer()), stack.enter_context(ThreadPoolExecutor(3))
        env = {"REDIS_URL": redis.bare_url}
        app = "benchmarks.cold_apps:member"
        servers = [stack.enter_context(serve(UVICORN, app, env)) for _ in range(3)]
        for server in servers:
            first(server, 200)
        for _ in range(RUNS):
            with_redis(servers, env, pool)
        redis.stop()
        without_redis(servers)


if __name__ == "__main__":
    main()
