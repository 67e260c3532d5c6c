"""Kills, stops, resumes and reloads a loaded server's workers, and checks what must still hold.

    python -m benchmarks.chaos [--worker-class gthread] [--signals 200] [--seed 1]

The app keeps a journal of who was inside it and when, so the cap is judged by a witness that
shares nothing with the guard. It needs Linux, and exits with 1 on any violation.
"""

import argparse
import http.client
import os
import random
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from math import inf
from pathlib import Path

import anyio

from guardrail import Breaker, Guardrail, RateLimit, Rule, WSGIGuardrail
from guardrail._runtime.snapshots import take_snapshot
from guardrail._shared.shared import SharedStore
from tests.support.servers import GUNICORN, serve
from tests.support.waiting import eventually

WORKERS, CAP, CLIENTS, ROUTES, QUOTA = 4, 3, 12, 500, 5
CLASSES = {
    "sync": "sync",
    "gthread": "gthread --threads 8",
    "gevent": "gevent",
    "asgi": "asgi --asgi-lifespan off",
}
# A breaker and a rate limit are here so that signals also land inside their updates.
LIMITS = {
    "max_concurrency": CAP,
    "max_queueing_time": "100ms",
    "breaker": Breaker(slow_call_duration="100ms", open_for="50ms"),
    "rate_limit": RateLimit("100000/second", per="all"),
    "adaptive": False,
    "rules": {
        **{f"/area{number}": Rule() for number in range(ROUTES)},
        "/quota": Rule(rate_limit=RateLimit(f"{QUOTA}/day", per="client")),
    },
}


@contextmanager
def journalled(longest):
    """Yields how long to work."""
    with open(os.environ["CHAOS_JOURNAL"], "ab", buffering=0) as journal:
        request = f"{os.getpid()} {uuid.uuid4().hex}"
        journal.write(f"{request} {time.monotonic()}\n".encode())
        yield random.uniform(0, longest)
        journal.write(f"{request} {time.monotonic()}\n".encode())


def wsgi(limits=LIMITS, longest=0.01):
    def app(environ, start_response):
        with journalled(longest) as seconds:
            time.sleep(seconds)
        start_response("200 OK", [("Content-Length", "0")])
        return []

    return WSGIGuardrail(app, **limits)


def asgi(limits=LIMITS, longest=0.01):
    async def app(scope, receive, send):
        with journalled(longest) as seconds:
            await anyio.sleep(seconds)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    return Guardrail(app, **limits)


def request(port, path="/"):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return f"{response.status} {response.getheader('guardrail-reason', '')}".strip()
    except TimeoutError:
        return "timed out"
    except (OSError, http.client.HTTPException):
        return "cut off"  # its worker was killed


def send_load(port, done):
    answers = Counter()
    while not done.is_set():
        # Half go to one route, so that its breaker has calls enough to judge.
        path = random.choices(["/", f"/area{random.randrange(ROUTES)}", "/quota"], [9, 9, 2])[0]
        answer = request(port, path)
        answers["quota" if (path, answer) == ("/quota", "200") else answer] += 1
        if answer != "200":
            time.sleep(0.005)
    return answers


class Saboteur:
    """Signals only the master that this run started, and its children."""

    def __init__(self, master, seed):
        self._children = Path(f"/proc/{master}/task/{master}/children")
        self._master, self._random = master, random.Random(seed)
        self._stopped = {}
        self.sent, self.killed_at, self.pauses = Counter(), {}, []

    def strike(self):
        time.sleep(self._random.uniform(0.02, 0.2))
        running = eventually(lambda: self._running() or self._stopped)
        if self._random.random() < 0.1:
            self._send(self._master, signal.SIGHUP)
        elif self._stopped and (running is self._stopped or self._random.random() < 0.6):
            number = self._random.choice([signal.SIGCONT] * 3 + [signal.SIGKILL])
            self._send(self._random.choice(list(self._stopped)), number)
        else:
            number = self._random.choice([signal.SIGKILL, signal.SIGSTOP])
            self._send(self._random.choice(running), number)

    def resume_all(self):
        for pid in list(self._stopped):
            self._send(pid, signal.SIGCONT)

    def _running(self):
        workers = map(int, self._children.read_text().split())
        return [pid for pid in workers if pid not in self._stopped and pid not in self.killed_at]

    def _send(self, pid, number):
        now = time.monotonic()
        if number == signal.SIGKILL:
            self.killed_at[pid] = now
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        self.sent[number.name] += 1
        if number == signal.SIGSTOP:
            self._stopped[pid] = now
        elif pid in self._stopped:
            self.pauses.append((self._stopped.pop(pid), time.monotonic()))


def peaks(journal, killed_at, pauses):
    """The most requests inside the app at once: outside the pauses, and during them."""
    visits = {}
    for line in journal.read_text().splitlines():
        pid, name, at = line.split()
        visits.setdefault((int(pid), name), []).append(float(at))
    changes = []
    for (pid, _), (entered, *left) in visits.items():
        if entered < (end := min(*left, killed_at.get(pid, inf), inf)):
            changes += [(entered, +1), (end, -1)]
    inside, most = 0, {False: 0, True: 0}
    for at, change in sorted(changes):
        inside += change
        if change > 0:
            paused = any(start <= at <= end for start, end in pauses)
            most[paused] = max(most[paused], inside)
    return most[False], most[True]


def counters(snapshot):
    return Counter(
        {
            (name, kind): count
            for name, route in snapshot.routes.items()
            for kind, count in {**route.outcomes, **route.refusals}.items()
        }
    )


def left_over(snapshot):
    held = sum(cap.in_flight + cap.queued for cap in snapshot.caps.values())
    return snapshot.in_flight + snapshot.queued + held


def run(server, journal, signals, seed):
    """Prints what it saw, and yields the violations."""
    eventually(lambda: request(server.port) == "200", seconds=60)
    for path in *LIMITS["rules"], *["/quota"] * QUOTA:
        request(server.port, path)
    saboteur, done, counted = Saboteur(server.process.pid, seed), threading.Event(), Counter()
    with closing(next(SharedStore.running_servers())) as store, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(send_load, server.port, done) for _ in range(CLIENTS)]
        try:
            for _ in range(signals):
                saboteur.strike()
                before, counted = counted, counters(take_snapshot(store, time.monotonic()))
                if fallen := before - counted:
                    yield f"counters fell: {dict(fallen)}"
        finally:
            saboteur.resume_all()
            done.set()
        answers = sum((client.result() for client in clients), Counter())
        time.sleep(1)  # the time within which a killed worker's slots come back
        left = left_over(take_snapshot(store, time.monotonic()))
    afterwards = request(server.port)
    running, stopped = peaks(journal, saboteur.killed_at, saboteur.pauses)
    fallbacks = server.log().count("state cannot be shared")

    print(f"signals: {dict(saboteur.sent)}")
    print(f"answers: {dict(answers.most_common())}")
    print(f"most at once, under a cap of {CAP}: {running}; with a worker stopped: {stopped}")
    print(f"in flight or queued at the end: {left}; times a worker counted alone: {fallbacks}")
    if max(running, stopped) > CAP:
        yield f"{max(running, stopped)} requests ran at once"
    if fallbacks:
        yield "a worker stopped sharing its counts"
    if answers.pop("quota", 0):
        yield "a quota that was spent let requests through"
    if running < CAP:
        yield "the load never reached the cap, so the run shows nothing"
    if left or afterwards != "200":
        yield f"{left} places were never given back, and the next request got: {afterwards}"
    if bad := [
        each
        for each in answers
        if each != "cut off" and not each.startswith(("200", "503 ", "429 "))
    ]:
        yield f"requests ended with: {bad}"
    if "Traceback" in server.log():
        yield f"the server logged an exception:\n{server.log()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--worker-class", choices=CLASSES, default="gthread")
    parser.add_argument("--signals", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    kind = options.worker_class
    command = f"{GUNICORN} --no-control-socket --preload -w {WORKERS} -k {CLASSES[kind]}"
    app = f"benchmarks.chaos:{'asgi' if kind == 'asgi' else 'wsgi'}()"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        journal = Path(folder, "journal")
        os.environ.update(GUARDRAIL_STATE_DIR=folder, CHAOS_JOURNAL=str(journal))
        with serve(command, app) as server:
            violations = list(run(server, journal, options.signals, options.seed))
    print("\n".join(f"VIOLATION: {each}" for each in violations) or "no violations")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
