"""One route turns slow; how much of another is served? Draws docs/isolation.png.

About four minutes. The servers mostly sleep, so the three of a row run side by side.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from matplotlib.figure import Figure

from examples.slow_route.traffic import Incident, served
from tests.support.servers import GUNICORN, ROOT, UVICORN, WAITRESS, serve

SETTLING = 7  # seconds
THREADS = f"{GUNICORN} --threads 8", "wsgi"
# The server, the app, the incident, and the cap that fits it.
ROWS = {
    "gunicorn, 8 threads, 3 s": (*THREADS, Incident(), 6),
    "the same, and it hangs": (*THREADS, Incident(takes=60), 6),
    "gunicorn, 4 sync workers, 3 s": (f"{GUNICORN} -w 4", "wsgi", Incident(rate=10), 3),
    "gevent, 50 connections, 3 s": (
        f"{GUNICORN} -k gevent --worker-connections 50",
        "wsgi",
        Incident(),
        37,
    ),
    "waitress, 8 threads, 3 s": (WAITRESS, "wsgi", Incident(), 6),
    "FastAPI, `def` handlers, 3 s": (UVICORN, "on_threads", Incident(), 30),
    "FastAPI, a pool of 10, 2 s": (UVICORN, "with_a_pool", Incident(takes=2, rate=8), 8),
}
COLUMNS = "no guard", "a cap chosen by hand", "guardrail, no arguments"


def products_of(command, app, incident, guard):
    with serve(command, f"examples.slow_route.app:{app}", {"GUARD": guard}) as server:
        server.get("/products")
        time.sleep(1)  # the other workers finish starting
        return incident.run(server.url)[0]


def draw(incident, bare, guarded, path):
    figure = Figure(figsize=(10, 3.1), dpi=110, layout="constrained")
    seconds, panels = range(incident.seconds), figure.subplots(1, 2, sharey=True)
    titles = "without guardrail", "with one line, and no settings"
    for axes, title, results in zip(panels, titles, (bare, guarded), strict=True):
        start, end = incident.before, incident.before + incident.during
        axes.axvspan(start, end, color="#e69f00", alpha=0.15, lw=0)
        axes.text((start + end) / 2, 107, "/reports takes 3 s, not 50 ms", ha="center", fontsize=9)
        shares = [100 * served(results, second, second + 1) for second in seconds]
        axes.bar(seconds, shares, 0.85, align="edge", color="#0072b2")
        axes.set(title=title, xlabel="seconds", xlim=(0, incident.seconds), ylim=(0, 118))
        axes.set_yticks([0, 50, 100])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("/products served in time, %")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default=ROOT / "docs/isolation.png")
    args = parser.parse_args()
    print(f"| | {' | '.join(COLUMNS)} |")
    for number, (title, (command, app, incident, cap)) in enumerate(ROWS.items()):
        with ThreadPoolExecutor() as pool:
            run = partial(products_of, command, app, incident)
            runs = list(pool.map(run, ["off", str(cap), "on"]))
        start, end = incident.before, incident.before + incident.during
        cells = (
            f"{served(x, start + SETTLING, end):.0%} ({served(x, start, end):.0%})" for x in runs
        )
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
        if not number:
            draw(incident, runs[0], runs[-1], args.plot)


if __name__ == "__main__":
    main()
