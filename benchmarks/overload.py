"""Goodput and p99 against offered load, with and without guards. Draws docs/overload.png.

Linux, two idle cores, about 13 minutes. Each server can do 100 requests a second on the first
core, and its clients, on the last, give up after a second.
"""

import argparse
import os
import time

from matplotlib.figure import Figure

from guardrail.cli.load_generator import send_traffic, summarise
from tests.support.servers import GUNICORN, ROOT, UVICORN, serve

CAPACITY, TIMEOUT = 100, 1.0
CALM, SETTLING, MEASURED = 2, 3, 5  # seconds
LOADS = (0.5, 0.9, 1.5, 3, 10)
CORES = sorted(os.sched_getaffinity(0))
SCENARIOS = {
    "uvicorn, 10 ms of CPU": (UVICORN, "asgi", "/cpu"),
    "uvicorn, 100 ms in a pool of 10": (UVICORN, "asgi", "/pool"),
    "gunicorn, 4 sync workers, 40 ms": (f"{GUNICORN} -w 4", "wsgi", "/sleep"),
}
# The guard, a flag for uvicorn, and the line's style.
CONTENDERS = {
    "no guard": ("none", "", {"color": "#888888", "marker": "x"}),
    "--limit-concurrency 20": (
        "none",
        "--limit-concurrency 20",
        {"color": "#cc79a7", "marker": "^"},
    ),
    "a fixed cap of 20": ("fixed cap", "", {"color": "#e69f00", "marker": "s", "linestyle": "--"}),
    "guardrail, no arguments": ("defaults", "", {"color": "#0072b2", "marker": "o", "lw": 2.5}),
}


def measure(command, app, path, guard, load):
    os.sched_setaffinity(0, CORES[:1])
    with serve(command, f"benchmarks.apps:{app}", {"GUARD": guard}) as server:
        os.sched_setaffinity(0, CORES[-1:])
        server.get("/empty")
        time.sleep(0.5)  # the other workers finish starting
        phases = [(CAPACITY / 2, CALM), (CAPACITY * load, SETTLING + MEASURED)]
        records = send_traffic(server.url + path, phases, timeout=TIMEOUT)
    return summarise([record for record in records if record.sent_at >= CALM + SETTLING], MEASURED)


def draw(results, path):
    figure = Figure(figsize=(11, 5.6), dpi=110, layout="constrained")
    grid = figure.subplots(2, len(results), sharex=True, sharey="row", squeeze=False)
    for (goodput, tail), (title, lines) in zip(grid.T, results.items(), strict=True):
        goodput.set(title=title, ylim=(-4, 110))
        tail.set(xscale="log", yscale="log", ylim=(10, 1300), xlabel="offered load / capacity")
        tail.set_xticks(LOADS, [f"{load:g}x" for load in LOADS])
        tail.set_yticks([10, 30, 100, 300, 1000], ["10", "30", "100", "300", "1000"])
        tail.minorticks_off()
        for name, summaries in lines.items():
            style = CONTENDERS[name][2]
            goodput.plot(LOADS, [each.goodput for each in summaries], label=name, **style)
            tail.plot(LOADS, [1000 * (each.p99 or float("nan")) for each in summaries], **style)
        for axes in goodput, tail:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
    grid[0, 0].set_ylabel("served in time, % of capacity")
    grid[1, 0].set_ylabel("p99 of those served, ms")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default=ROOT / "docs/overload.png")
    args = parser.parse_args()
    results = {}
    for title, (command, app, path) in SCENARIOS.items():
        print(f"\n| {title} | {' | '.join(f'{load:g}x' for load in LOADS)} |")
        for name, (guard, flag, _) in CONTENDERS.items():
            if flag and command != UVICORN:
                continue
            summaries = [measure(f"{command} {flag}", app, path, guard, load) for load in LOADS]
            results.setdefault(title, {})[name] = summaries
            cells = [
                f"{each.goodput:.0f}%, {1000 * each.p99:.0f} ms" if each.served else "0%"
                for each in summaries
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    draw(results, args.plot)


if __name__ == "__main__":
    main()
