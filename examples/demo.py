"""Shows one slow route with and without the guard, and then a shop with a cap and a breaker.

python -m examples.demo [--flask] [--dashboard] [--port PORT]
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import click
from rich.text import Text

from examples.slow_route import run as slow_route
from guardrail._durations import format_duration
from guardrail.cli.dashboard.app import Dashboard
from guardrail.cli.formatting import describe_cause, format_state
from guardrail.cli.load_generator import send_traffic, summarise
from guardrail.cli.report import STATE_STYLES
from guardrail.cli.server_discovery import attach_to_one
from guardrail.cli.sources import ThisHost
from guardrail.cli.terminal import console, duration_option, text

ROOT = Path(__file__).parents[1]
UVICORN = "uvicorn examples.fastapi_app.app:app --port {port} --workers 2 --no-access-log"
GUNICORN = "gunicorn examples.flask_app.app:app -b 127.0.0.1:{port} --workers 2 --threads 8"
PRODUCTS, REPORTS, RECOMMENDATIONS = "/products", "/reports/7", "/recommendations"
USUAL_RATES = {PRODUCTS: 30, REPORTS: 2, RECOMMENDATIONS: 30}
PORT = click.IntRange(0, 65535)
TIMEOUT = 60  # seconds, for a step that takes two or three on an idle machine

screen = console()


class Shop:
    """A client for the running example shop, which also reads its guard's state."""

    def __init__(self, port: int) -> None:
        self.port = port
        self._seconds = 0
        self._last_transition_at = 0.0

    def request(self, method: str, path: str) -> str:
        """Sends one request, and returns its status, refusal headers and body as one line."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            names = [
                name for name in ("Guardrail-Reason", "Retry-After") if name in response.headers
            ]
            fields = [f"{name}: {response.headers[name]}" for name in names]
            return "  ".join([str(response.status), *fields, response.read().decode().strip()])

    def snapshot(self):
        with attach_to_one(str(self.port)) as server:
            return server.snapshot

    def load_for_one_second(self, reported_path: str, rate: int | None = None) -> list[str]:
        """Loads every route, reports on one, and returns the states that a breaker entered."""
        rates = USUAL_RATES | ({reported_path: rate} if rate else {})
        self._seconds += 1

        def send(path):
            url, seed = f"http://127.0.0.1:{self.port}{path}", self._seconds * 100 + len(path)
            return summarise(send_traffic(url, [(rates[path], 1)], seed=seed), 1)

        with ThreadPoolExecutor() as pool:
            summaries = dict(zip(rates, pool.map(send, rates), strict=True))
        screen.print(summary_line(reported_path, summaries[reported_path], summaries[PRODUCTS]))
        transitions = [
            each for each in self.snapshot().transitions if each.at > self._last_transition_at
        ]
        for transition in transitions:
            self._last_transition_at = transition.at
            message = f"  breaker {format_state(transition.new)}: {describe_cause(transition)}"
            screen.print(text(message, STATE_STYLES.get(transition.new, "bold red")))
        return [transition.new for transition in transitions]

    def load_until_breaker(self, state: str) -> None:
        deadline = time.monotonic() + TIMEOUT
        while state not in self.load_for_one_second(RECOMMENDATIONS):
            if time.monotonic() > deadline:
                raise click.ClickException(f"the breaker never became {state}")


def summary_line(path, summary, products) -> Text:
    """Formats one second's counts for a route, beside those of the products route."""
    failed = sum(summary.failures.values()) + summary.unanswered
    parts = [(summary.served, "served", "green"), (failed, "failed", "red")]
    parts += [(n, f"refused ({reason})", "yellow") for reason, n in summary.refusals.items()]
    counts = Text(", ").join(text(f"{n} {what}", style) for n, what, style in parts if n)
    if summary.refusal_p50 is not None:
        counts.append(f" in {format_duration(summary.refusal_p50)}")
    counts.pad_right(max(0, 48 - len(counts)))
    aside = f"  {PRODUCTS}: {products.served} of {products.sent} served"
    return Text.assemble("  ", counts, text("" if path == PRODUCTS else aside, "dim"))


def heading(message: str) -> None:
    screen.print(f"\n{message}", style="bold")


def run_scenario(shop: Shop) -> None:
    """Overloads a capped route, then takes a breaker through an outage and a recovery."""
    heading("1. GET /reports/{id} takes 300 ms and has a cap of 4. It gets 50 requests a second.")
    for _ in range(3):
        shop.load_for_one_second(REPORTS, rate=50)

    heading("2. GET /recommendations has a breaker. Its recommender works, then goes down.")
    shop.load_for_one_second(RECOMMENDATIONS)
    shop.request("PUT", "/outage")
    shop.load_until_breaker("open")
    screen.print(text(f"  a client gets: {shop.request('GET', RECOMMENDATIONS)}", "dim"))

    heading("3. After a 2 s cool-down the breaker lets a probe through. It is still down.")
    shop.load_until_breaker("open")

    heading("4. The recommender comes back.")
    shop.request("DELETE", "/outage")
    shop.load_until_breaker("closed")
    shop.load_for_one_second(RECOMMENDATIONS)


@contextmanager
def listening_on(port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise click.ClickException(f"cannot listen on port {port}: {error.strerror}") from None


@contextmanager
def running_shop(command: str, port: int) -> Iterator[Shop]:
    """Runs the example shop, whose own files lie in a temporary folder."""
    with listening_on(port), socket.create_server(("127.0.0.1", port)) as probe:
        shop = Shop(probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", *command.format(port=shop.port).split()],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": folder, "XDG_RUNTIME_DIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            if not wait_until_ready(shop, server):
                raise click.ClickException(f"no server started:\n{Path(log.name).read_text()}")
            yield shop
        finally:
            stop(server)


def wait_until_ready(shop: Shop, server: subprocess.Popen) -> bool:
    deadline = time.monotonic() + TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            return shop.request("GET", PRODUCTS).startswith("200")
        time.sleep(0.05)
    return False


def stop(server: subprocess.Popen) -> None:
    """Asks the server to stop, then kills whatever is left of its process group."""
    try:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(5)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextmanager
def running_dashboard(shop: Shop, port: int) -> Iterator[str]:
    with listening_on(port):
        page = Dashboard(ThisHost(str(shop.port)), port)
    thread = threading.Thread(target=page.run, daemon=True)
    thread.start()
    try:
        yield page.url
    finally:
        page.stop()
        thread.join()


@click.command(help=__doc__.partition("\n")[0])
@click.option("--flask", is_flag=True, help="Flask under gunicorn, not FastAPI under uvicorn.")
@click.option("--dashboard", is_flag=True, help="Stay up with the dashboard, and keep cycling.")
@duration_option("--for", "duration", default="15m", help="With --dashboard, when to stop.")
@click.option("--port", type=PORT, default=0, help="The shop's port. By default, a free one.")
@click.option("--dashboard-port", type=PORT, default=0, help="The same, for the dashboard.")
def main(flask: bool, dashboard: bool, duration: float, port: int, dashboard_port: int) -> None:
    for signal_number in signal.SIGTERM, signal.SIGHUP, signal.SIGALRM:
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if not dashboard:
            slow_route.show(slow_route.FLASK if flask else slow_route.FASTAPI)
            heading("Now with rules.")
        shop = stack.enter_context(running_shop(GUNICORN if flask else UVICORN, port))
        kind = "Flask under gunicorn" if flask else "FastAPI under uvicorn"
        screen.print(f"A shop ({kind}, 2 workers) is on http://127.0.0.1:{shop.port}.")
        screen.print(f"In another terminal, `guardrail status --server {shop.port}` shows it.")
        screen.print("Each line of counts is one second of real requests.")
        if not dashboard:
            run_scenario(shop)
            heading("Done. Add --dashboard to watch this in a browser.")
            return
        url = stack.enter_context(running_dashboard(shop, dashboard_port))
        signal.setitimer(signal.ITIMER_REAL, duration)
        while True:
            click.secho(f"\nDashboard (Ctrl-C stops the demo): {url}", fg="cyan", bold=True)
            try:
                run_scenario(shop)
            except click.ClickException as error:  # an override from the page can hold it up
                screen.print(text(f"  {error.message}; starting again", "dim"))
                shop.request("DELETE", "/outage")
            heading("5. A quiet spell.")
            for _ in range(5):
                shop.load_for_one_second(PRODUCTS)


if __name__ == "__main__":
    main()
