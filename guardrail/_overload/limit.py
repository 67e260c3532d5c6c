"""The adaptive concurrency limit. It only holds requests back, so a wrong guess refuses nobody.

It alternates between a low value and twice that, and compares the latencies. In a queue, latency
doubles with the requests in flight; with no queue it stays the same. That one comparison shows
whether there is a queue at all, and steers the limit to where the queue begins.
"""

from dataclasses import dataclass, field
from math import exp, log, sqrt

from guardrail._overload.latency import Latencies, QueueEstimate

_LEAST_SAMPLES = 12  # in a phase; enough to see a doubling, unless latencies are very uneven
# The slope is that of log latency over log concurrency: 1 in a queue, and 0 without one.
_WANTED_SLOPE = 0.92  # the low value is then just short of where the queue begins
_HEADROOM = 2 / 3  # deviations of the slope: uneven work needs a longer queue to keep a pool busy
_UNEVEN = 0.5  # the spread at the low value; a queue of any depth makes latencies more alike
_GAIN = 0.6  # steps of about 5% there, which cost no throughput to speak of
_SURE = 0.05  # the variance of a slope at which it moves the limit half as far
# The evidence is a log-likelihood ratio: for a queue, against none. No one comparison decides, as
# a latency that rises for another reason would pass one from low to high.
_MOST_AT_ONCE, _CONFIRMED, _MOST_EVIDENCE = 4.0, 6.0, 20.0
_EXPECTED = 20  # responses; chance alone rarely halves so many
_BUSY = 0.85  # of what Little's law asks for the usual throughput; it falls no further
_HELPED = 1.5  # a doubled limit that was the bottleneck raises throughput by more
_UNUSED_FOR = 2.0  # seconds; or latencies, or times for `_EXPECTED` responses, if those are longer


@dataclass(slots=True)
class _Phase:
    """The requests that were admitted under one value."""

    began: float
    value: int
    is_high: bool
    latencies: Latencies = field(default_factory=Latencies)
    concurrency: float = 0.0  # their mean, as they started
    cancelled: int = 0
    joined: int = 0


class ConcurrencyLimit:
    """How many requests may wait for a response at once, among the routes that are delayed."""

    def __init__(self, now: float, queue: QueueEstimate, covered: int) -> None:
        """It `covered` so many requests at first: those of all routes that are known to be late."""
        share = covered / queue.in_flight
        self.queue, self.latency = queue, queue.latency  # the latter at the low value
        self.was_confirmed = self._was_cut = False
        self._served_nobody = False  # in time. Then the throughput that it began with was useless
        self._quickest = queue.quickest  # of the last phase's latencies
        self._throughput = min(1.0, share) * queue.throughput
        self._most_throughput = max(1.0, share) * queue.throughput
        self._low = max(1.0, 2 * queue.throughput * queue.latency)  # twice what Little's law asks
        # The cut is the first comparison: unless throughput changes, there was a queue.
        self._evidence = _MOST_AT_ONCE if min(covered, queue.in_flight) > 2 * self._low else 0.0
        self._falls = self._responses = 0
        self._short_rate = 0.0  # the last throughput, if it fell short
        self._last_needed = self._counted_since = now
        self._before: _Phase | None = None
        self._phase = _Phase(now, round(self._low), is_high=False)

    @property
    def value(self) -> int:
        return self._phase.value

    @property
    def is_confirmed(self) -> bool:
        """Whether there really is a queue. Until then, the limit's own delay is no evidence."""
        return self._evidence >= _CONFIRMED

    @property
    def is_wrong(self) -> bool:
        return self._evidence <= -_MOST_AT_ONCE

    def is_over(self, now: float) -> bool:
        """Whether it has proved wrong, or has long held nobody back."""
        stretch = max(1.0, self.latency, _EXPECTED / self._throughput)
        return self.is_wrong or now - self._last_needed > _UNUSED_FOR * stretch

    def added_wait(self) -> float:
        """How much longer a request will wait inside the app than it would at the low value."""
        return self.latency if self._phase.is_high else 0.0

    def note_end(self, now: float, latency: float | None, concurrency: int) -> None:
        """Records that a request has responded or, with no `latency`, was cancelled."""
        self._responses += 1
        phase, sample = self._phase, self._phase.latencies
        phase.cancelled += latency is None
        if phase.cancelled > _LEAST_SAMPLES / 2 + sample.count:  # they shorten the others' waits
            self._begin_phase(now, phase.is_high)
        if latency is None or now - latency < phase.began or concurrency < 0.85 * phase.value:
            return  # it says nothing of this value
        sample.add(latency)
        phase.concurrency += (concurrency - phase.concurrency) / sample.count
        if self._is_complete(phase):
            self.latency = self.latency if phase.is_high else sample.mean
            self._quickest = sample.least
            if self._before:
                self._compare(self._before, phase)
            self._before = phase
            if is_doubling := phase.is_high and self._evidence <= 0:  # no sign of a queue yet
                self._low = phase.value
            self._begin_phase(now, is_high=is_doubling or not phase.is_high)

    def cut_to_fit(self, now: float, patience: float) -> None:
        """For when clients are leaving. It brings the latency within their patience."""
        self._served_nobody |= self._quickest > patience
        latency = max(patience / 4, self.queue.baseline if self.queue.baseline < patience else 0)
        fitting = max(1.0, self._throughput * latency)
        if self.is_confirmed and self.latency > patience / 2 and self._before:
            self._low, self._before = max(1.0, self._low / 2), None
        elif self._quickest > patience / 2 and self._low > 2 * fitting and not self._was_cut:
            self._low, self._was_cut = fitting, True
            self._evidence = max(self._evidence, _MOST_AT_ONCE)
        else:
            return
        self._begin_phase(now, is_high=False)

    def note_joined(self, now: float, in_flight: int) -> None:
        """Adds a route's running requests, which were in the queue but not under the limit."""
        phase = self._phase
        phase.joined += in_flight
        if phase.joined > phase.value / 4:
            self._before = None
            self._begin_phase(now, phase.is_high)

    def check_throughput(self, now: float, has_cpu_to_spare: bool) -> None:
        """Gives way at once if it is costing throughput. Call it while requests are held."""
        seconds, self._last_needed = now - self._counted_since, now
        expected = seconds * self._throughput
        # A confirmed limit is checked for as long as it lasts, so chance must be rarer still.
        enough = _EXPECTED * (2 if self.was_confirmed else 1)
        if max(expected, self._responses) < enough or seconds < self.latency:
            return
        rate, short_rate = self._responses / seconds, self._short_rate
        has_much_to_lose = self.was_confirmed or not self._served_nobody
        is_short = has_much_to_lose and self._responses < expected / 2
        is_over = self._responses > max(2 * _EXPECTED, 3 * seconds * self._most_throughput)
        if not has_cpu_to_spare:
            pass  # then more requests at once could not bring more responses
        elif is_over and not self.was_confirmed:  # a queue's throughput is steady
            self._evidence = -_MOST_AT_ONCE
        elif is_short and self.was_confirmed and 0 < rate < _HELPED * short_rate:
            self._throughput = rate  # doubling brought nothing, so it is the capacity that fell
        elif is_short:
            self._low, self._throughput = 2 * self._low, 0.8 * self._throughput
            self._evidence, self._before = self._evidence - _MOST_AT_ONCE, None
            self._begin_phase(now, is_high=False)
        elif self.was_confirmed:
            self._throughput += (rate - self._throughput) / 8
        elif expected < _EXPECTED:
            return
        self._counted_since, self._responses, self._short_rate = now, 0, rate * is_short

    def _is_complete(self, phase: _Phase) -> bool:
        sample, needed = phase.latencies, _LEAST_SAMPLES
        if self.is_confirmed:  # once settled it stays high for longer, as low may lose throughput
            needed = max(needed, phase.value) * (2 if phase.is_high and self._falls < 2 else 1)
        # Quick responses come first, so the sample is whole only once Little's law fits it.
        fits = 1.5 * sample.mean * self._throughput > phase.value
        return sample.count >= needed and (fits or sample.count > 2 * phase.value)

    def _compare(self, first: _Phase, second: _Phase) -> None:
        if abs(contrast := log(second.concurrency / first.concurrency)) < log(2) / 2:
            return
        one, other = first.latencies, second.latencies
        slope = min(2.0, max(-0.25, log(other.mean / one.mean) / contrast))
        variance = (one.relative_variance + other.relative_variance) / contrast**2
        # Latencies in one queue vary together, which their spread hides. So chance may flatten it.
        of_a_queue = (1 / first.concurrency + 1 / second.concurrency) / contrast**2
        doubt = max(variance, _SURE, of_a_queue if slope < 0.5 else 0)
        gained = min(_MOST_AT_ONCE, max(-_MOST_AT_ONCE, (slope - 0.5) / doubt))
        self._evidence = min(_MOST_EVIDENCE, self._evidence + gained)
        is_uneven = (one if contrast > 0 else other).spread > _UNEVEN
        wanted = _WANTED_SLOPE + (_HEADROOM * sqrt(variance) if is_uneven else 0)
        # A slope of 1 says that the value is too high, but not by how much, so the steps grow.
        self._falls = self._falls + 1 if slope > wanted else 0
        if self.is_confirmed and not self.was_confirmed:  # now a deep cut is safe
            high = second if contrast > 0 else first
            self.was_confirmed, self._throughput = True, high.concurrency / high.latencies.mean
            enough = 1.25 * self._throughput * self.queue.baseline
            self._low = max(1.0, self._low / 4, min(self._low, enough))
        elif self._evidence > 0:
            step = _GAIN * (wanted - slope) * max(1, self._falls - 1) / (1 + variance / _SURE)
            needed = _BUSY * self._throughput * self.latency
            self._low = max(1.0, self._low * exp(max(step, -log(2) / 2)), min(self._low, needed))

    def _begin_phase(self, now: float, is_high: bool) -> None:
        self._phase = _Phase(now, round(self._low * (2 if is_high else 1)), is_high)
