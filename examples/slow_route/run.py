"""Takes one app through the incident twice, side by side: without guardrail, and with one line.

python -m examples.slow_route.run
"""

import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from rich.text import Text

from examples.serving import server
from examples.slow_route.traffic import TIMEOUT, Incident, served
from guardrail.cli.terminal import console, text

FLASK = "gunicorn examples.slow_route.app:wsgi -b fd://{fd} --threads 8"
FASTAPI = "uvicorn examples.slow_route.app:on_threads --fd {fd} --no-access-log"
INCIDENT = Incident(before=2, during=9, after=3, rate=40)
WIDTH = 20

screen = console()


def bar(share: float) -> Text:
    filled = round(share * WIDTH)
    cells = text("█" * filled, "green"), text("·" * (WIDTH - filled), "red")
    return Text.assemble(*cells, f" {share:4.0%}   ")


def show(command: str = FLASK) -> None:
    """Prints a line for each second, once all its clients have a response or are gone."""
    screen.print(
        "One slow route. A dependency of /reports goes from 50 ms to 3 s. "
        "/products never calls it.",
        style="bold",
    )
    results: dict[str, list] = {"off": [], "on": []}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        log = stack.enter_context(open(Path(folder, "log"), "w+"))
        env = {"TMPDIR": folder, "XDG_RUNTIME_DIR": folder}
        urls = [stack.enter_context(server(command, log, GUARD=each, **env)) for each in results]
        for url in urls:
            urllib.request.urlopen(f"{url}/products", timeout=60).close()
        pool, began = stack.enter_context(ThreadPoolExecutor()), time.monotonic()
        for guard, url in zip(results, urls, strict=True):
            pool.submit(INCIDENT.run, url, lambda _, done, key=guard: results.update({key: done}))
        screen.print("  /products served in time:")
        screen.print(f"        {'without guardrail':{WIDTH + 8}}with one line")
        notes = {INCIDENT.before: "turns slow", INCIDENT.before + INCIDENT.during: "recovers"}
        for second in range(INCIDENT.seconds):
            time.sleep(max(0, began + second + 1.3 + TIMEOUT - time.monotonic()))
            bars = (bar(served(each, second, second + 1)) for each in results.values())
            screen.print(Text.assemble(f"  {second:2} s  ", *bars, notes.get(second, "")))
        for line in Path(log.name).read_text().splitlines():
            if "is isolated" in line or "isolation of" in line:
                screen.print(text(f"  the log: {line.partition('] ')[2]}", "dim"))


if __name__ == "__main__":
    show()
