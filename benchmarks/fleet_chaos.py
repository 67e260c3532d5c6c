"""Kills the servers of a fleet, pauses and restarts their Redis, and checks a cluster cap.

    python -m benchmarks.fleet_chaos [--strikes 20] [--seed 1]

As in `chaos`, the app's own journal is the witness. It exits with 1 on any violation.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import chaos
from guardrail import Cap
from tests.support.redis_servers import RedisServer
from tests.support.servers import GUNICORN, free_port, serve
from tests.support.waiting import eventually

CAP, CLIENTS = 6, 18
KINDS = "gthread", "gevent", "asgi"
NOTICED_WITHIN = 2.0  # until a server has found Redis again, it may take its share unasked
BACK_WITHIN = 15.0  # a killed server's slots


def app(protocol):
    limits = {
        "name": "fleet",
        "redis": os.environ["CHAOS_REDIS"],
        "max_concurrency": Cap(CAP, scope="cluster"),
        "max_queueing_time": "500ms",
        "adaptive": False,
    }
    return getattr(chaos, protocol)(limits, longest=0.1)


class Fleet:
    def __init__(self, stack):
        self.ports, self.logs, self.killed_at = [free_port() for _ in KINDS], [], {}
        self._stacks = [stack.enter_context(ExitStack()) for _ in KINDS]
        self.servers = [self._start(number) for number in range(len(KINDS))]

    def replace(self, number):
        master = psutil.Process(self.servers[number].process.pid)
        pids = [each.pid for each in master.children()]
        os.killpg(master.pid, signal.SIGSTOP)  # so that none runs on after the noted time
        self.killed_at |= dict.fromkeys(pids, time.monotonic())
        self.logs.append(self.servers[number].log())
        self._stacks[number].close()
        self.servers[number] = self._start(number)

    def _start(self, number):
        kind, port = KINDS[number], self.ports[number]
        command = f"{GUNICORN} --no-control-socket -w 2 -k {chaos.CLASSES[kind]}"
        target = f"benchmarks.fleet_chaos:app('{'asgi' if kind == 'asgi' else 'wsgi'}')"
        server = self._stacks[number].enter_context(serve(command, target, port=port))
        eventually(lambda: chaos.request(port) != "cut off", seconds=60)
        return server


def send_load(ports, done):
    answers = Counter()
    while not done.is_set():
        answers[answer := chaos.request(random.choice(ports))] += 1
        time.sleep(0 if answer == "200" else 0.02)
    return answers


def strike(fleet, redis, chance):
    """Returns what it did, and when Redis was away."""
    time.sleep(chance.uniform(3, 7))
    action, began = (
        chance.choice(["kill a server", "pause Redis", "restart Redis"]),
        time.monotonic(),
    )
    if action == "kill a server":
        fleet.replace(chance.randrange(len(KINDS)))
        return action, []
    stop, start = (redis.pause, redis.resume) if "pause" in action else (redis.stop, redis.start)
    stop()
    time.sleep(chance.choice([0.1, 1, 3]))
    start()
    return action, [(began, time.monotonic())]


def run(fleet, redis, journal, strikes, seed):
    """Prints what it saw, and yields the violations."""
    done, chance, actions, outages = threading.Event(), random.Random(seed), Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(send_load, fleet.ports, done) for _ in range(CLIENTS)]
        try:
            for _ in range(strikes):
                action, away = strike(fleet, redis, chance)
                actions[action], outages = actions[action] + 1, outages + away
        finally:
            done.set()
        answers = sum((client.result() for client in clients), Counter())
    give_up = time.monotonic() + BACK_WITHIN
    while (left := redis.keys("fleet", "leases")) and time.monotonic() < give_up:
        time.sleep(0.1)
    away = [(start, end + NOTICED_WITHIN) for start, end in outages]
    with_redis, without = chaos.peaks(journal, fleet.killed_at, away)

    print(f"strikes: {dict(actions)}\nanswers: {dict(answers.most_common())}")
    print(f"most at once, under a cap of {CAP}: {with_redis}; with Redis away: {without}")
    if with_redis != CAP:
        yield f"with Redis up, {with_redis} requests ran at once"
    if left:
        yield "slots were never given back"
    if bad := [each for each in answers if not each.startswith(("200", "503 ", "cut off"))]:
        yield f"requests ended with: {bad}"
    for log in *fleet.logs, *(each.log() for each in fleet.servers):
        if "Traceback" in log:
            yield f"a server logged an exception:\n{log}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--strikes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        redis, journal = stack.enter_context(RedisServer()), Path(folder, "journal")
        os.environ.update(
            GUARDRAIL_STATE_DIR=folder, CHAOS_JOURNAL=str(journal), CHAOS_REDIS=redis.bare_url
        )
        violations = list(run(Fleet(stack), redis, journal, options.strikes, options.seed))
    print("\n".join(f"VIOLATION: {each}" for each in violations) or "no violations")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
