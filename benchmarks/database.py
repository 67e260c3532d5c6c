"""One table of a real PostgreSQL is locked; how much of a route on another table is served?

About six minutes. The servers mostly wait, so the three of a row run side by side.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from examples.slow_route.traffic import PRODUCTS_RATE, TIMEOUT, served
from guardrail.cli.load_generator import send_traffic
from tests.support.postgres import locked, postgres
from tests.support.servers import GUNICORN, UVICORN, serve

BEFORE, DURING = 3, 20  # seconds
SERVERS = {
    "FastAPI, `def` handlers": (UVICORN, "on_threads"),
    "FastAPI, async engine": (UVICORN, "on_the_loop"),
    "Flask, 32 threads": (f"{GUNICORN} --threads 32", "wsgi"),
}
# The locked route's path, and its phases of requests a second and seconds.
TRAFFIC = {
    "3 a second": ("/reports", [(3, BEFORE + DURING)]),
    "50 a second": ("/reports", [(50, BEFORE + DURING)]),
    "a burst of 100": ("/reports", [(2, BEFORE + 1), (1000, 0.1), (2, DURING - 1.1)]),
    "a late checkout": ("/reports?after=0.5", [(20, BEFORE + DURING)]),
}
COLUMNS = {"off": "no guard", "on": "the guard alone", "watch": "with `watch`"}


def incident(database, servers, path, phases, patience):
    """Returns the share of /products that each server served in time, during the lock."""

    def send(url, phases, timeout):
        return pool.submit(send_traffic, url, phases, timeout=timeout, keep_alive=False)

    with ThreadPoolExecutor(2 * len(servers)) as pool:
        steady = [(PRODUCTS_RATE, BEFORE + DURING)]
        products = [send(f"{each.url}/products", steady, TIMEOUT) for each in servers]
        for each in servers:
            send(each.url + path, phases, patience)
        time.sleep(BEFORE)
        with locked(database, "reports"):
            time.sleep(DURING)
    return [served(each.result(), BEFORE, BEFORE + DURING) for each in products]


def row(database, command, app, guards, traffic, patience):
    with ExitStack() as stack:
        servers = []
        for guard in guards:
            env = {"GUARD": guard, "DATABASE": database}
            servers.append(
                stack.enter_context(serve(command, f"benchmarks.database_apps:{app}", env))
            )
            servers[-1].get("/products").raise_for_status()
        return incident(database, servers, *traffic, patience)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="rows whose title has this text")
    parser.add_argument("--guards", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--patience", type=float, default=30, help="of the locked route's clients")
    args = parser.parse_args()
    print(f"| | {' | '.join(COLUMNS[each] for each in args.guards)} |")
    with postgres() as database:
        for server, (command, app) in SERVERS.items():
            for name, traffic in TRAFFIC.items():
                if args.only in (title := f"{server}, {name}"):
                    shares = row(database, command, app, args.guards, traffic, args.patience)
                    print(f"| {title} | {' | '.join(f'{x:.1%}' for x in shares)} |", flush=True)


if __name__ == "__main__":
    main()
