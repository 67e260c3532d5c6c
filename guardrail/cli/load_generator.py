"""The load generator behind `guardrail load`, the demo and the benchmarks.

It is open loop: requests leave at Poisson times whatever became of the earlier ones, and latency
counts from the scheduled time. A client that waited its turn would slow down with the server, and
so hide the very overload that it is there to show.
"""

import asyncio
import math
import random
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from guardrail.cli.load_request import LoadRequest, Reply

DEFAULT_MAX_CONNECTIONS = 4096
TIMED_OUT, NOT_SENT = "timed out", "no free connection"
_PROGRESS_INTERVAL = 0.1
_SPARE_DESCRIPTORS = 128


class RequestResult(NamedTuple):
    """The outcome and the timing of one request."""

    sent_at: float  # as scheduled, in seconds from the start
    status: int | None  # None: no whole response came in time
    reason: str | None  # the Guardrail-Reason header
    latency: float  # from `sent_at` to the last byte, or to giving up
    error: str | None = None  # why there is no status

    @property
    def is_served(self) -> bool:
        """Whether the app served the request, with a status below 400. A fallback is not served."""
        return self.status is not None and self.status < 400 and self.reason is None


ProgressCallback = Callable[[float, Sequence[RequestResult]], object]


@dataclass(frozen=True, slots=True)
class LoadSummary:
    """The totals of a run. A request counts in `served`, `refusals`, `failures` or `errors`."""

    seconds: float
    sent: int
    served: int
    goodput: float  # requests served per second
    refusals: Mapping[str, int]  # by reason
    failures: Mapping[int, int]  # the app's own 4xx and 5xx, by status
    unanswered: int
    errors: Mapping[str, int]  # requests with no response, by cause
    p50: float | None  # latency of the served requests, in seconds
    p99: float | None
    refusal_p50: float | None
    refusal_p99: float | None


def send_traffic(
    url: str,
    phases: Sequence[tuple[float, float]],
    *,
    timeout: float = 5.0,
    keep_alive: bool = True,
    on_progress: ProgressCallback | None = None,
    seed: int = 0,
    max_connections: int = DEFAULT_MAX_CONNECTIONS,
    method: str = "GET",
    headers: Mapping[str, str] | None = None,
    body: bytes = b"",
    verify: bool = True,
    stop: threading.Event | None = None,
) -> list[RequestResult]:
    """Sends `phases` of (requests a second, seconds), and returns the results in sending order.

    `on_progress` gets the seconds gone and the results so far, in finishing order, ten times a
    second. Setting `stop` ends the run, and drops the requests that are under way.
    Raises ValueError for a bad argument, and OSError for an unknown host.
    """
    # Imported late, so that the other commands start without aiohttp.
    from guardrail.cli.load_request import LoadRequest

    if not all(0 <= number < math.inf for phase in phases for number in phase):
        raise ValueError("a phase's rate and seconds must be finite, and 0 or more")
    if not (timeout > 0 and max_connections > 0):
        raise ValueError("timeout and max_connections must be above 0")
    request = LoadRequest(url, method, headers or {}, body, verify)
    load = _LoadRun(request, keep_alive, _reserve_descriptors(max_connections), timeout)
    times, duration = arrival_times(phases, seed), sum(seconds for _, seconds in phases)
    asyncio.run(load.run(times, duration, on_progress, stop or threading.Event()))
    return sorted(load.results, key=lambda result: result.sent_at)


def arrival_times(phases: Iterable[tuple[float, float]], seed: int) -> Iterator[float]:
    """Yields Poisson arrival times, in seconds from the start, for phases of (rate, seconds)."""
    rng, start = random.Random(seed), 0.0
    for rate, seconds in phases:
        at, start = start, start + seconds
        while rate and (at := at + rng.expovariate(rate)) < start:
            yield at


def summarise(results: Sequence[RequestResult], seconds: float) -> LoadSummary:
    """Adds up the results of requests that were sent over a period of `seconds`."""
    served = sorted(result.latency for result in results if result.is_served)
    refused = sorted(result.latency for result in results if result.reason)
    errors = Counter(result.error or TIMED_OUT for result in results if result.status is None)
    failures = Counter(r.status for r in results if r.status and not (r.reason or r.is_served))
    return LoadSummary(
        seconds=seconds,
        sent=len(results),
        served=len(served),
        goodput=len(served) / seconds if seconds else 0.0,
        refusals=dict(Counter(result.reason for result in results if result.reason).most_common()),
        failures=dict(failures.most_common()),
        unanswered=errors.total(),
        errors=dict(errors.most_common()),
        p50=percentile(served, 0.5),
        p99=percentile(served, 0.99),
        refusal_p50=percentile(refused, 0.5),
        refusal_p99=percentile(refused, 0.99),
    )


def percentile(ascending: Sequence[float], quantile: float) -> float | None:
    """Returns the nearest-rank percentile of sorted values, for a quantile from 0 to 1."""
    return ascending[max(0, math.ceil(quantile * len(ascending)) - 1)] if ascending else None


class _LoadRun:
    """One run of the generator, which sends requests on schedule and collects their results."""

    def __init__(
        self, request: "LoadRequest", keep_alive: bool, max_connections: int, timeout: float
    ) -> None:
        self._sender, self._timeout = request.sender(keep_alive), timeout
        self._connections = asyncio.Semaphore(max_connections)
        self.results: list[RequestResult] = []

    async def run(
        self,
        times: Iterable[float],
        duration: float,
        on_progress: ProgressCallback | None,
        stop: threading.Event,
    ) -> None:
        """Sends a request at each of `times`, reporting progress until done or stopped."""
        self._now = asyncio.get_running_loop().time
        self._start = self._now()
        sending = asyncio.create_task(self._send_all(times, duration))
        try:
            while not (sending.done() or stop.is_set()):
                await asyncio.wait([sending], timeout=_PROGRESS_INTERVAL)
                if on_progress:
                    on_progress(self._now() - self._start, self.results)
        finally:
            sending.cancel()
            await asyncio.wait([sending])
        if not sending.cancelled():
            sending.result()

    async def _send_all(self, times: Iterable[float], duration: float) -> None:
        async with self._sender as send, asyncio.TaskGroup() as requests:
            for number, at in enumerate(times):
                # Yield now and then even when behind schedule, so that responses are read.
                if (delay := self._start + at - self._now()) > 0 or number % 64 == 0:
                    await asyncio.sleep(delay)
                requests.create_task(self._measure(send, at))
            await asyncio.sleep(self._start + duration - self._now())

    async def _measure(self, send: Callable[[], Awaitable["Reply"]], at: float) -> None:
        due, status, reason = self._start + at, None, None
        error: str | None = NOT_SENT
        with suppress(TimeoutError):
            async with asyncio.timeout_at(due + self._timeout), self._connections:
                error = TIMED_OUT
                status, reason, error = await send()
        self.results.append(RequestResult(at, status, reason, self._now() - due, error))


def _reserve_descriptors(wanted: int) -> int:
    """Raises the open-file limit as far as needed and allowed. Returns how many connections fit."""
    try:
        import resource
    except ImportError:  # Windows
        return wanted
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(OSError, ValueError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(1, soft - _SPARE_DESCRIPTORS)
