"""How much needless work do deadlines and coalescing save? It counts calls, and times nothing.

About a minute. In a chain of three services each calls the next twice, and the last is slow.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx

from tests.support.servers import GUNICORN, UVICORN, serve
from tests.support.waiting import eventually

PATIENCE = 2.0  # seconds
SERVERS = {
    "FastAPI on uvicorn": (UVICORN, "benchmarks.deadline_apps:asgi"),
    "Flask on gunicorn": (f"{GUNICORN} --threads 100", "benchmarks.deadline_apps:wsgi"),
}


def counts(server):
    return server.get("/counts").json()


def chain(command, app, feature, clients):
    """Returns the calls that began, those that began too late, and the breakers that opened."""
    with ExitStack() as stack:
        links = []
        for _ in range(3):
            env = {"FEATURE": feature} | ({"NEXT": links[0].url} if links else {})
            links.insert(0, stack.enter_context(serve(command, app, env)))
            counts(links[0])

        def ask(number):
            client, headers = links[0].client, {"X-Timeout-Ms": f"{PATIENCE * 1000:.0f}"}
            time.sleep(number * 0.05)
            query = {"gives_up_at": time.time() + PATIENCE}
            with suppress(httpx.TimeoutException):
                client.get("/work", params=query, headers=headers, timeout=PATIENCE)

        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(ask, range(clients)))
        eventually(lambda: not any(counts(each)["running"] for each in links), seconds=120)
        ended = [counts(each) for each in links]
    started, late = (sum(each[name] for each in ended[1:]) for name in ("started", "late"))
    return started, late, sum(each["breaker"] != "closed" for each in ended)


def reads(command, app, feature, clients):
    with serve(command, app, {"FEATURE": feature}) as server, ThreadPoolExecutor(clients) as pool:
        for response in pool.map(server.get, [f"/read/{clients}"] * clients):
            response.raise_for_status()
        return counts(server)["reads"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=20, help="of the chain")
    parser.add_argument("--readers", type=int, default=50, help="equal calls; at most 100")
    args = parser.parse_args()
    print("| calls that start after the client's time is up | without deadlines | with |")
    for title, server in SERVERS.items():
        runs = [chain(*server, feature, args.clients) for feature in ("off", "on")]
        cells = (f"{late} of {started}, {opened} breakers open" for started, late, opened in runs)
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
    print(f"\n| calls made for {args.readers} equal ones | without `coalesce` | with |")
    for title, server in SERVERS.items():
        cells = (str(reads(*server, feature, args.readers)) for feature in ("off", "on"))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
