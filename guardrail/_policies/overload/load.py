"""What one route's answers show in one worker: its baseline latency, and any queue inside it."""

from collections import deque
from itertools import islice
from math import inf

from guardrail._policies.overload.backlog import LEAST_PATIENCE, Demand
from guardrail._policies.overload.congestion import HISTORY, find_queue
from guardrail._policies.overload.samples import OpenWindow, SampleWindow, merged

# A span is also at least one latency long, since a pool's answers can come in waves.
_SPAN_ANSWERS, _SPAN_SECONDS = 10, 0.1
# The guard's own cost shows only beside the quickest answers, so those are counted and sampled.
QUICK = 0.0005
_MEMORY = 50  # spans
_CALM = 0.7  # of capacity: below it, latency holds little waiting
_CROWDED = 3.0  # times the baseline: most of the latency is waiting


class RouteLoad:
    def __init__(self, level: int) -> None:
        self.level = level  # 0 is high priority
        self.in_flight = 0
        self.unsampled, self.sample_at = 0, -inf
        self.demand = Demand()
        self.span = OpenWindow(-inf, 0, _SPAN_ANSWERS, 0)
        self.baseline = 0.0
        self.spread = 1.0
        self.last_latency = inf
        self.latest: SampleWindow | None = None
        self._history: deque[SampleWindow] = deque(maxlen=HISTORY)
        self._fastest_ever = inf
        self._usual_answers = self._usual_seconds = 0.0  # of the spans without a queue

    def passes_over(self, now: float, latency: float) -> bool:
        """Counts a quick answer between two samples. Any other goes to `Overload.answered`."""
        if latency < QUICK and now < self.sample_at:
            self.in_flight -= 1
            self.unsampled += 1
            return True
        return False

    def close_span(
        self, now: float, is_limited: bool, is_suspect: bool = False, is_cpu_bound: bool = False
    ) -> SampleWindow | None:
        """Returns the stretch over which a queue has built up, if one has.

        Less evidence is needed if the worker is overloaded already, or has no CPU left.
        """
        span, is_first = self.span.so_far(now, self.in_flight), self.span.began == -inf
        self._fastest_ever = min(self._fastest_ever, span.fastest)
        if is_first:
            self.baseline = span.latency
        self.span = OpenWindow(
            now, self.in_flight, _SPAN_ANSWERS, max(_SPAN_SECONDS, self.baseline)
        )
        if is_first:
            return None
        self.latest = span
        if is_limited:
            self._history.clear()
            return None
        self._history.append(span)
        is_crowded = span.latency > _CROWDED * self.baseline
        # Hundreds of threads on the GIL answer too erratically for any trend to show.
        is_swamped = span.growth > 0 and self.in_flight * self.baseline > LEAST_PATIENCE
        if is_cpu_bound and is_swamped and span.latency > _CROWDED**2 * self.baseline:
            return self.recent(3)
        if is_suspect:
            all_wait = is_crowded and span.fastest > self.baseline  # not just a long tail
            return self.recent(3) if all_wait and self.in_flight > 2 else None
        self._learn(span, is_crowded)
        return find_queue(self._history, self.baseline, self.spread, self._usual_throughput)

    def is_delayed(self, now: float) -> bool | None:
        """Whether its answers are much later than usual. None if too few are recent to tell."""
        latest = self.latest
        if latest is None or now - self.span.began > 3 * latest.seconds + LEAST_PATIENCE:
            return None
        return latest.latency > max(2 * self.baseline, self.baseline + LEAST_PATIENCE / 5)

    def recent(self, spans: int) -> SampleWindow | None:
        latest = [*islice(reversed(self._history), spans)]
        return merged(latest[::-1]) if latest else self.latest

    def baseline_under(self, queue: SampleWindow) -> tuple[float, bool]:
        """The best guess, and whether it is proven. Too low a one is the quicker to put right."""
        if 0 < self._usual_throughput < _CALM * queue.throughput:
            return self.baseline, True
        # It may be mostly waiting, as after a cold start.
        return max(self._fastest_ever, self.baseline / 4), self._fastest_ever > self.baseline / 4

    @property
    def _usual_throughput(self) -> float:
        return self._usual_answers / self._usual_seconds if self._usual_seconds else 0.0

    def _learn(self, span: SampleWindow, is_crowded: bool) -> None:
        if not is_crowded and span.growth < span.answers:
            self._usual_answers += span.answers - self._usual_answers / _MEMORY
            self._usual_seconds += span.seconds - self._usual_seconds / _MEMORY
        if span.growth > 0:
            return
        # The baseline falls as fast as noise allows, and rises by at most 2% a span.
        over = min(_MEMORY, 2 * self.spread**2) if span.latency < self.baseline else _MEMORY
        self.baseline += min(span.latency - self.baseline, self.baseline or inf) / over
        if not is_crowded and (recent := self.recent(5)):
            self.spread += (recent.variability - self.spread) / 4
