"""Shows one slow service taking another down, and the same with a `Dependency`. From the root:

    python -m examples.cascade.run

It starts both services on loopback, takes about half a minute, and stops them.
"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import requests

from examples.serving import server

RATE = 20  # requests a second, to each route
PATIENCE = 2  # seconds, after which a client gives up
FAST, SLOW = 0.05, 3
PHASES = [  # a title, B's delay, and how long it lasts
    ("B is healthy", FAST, 2),
    ("B takes 3 s", SLOW, 6),
    ("B is back", FAST, 5),
    ("5 s later", FAST, 2),
]


class Shares(NamedTuple):
    """Of the requests sent, those that were answered in time."""

    products: float
    live: float
    fallback: float


class Cascade(NamedTuple):
    storefront: str
    recommender: str

    def set_delay(self, seconds):
        requests.put(f"{self.recommender}/delay/{seconds}", timeout=60).raise_for_status()

    def measure(self, seconds):
        """Sends at a steady rate, whether or not earlier requests have been answered."""
        count, began, asked = round(RATE * seconds), time.monotonic(), []
        with ThreadPoolExecutor(2 * RATE * (PATIENCE + 1)) as clients:
            for number in range(count):
                time.sleep(max(0, began + number / RATE - time.monotonic()))
                asked += [clients.submit(self._ask, p) for p in ("/products", "/recommendations")]
        answers = Counter(each.result() for each in asked)
        return Shares(*(answers[kind] / count for kind in Shares._fields))

    def _ask(self, path):
        with suppress(requests.RequestException):
            response = requests.get(self.storefront + path, timeout=PATIENCE)
            response.raise_for_status()
            return response.json().get("source", "products")
        return None


@contextmanager
def services(variant):
    """`variant` is "unguarded" or "guarded"."""
    b = "uvicorn examples.cascade.recommender:app --fd {fd} --log-level warning"
    a = (
        f"gunicorn examples.cascade.storefront:{variant} --bind fd://{{fd}} "
        "--workers 2 --threads 8 --preload --log-level warning"
    )
    with server(b) as recommender, server(a, RECOMMENDER_URL=recommender) as storefront:
        cascade = Cascade(storefront, recommender)
        cascade.set_delay(FAST)
        requests.get(f"{storefront}/products", timeout=60).raise_for_status()
        yield cascade


def main():
    for variant in ("unguarded", "guarded"):
        print(f"\n{variant:<14}{'/products':>11}{'live':>8}{'fallback':>10}", flush=True)
        with services(variant) as cascade:
            for title, delay, seconds in PHASES:
                cascade.set_delay(delay)
                products, live, fallback = cascade.measure(seconds)
                print(f"{title:<14}{products:>11.0%}{live:>8.0%}{fallback:>10.0%}", flush=True)


if __name__ == "__main__":
    main()
