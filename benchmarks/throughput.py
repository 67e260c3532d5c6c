"""How much of an empty route's throughput a guarded two-worker server keeps. Needs wrk."""

import contextlib
import re
import statistics
import subprocess

from tests.support.servers import GUNICORN, UVICORN, serve

SERVERS = {
    "FastAPI, uvicorn": (f"{UVICORN} --workers 2", "benchmarks.apps:asgi"),
    "Flask, gunicorn sync": (f"{GUNICORN} -w 2", "benchmarks.apps:wsgi"),
    "Flask, gunicorn gthread": (f"{GUNICORN} -w 2 --threads 4", "benchmarks.apps:wsgi"),
}
GUARDS = ("none", "defaults", "cap and breaker", "everything")
ASGI_PEERS = ("only wraps send", "pyresilience")
# Two starts of the same server differ by a few percent, however long each is measured.
STARTS, ROUNDS = 5, 3


def requests_a_second(server):
    command = ["wrk", "-t1", "-c64", "-d1s", f"{server.url}/empty"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])


def rounds_of_one_start(command, app, guards):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serve(command, app, {"GUARD": g})) for g in guards]
        for server in servers:
            server.get("/empty")
        for server in servers:  # both workers warm up
            requests_a_second(server)
        return [[requests_a_second(server) for server in servers] for _ in range(ROUNDS)]


def main():
    for title, (command, app) in SERVERS.items():
        guards = GUARDS + ASGI_PEERS if app.endswith("asgi") else GUARDS
        rounds = [r for _ in range(STARTS) for r in rounds_of_one_start(command, app, guards)]
        print(f"{title}: {statistics.median(rates[0] for rates in rounds):,.0f} a second bare")
        for column, guard in enumerate(guards[1:], 1):
            low, kept, high = statistics.quantiles(rates[column] / rates[0] for rates in rounds)
            print(f"  {guard:18}{kept:.1%} (quartiles {low:.1%} to {high:.1%})", flush=True)


if __name__ == "__main__":
    main()
