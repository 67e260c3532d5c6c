"""What does a response cache save, and what does it answer while its route is in trouble?

About two minutes. It needs wrk for the cost of a hit.
"""

import re
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx

from tests.support.servers import GUNICORN, UVICORN, serve

SERVERS = {
    "FastAPI on uvicorn": (UVICORN, "asgi"),
    "Flask on gunicorn": (f"{GUNICORN} --threads 64", "wsgi"),
}
WORKERS, STAMPEDE, KEYS = 2, 60, 20


@contextmanager
def running(command, app, feature):
    with tempfile.TemporaryDirectory() as folder:
        env = {"FEATURE": feature, "RUNS": f"{folder}/runs", "DOWN": f"{folder}/down"}
        with serve(command, f"benchmarks.cache_apps:{app}", env) as server:
            server.runs, server.down = Path(env["RUNS"]), Path(env["DOWN"])
            server.get("/other")
            yield server


def get(server, path):
    """Returns the status and the reason, and the seconds. A client waits for 10 s."""
    began = time.monotonic()
    try:
        response = server.get(path, timeout=10)
    except httpx.HTTPError:
        return None, None, time.monotonic() - began
    return response.status_code, response.headers.get("guardrail-reason"), time.monotonic() - began


def stampede(command, app, feature):
    with (
        running(f"{command} --workers {WORKERS}", app, feature) as server,
        ThreadPoolExecutor(STAMPEDE) as pool,
    ):
        list(pool.map(server.get, ["/other"] * 4 * STAMPEDE))  # each thread makes its client
        replies = [pool.submit(get, server, "/rebuild/hot") for _ in range(STAMPEDE)]
        time.sleep(0.2)
        other = get(server, "/rebuild/other")[2]
        served = sum(each.result()[0] == 200 for each in replies)
        runs = server.runs.read_text().count("hot")
    return f"{runs} runs, {served} served; another key in {other:.2f} s"


def trouble(command, app, feature, route):
    """Asks for each known URL twice a second for 15 s, while the route fails or hangs."""
    paths = [f"/{route}/{key}" for key in range(KEYS)]
    with (
        running(command.replace("64", "8"), app, feature) as server,
        ThreadPoolExecutor(400) as pool,
    ):
        for path in paths:
            server.get(path)
        server.down.touch()
        replies = []
        for path in paths * 30:
            replies.append(pool.submit(get, server, path))
            time.sleep(0.5 / KEYS)
        results = [each.result() for each in replies]
        reasons = Counter(reason or "fresh" for status, reason, _ in results if status == 200)
        text = f"{reasons.total() / len(results):.0%} {dict(reasons)}"
        if route == "fails":
            counted = server.get("/failures").text.strip('"')
            text += f"; {counted} of {server.runs.read_text().count('failed')} failures counted"
    return text


def throughput(server):
    command = ["wrk", "-t1", "-c16", "-d3s", f"{server.url}/hit"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.search(r"Requests/sec:\s+([\d.]+)", output)[1])


def hits(command, app):
    command = command.replace("64", "4")
    with running(command, f"bare_{app}", "off") as bare, running(command, app, "on") as cached:
        ratios = [throughput(cached) / throughput(bare) for _ in range(3)]
    return f"{median(ratios):.2f} times"


def main():
    print("| | without a cache | with |")
    for title, server in SERVERS.items():
        cells = (stampede(*server, feature) for feature in ("off", "on"))
        print(
            f"| {title}, {STAMPEDE} at once on {WORKERS} workers | {' | '.join(cells)} |",
            flush=True,
        )
        for route in "fails", "hangs":
            cells = (trouble(*server, feature, route) for feature in ("off", "on"))
            print(f"| {title}, served while it {route} | {' | '.join(cells)} |", flush=True)
        print(f"| {title}, hits beside an unguarded empty route | | {hits(*server)} |", flush=True)


if __name__ == "__main__":
    main()
