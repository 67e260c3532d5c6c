"""The calls that a cold route's backend gets in each second, without and with a warm-up."""

import http.client
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.cold_apps import CAP, RATE
from tests.support.servers import UVICORN, serve

WARM_UP, SECONDS, CLIENTS = 9, 12, 60


def keep_calling(server, path, until):
    """Returns when each call that was served reached the backend."""
    times = []
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        while time.monotonic() < until:
            connection.request("GET", path)
            response = connection.getresponse()
            body = response.read()
            if response.status == 200:
                times.append(float(body))
            else:
                time.sleep(0.05)
    return times


def measure(path, warm_up):
    env = {"WARM_UP": f"{warm_up}s" if warm_up else ""}
    with serve(f"{UVICORN} --workers 2", "benchmarks.cold_apps:cold", env) as server:
        server.get("/healthz")
        time.sleep(2)  # for the other worker
        until = time.monotonic() + SECONDS + 0.5
        with ThreadPoolExecutor(CLIENTS) as pool:
            found = pool.map(lambda _: keep_calling(server, path, until), range(CLIENTS))
            times = sorted(each for own in found for each in own)
    counts = Counter(int(each - times[0]) for each in times)
    return [counts[second] for second in range(SECONDS)]


def main():
    for title, path in (f"a cap of {CAP}", "/cap"), (f"{RATE} a second", "/rate"):
        for warm_up in None, WARM_UP:
            counts = "".join(f"{count:5}" for count in measure(path, warm_up))
            print(f"{title:14} warm_up={warm_up!s:5}{counts}", flush=True)


if __name__ == "__main__":
    main()
