"""The size of a scrape of 2,000 routes, and what other requests notice while it is made."""

import http.client
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from guardrail import Breaker, Guardrail, Rule, WSGIGuardrail
from tests.support.servers import GUNICORN, UVICORN, serve

PATHS = [f"/api/v1/area{number}/items" for number in range(2000)]
OPTIONS = {"rules": dict.fromkeys(PATHS, Rule()), "metrics_path": "/metrics"}
SCRAPES = 9


async def empty_asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})


def empty_wsgi(environ, start_response):
    start_response("200 OK", [("Content-Length", "0")])
    return []


asgi, wsgi = Guardrail(empty_asgi, **OPTIONS), WSGIGuardrail(empty_wsgi, **OPTIONS)
with_breakers = Guardrail(empty_asgi, breaker=Breaker(), **OPTIONS)


def timed(port, path):
    """The seconds that a request takes on a new connection, and the size of its response."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        began = time.perf_counter()
        connection.request("GET", path)
        size = len(connection.getresponse().read())
        return time.perf_counter() - began, size


def measure(title, command, app):
    with serve(command, f"benchmarks.scrape:{app}") as server, ThreadPoolExecutor(1) as pool:
        usual, meanwhile, scrapes = [timed(server.port, path)[0] for path in PATHS], [], []
        for _ in range(SCRAPES):
            scrape = pool.submit(timed, server.port, "/metrics")
            while time.sleep(0.005) or not scrape.done():
                meanwhile.append(timed(server.port, PATHS[0])[0])
            scrapes.append(scrape.result())
    seconds, size = map(statistics.median, zip(*scrapes, strict=True))
    print(
        f"{title}: {size / 1000:.0f} KB in {seconds:.2f} s; other requests' median "
        f"{statistics.median(usual) * 1000:.1f} ms before, and "
        f"{statistics.median(meanwhile) * 1000:.1f} ms meanwhile "
        f"(longest {max(meanwhile) * 1000:.0f} ms)"
    )


if __name__ == "__main__":
    measure("uvicorn", UVICORN, "asgi")
    measure("uvicorn, a breaker on each route", UVICORN, "with_breakers")
    measure("gunicorn gthread", f"{GUNICORN} --threads 4", "wsgi")
    measure("gunicorn gevent", f"{GUNICORN} -k gevent", "wsgi")
