"""What responses show of the app's inside: each route's latency, and any queue that is growing."""

from collections import deque
from math import inf, sqrt
from typing import NamedTuple

_LEAST_SAMPLES = 10  # for any judgement; the mean of fewer is mostly chance
_LATENCY_MEMORY = 12  # responses; so one slow response cannot make a route late
_BASELINE_RISE = 0.05  # for each round of the requests in flight
_JITTER = 0.01  # seconds by which any latency varies

_GROWTH = 1.5  # of the requests in flight, from one stretch to the next
_FLAT = 1.35  # throughput grows by less, beyond doubt. With no queue it would keep pace
_ALIKE = 0.3  # latencies that vary by less, as a share of their mean, have shared a deep queue
_ROUGHLY_FLAT = 1.7  # and then throughput need be only this flat
_CLIMB = 1.2  # latency grows by more
_LEAST_QUEUE = 40  # requests, in flight or a second; fewer would take a limit too long to judge
_WORTH_MOVING = 0.2  # seconds of waiting; a shorter queue harms nobody where it is


class Latencies:
    """A sample of latencies: their number, their mean, and how unsure that mean is."""

    def __init__(self) -> None:
        self.count, self.least, self._sum, self._squares = 0, inf, 0.0, 0.0

    def add(self, latency: float) -> None:
        self.count += 1
        self.least = min(self.least, latency)
        self._sum += latency
        self._squares += latency * latency

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def spread(self) -> float:
        """Their standard deviation, as a share of their mean."""
        return sqrt(self.relative_variance * self.count)

    @property
    def relative_variance(self) -> float:
        """The mean's variance, as a share of its square."""
        return max(0.0, self._squares / self._sum**2 - 1 / self.count)


class QueueEstimate(NamedTuple):
    """A queue that was found: its requests, how fast it is served, and the earlier latency."""

    in_flight: int
    throughput: float
    latency: float
    baseline: float
    quickest: float  # of the latest latencies


class RouteLatency:
    """Requests that wait for a response in the app: one route's, or those of all routes."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.latency = self.baseline = 0.0  # lately, and when nothing delays it
        self.is_on_time = False  # if so, it waits in no queue, and no limit holds it back
        self._responses, self._is_known = 0, False
        self._latest = deque[float](maxlen=_LEAST_SAMPLES)
        self._before: tuple[float, Latencies] | None = None
        self._begin(0.0)

    def note_latency(self, latency: float) -> None:
        self._responses += 1
        self._latest.append(latency)
        self.latency += (latency - self.latency) / min(self._responses, _LATENCY_MEMORY)
        # It falls at once and rises slowly, so that a growing queue does not pass for the norm.
        risen = self.baseline + (self.baseline + _JITTER) * _BASELINE_RISE / (self.in_flight + 1)
        self.baseline = min(self.latency, risen) if self._is_known else self.latency
        # The quickest respond first, so it takes a whole round to know.
        self._is_known |= self._responses > max(_LEAST_SAMPLES, self.in_flight)

    def delay(self) -> float:
        """How much later than it can it has been responding, if that is more than chance."""
        return self.latency - self.baseline if self.is_late(self.latency) else 0.0

    def is_late(self, latency: float) -> bool:
        """Whether that is much later than it can respond, or too little is known to say."""
        return self._responses < _LEAST_SAMPLES or latency > 2 * self.baseline + _JITTER

    def suspected_queue(self, now: float, is_of_the_cpu: bool = False) -> QueueEstimate | None:
        """The queue that would explain its delay. Only a limit can show whether there is one."""
        if self.delay() < _WORTH_MOVING or self.in_flight < 2:
            return None
        seconds = now - self._began
        is_measured = self._sample.count >= _LEAST_SAMPLES and seconds
        throughput = self._sample.count / seconds if is_measured else self.in_flight / self.latency
        earlier = self.baseline if is_of_the_cpu else max(self.baseline, self.latency / 4)
        return QueueEstimate(self.in_flight, throughput, earlier, self.baseline, min(self._latest))

    def find_queue(self, now: float, latency: float) -> QueueEstimate | None:
        """Looks for requests in flight and latency that climb together, at a flat throughput."""
        sample, seconds = self._sample, now - self._began
        sample.add(latency)
        if sample.count < _LEAST_SAMPLES:
            return None
        if self.in_flight <= self._began_with:
            self._begin(now)
        if self.in_flight < _GROWTH * max(1, self._began_with):
            return None
        before, throughput = self._before, sample.count / max(seconds, 1e-6)
        self._before = throughput, sample
        self._begin(now)
        if before is None:
            return None
        noise = sqrt(sample.relative_variance + before[1].relative_variance)
        # A deep queue makes latencies alike, however uneven the work, and so its throughput.
        are_alike = sample.spread < _ALIKE
        is_flat = (
            1 / 2 < throughput / before[0] < (_ROUGHLY_FLAT if are_alike else _FLAT - 2 * noise)
        )
        is_long = self.in_flight / throughput - before[1].mean > _WORTH_MOVING
        if (
            is_flat
            and is_long
            and max(self.in_flight, throughput) >= _LEAST_QUEUE
            and sample.mean > _CLIMB * before[1].mean
        ):
            return QueueEstimate(
                self.in_flight, throughput, before[1].mean, self.baseline, min(self._latest)
            )
        return None

    def _begin(self, now: float) -> None:
        self._began, self._began_with, self._sample = now, self.in_flight, Latencies()
