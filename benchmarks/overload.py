"""Goodput against offered load, fairness, and harmless traffic. Draws docs/overload.png.

Linux, two idle cores, about 12 minutes. Each server can do 100 requests a second on the first
core. Its clients are on the last.
"""

import argparse
import os
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from matplotlib.figure import Figure

from guardrail.cli.load_generator import send_traffic, summarise
from tests.support.nginx import nginx_before
from tests.support.servers import GUNICORN, ROOT, UVICORN, serve

CAPACITY, TIMEOUT, LONG_TIMEOUT = 100, 1.0, 30.0
CALM, SETTLING, MEASURED = 2, 3, 5  # seconds
LOADS = (0.9, 1.5, 3, 10)
CORES = sorted(os.sched_getaffinity(0))
POOL = UVICORN, "apps:asgi", "/pool"
SYNC = f"{GUNICORN} -w 4", "apps:wsgi", "/sleep"
SERVERS = {
    "uvicorn, 10 ms of CPU": (UVICORN, "apps:asgi", "/cpu"),
    "uvicorn, 100 ms in a pool of 10": POOL,
    "gunicorn, 4 sync workers, 40 ms": SYNC,
    "Django, nginx, a Unix socket": (
        "gunicorn {app} -b unix:{socket} -w 4",
        "django_site:application",
        "/sleep",
    ),
}
# The guard, and its line's style.
CONTENDERS = {
    "no guard": ("none", {"color": "#888888", "marker": "x"}),
    "a fixed cap of 20": ("fixed cap", {"color": "#e69f00", "marker": "s", "linestyle": "--"}),
    "guardrail, no arguments": ("defaults", {"color": "#0072b2", "marker": "o", "lw": 2.5}),
}


@contextmanager
def url_of(command, app, path, guard):
    with ExitStack() as stack:
        os.sched_setaffinity(0, CORES[:1])
        server = stack.enter_context(serve(command, f"benchmarks.{app}", {"GUARD": guard}))
        os.sched_setaffinity(0, CORES[-1:])
        server.get("/empty")
        time.sleep(0.5)  # the other workers finish starting
        url = server.url
        if server.socket_path:
            url = stack.enter_context(nginx_before(server.socket_path, stamps=False))
        yield url + path


def measured(results):
    return [result for result in results if result.sent_at >= CALM + SETTLING]


def flood(url, load):
    phases = [(CAPACITY / 2, CALM), (CAPACITY * load, SETTLING + MEASURED)]
    return summarise(measured(send_traffic(url, phases, timeout=TIMEOUT)), MEASURED)


def served(results):
    return sum(result.is_served for result in results) / len(results)


def quiet_clients(url):
    def client(number):  # uvicorn believes this header from loopback
        headers = {"X-Forwarded-For": f"192.0.2.{number}"}
        phases = [(3, CALM + SETTLING + MEASURED)]
        return measured(send_traffic(url, phases, timeout=TIMEOUT, headers=headers, seed=number))

    with ThreadPoolExecutor(11) as pool:
        pool.submit(flood, url, 3)
        return served([result for each in pool.map(client, range(1, 11)) for result in each])


def surge(url):
    return served(send_traffic(url, [(50, 1), (200, 2), (50, 3)], timeout=LONG_TIMEOUT))


def burst(url):
    return served(send_traffic(url, [(10, 1), (4000, 0.1), (10, 2)], timeout=LONG_TIMEOUT))


def batch_job(url):
    def is_served():
        try:
            with urllib.request.urlopen(url, timeout=LONG_TIMEOUT):
                return True
        except urllib.error.HTTPError as refusal:
            refusal.close()
            return False

    with ThreadPoolExecutor(200) as pool:
        return sum(pool.map(lambda _: is_served(), range(800))) / 800


SHARES = {
    "10 quiet clients, beside one that floods a pool at 3x": (quiet_clients, POOL),
    "twice the capacity for 2 s": (surge, SYNC),
    "a burst of 400 requests": (burst, SYNC),
    "a batch job with 200 connections": (batch_job, SYNC),
}


def draw(floods, shares, path):
    figure = Figure(figsize=(11.5, 6), dpi=110, layout="constrained")
    upper, lower = figure.subfigures(2, 1, height_ratios=(3, 2))
    panels, bars = upper.subplots(1, len(floods), sharey=True), lower.subplots()
    for axes, (title, lines) in zip(panels, floods.items(), strict=True):
        axes.set(xscale="log", ylim=(-4, 110), xlabel="offered load / capacity")
        axes.set_title(title, fontsize=11)
        axes.set_xticks(LOADS, [f"{load:g}x" for load in LOADS])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        for name, summaries in lines.items():
            axes.plot(LOADS, [s.goodput for s in summaries], label=name, **CONTENDERS[name][1])
    panels[0].set_ylabel("served in time, % of capacity")
    for number, (name, (_, style)) in enumerate(CONTENDERS.items()):
        places = [row + 0.28 * (number - 1) for row in range(len(shares))]
        drawn = bars.barh(places, [100 * each[name] for each in shares.values()], 0.26)
        for bar in drawn:
            bar.set_color(style["color"])
        bars.bar_label(drawn, fmt="%.0f%%", fontsize=8, padding=2)
    bars.set_yticks(range(len(shares)), shares)
    bars.set(xlim=(0, 108), xlabel="% of those requests served in time")
    bars.invert_yaxis()
    for axes in *panels, bars:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default=ROOT / "docs/overload.png")
    args = parser.parse_args()
    floods, shares = {}, {}
    print(f"| served in time | {' | '.join(CONTENDERS)} |")
    for title, (traffic, server) in SHARES.items():
        for name, (guard, _) in CONTENDERS.items():
            with url_of(*server, guard) as url:
                shares.setdefault(title, {})[name] = traffic(url)
        print(f"| {title} | {' | '.join(f'{s:.0%}' for s in shares[title].values())} |", flush=True)
    for title, server in SERVERS.items():
        print(f"\n| {title} | {' | '.join(f'{load:g}x' for load in LOADS)} |")
        for name, (guard, _) in CONTENDERS.items():
            summaries = floods.setdefault(title, {})[name] = []
            for load in LOADS:
                with url_of(*server, guard) as url:
                    summaries.append(flood(url, load))
            cells = [
                f"{s.goodput:.0f}%, {1000 * s.p99:.0f} ms" if s.served else "0%" for s in summaries
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    draw(floods, shares, args.plot)


if __name__ == "__main__":
    main()
