"""`guardrail load` sends requests to a URL at a given rate, and prints what became of them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import click
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from guardrail._durations import format_duration
from guardrail.cli.formatting import printable
from guardrail.cli.load_generator import (
    DEFAULT_MAX_CONNECTIONS,
    NOT_SENT,
    LoadSummary,
    RequestResult,
    send_traffic,
    summarise,
)
from guardrail.cli.terminal import (
    console,
    duration_option,
    grid,
    json_option,
    print_json,
    text,
    warn,
)

_MAX_RATE = 20_000
_MAX_REQUESTS = 5_000_000  # every result stays in memory


class _ProgressTracker:
    """Updates the progress bar, and keeps the results so that Ctrl-C still gives a summary."""

    def __init__(self, bar: Progress, duration: float) -> None:
        self._bar, self._duration = bar, duration
        self._task = bar.add_task("", total=duration)
        self.seconds = 0.0
        self.results: Sequence[RequestResult] = ()
        self._seen = self._served = self._refused = 0

    def __call__(self, seconds: float, results: Sequence[RequestResult]) -> None:
        self.seconds, self.results = min(seconds, self._duration), results
        new, self._seen = results[self._seen :], len(results)
        self._served += sum(1 for result in new if result.is_served)
        self._refused += sum(1 for result in new if result.reason)
        failed = self._seen - self._served - self._refused
        counts = f"{self._served:,} served, {self._refused:,} refused, {failed:,} failed"
        self._bar.update(self._task, completed=self.seconds, description=counts)


@click.command()
@click.argument("url")
@click.option(
    "--rate",
    "-r",
    type=click.FloatRange(0, _MAX_RATE, min_open=True),
    metavar="NUMBER",
    required=True,
    help="Requests a second, on average.",
)
@duration_option("--duration", "-d", default="10s", help="How long to send.")
@duration_option("--timeout", default="5s", help="When a client gives up.")
@click.option("--method", "-X", default="GET", show_default=True)
@click.option("--header", "-H", "headers", multiple=True, metavar='"NAME: VALUE"')
@click.option("--body", default="", help="The text to send with each request.")
@click.option("--keep-alive/--no-keep-alive", default=True, help="Reuse connections, or not.")
@click.option(
    "--max-connections", type=click.IntRange(1), default=DEFAULT_MAX_CONNECTIONS, show_default=True
)
@click.option("--insecure", is_flag=True, help="Do not verify the TLS certificate.")
@click.option("--seed", default=0, help="The same seed gives the same arrival times.")
@json_option
def load(
    url: str,
    rate: float,
    duration: float,
    headers: Sequence[str],
    body: str,
    insecure: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Send an open-loop load to a service of your own.

    Requests leave at random times at the given rate, however slowly the service answers.
    """
    if rate * duration > _MAX_REQUESTS:
        raise click.UsageError(f"that is over {_MAX_REQUESTS:,} requests; lower --duration")
    stderr = console(stderr=True)
    columns = BarColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        tracker = _ProgressTracker(bar, duration)
        try:
            send_traffic(
                url,
                [(rate, duration)],
                headers=_parse_headers(headers),
                body=body.encode(errors="surrogateescape"),
                verify=not insecure,
                on_progress=tracker,
                **options,
            )
        except KeyboardInterrupt:
            warn("stopped early; requests still under way are left out")
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from None
        except OSError as error:
            raise click.ClickException(f"cannot reach {url!r}: {error.strerror}") from None
    summary = summarise(tracker.results, tracker.seconds)
    if as_json:
        print_json(asdict(summary))
    else:
        _print_summary(summary)
    if NOT_SENT in summary.errors:
        warn("some requests were never sent; raise --max-connections or lower --timeout")
    if summary.sent and summary.unanswered == summary.sent:
        raise click.ClickException("no request was answered")


def _parse_headers(headers: Sequence[str]) -> dict[str, str]:
    parts = [header.partition(":") for header in headers]
    if not all(colon for _, colon, _ in parts):
        raise ValueError('write each header as "Name: value"')
    return {name.strip(): value.strip() for name, _, value in parts}


def _print_summary(summary: LoadSummary) -> None:
    def breakdown(counts: Mapping[Any, int]) -> str:
        return ", ".join(f"{what}: {number:,}" for what, number in counts.items())

    def latency(p50: float | None, p99: float | None) -> str:
        return "" if p50 is None else f"p50 {format_duration(p50)}, p99 {format_duration(p99)}"

    rows = grid()
    for _ in "number", "share":
        rows.add_column(justify="right")
    refused, failed = sum(summary.refusals.values()), sum(summary.failures.values())
    goodput = f"goodput {summary.goodput:,.1f}/s"
    refusal_latency = latency(summary.refusal_p50, summary.refusal_p99)
    for name, number, detail, percentiles in (
        ("Sent", summary.sent, f"in {format_duration(summary.seconds)}", ""),
        ("Served", summary.served, goodput, latency(summary.p50, summary.p99)),
        ("Refused", refused, breakdown(summary.refusals), refusal_latency),
        ("Failed", failed, breakdown(summary.failures), ""),
        ("Unanswered", summary.unanswered, breakdown(summary.errors), ""),
    ):
        share = f"{number / max(1, summary.sent):.0%}"
        cells = name, f"{number:,}", share, detail, percentiles
        rows.add_row(*map(text, cells), style="" if number else "dim")
    console().print(rows)
