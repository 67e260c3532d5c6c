"""Finds the concurrency at which overloaded routes are busy but not queueing.

The limit is Little's law with headroom: their capacity times their unqueued latency, the
baseline. Latency under the limit is never taken as the baseline on trust, which is what makes
other limiters drift upward. The baseline rises only if throughput fell short, and keeps the rise
only if throughput then came back. Now and then it is halved, to see whether throughput holds.
"""

from enum import Enum, auto
from math import sqrt

from guardrail._policies.overload.samples import SampleWindow

_HEADROOM = 1.5  # simulated: keeps a pool busy, and adds half a service time of waiting
_TOLERANCE = 0.1  # of capacity: a smaller loss is not worth a longer queue
_MOST_SPARE = 5.0
# Uneven service times make throughput noisy. These many answers, for each unit of their squared
# coefficient of variation, bring the noise down to 8%.
_ANSWERS_FOR_NOISE = 160
_CAPACITY_MEMORY = 6  # verdicts
_PROBE_EVERY = 30  # verdicts: a probe loses a quarter of one, so under 1% in all
_PROBE_AFTER_A_RISE = 3


class _Trial(Enum):
    NONE = auto()
    CUT = auto()  # did the cut cost throughput?
    PROBE = auto()  # the same, and if it did not, cut again
    RISE = auto()  # did the rise bring throughput back?


class LimitEstimator:
    def __init__(
        self, queue: SampleWindow, baseline: float, spread: float, is_proven: bool
    ) -> None:
        """`is_proven` says that the baseline was seen well below capacity."""
        self.baseline, self.spread = baseline, spread
        self.capacity, self._capacity_answers = queue.throughput, float(queue.answers)
        self._offered = queue.throughput + max(0, queue.growth) / queue.seconds
        self._verdicts_to_probe = _PROBE_EVERY if is_proven else 1
        self._trial = _Trial.CUT
        self._before_rise = baseline, queue.throughput

    @property
    def limit(self) -> int:
        # Arrivals come in clumps. The thinner the excess, the more must wait to bridge the gaps.
        excess = max(0.1, self._offered / self.capacity - 1)
        spare = min(_MOST_SPARE, self.spread / excess)
        # An uneven route's baseline is less sure, and its own tail hides a longer wait.
        headroom = _HEADROOM * sqrt(min(self.spread, 4.0))
        return max(1, round(headroom * self.capacity * self.baseline + spare))

    def drained(self, span: SampleWindow) -> None:
        """The queue has run down to the limit, and meanwhile the routes ran at their capacity."""
        self._learn_capacity(span, remembered=self._capacity_answers)

    def judge(self, span: SampleWindow, refused: int) -> bool:
        """`span` is all that ran under the present limit. False asks for a longer one."""
        self.spread = max(self.spread, (self.spread + span.variability) / 2)
        # Behind a queue, latency is a sum of service times, which hides how uneven they are.
        unevenness = max(self.spread - 1, min(2.0, (span.variability - 1) * self.limit))
        noise = sqrt(unevenness * (1 / span.answers + 1 / self._capacity_answers))
        # Even service times make answers come in waves, and a span may have missed one.
        wave = min(self.baseline, span.latency) / span.seconds
        offered = max(1, span.answers + span.growth + refused) / span.seconds
        change = span.throughput / min(self.capacity, offered) - 1
        is_precise = span.answers >= _ANSWERS_FOR_NOISE * unevenness and wave <= _TOLERANCE
        if not is_precise and abs(change) <= max(0.2, 2.5 * noise + wave):
            return False
        trial, self._trial, self._offered = self._trial, _Trial.NONE, offered
        if trial is _Trial.RISE and not self._has_recovered(span):
            # The room only lengthened the queue: it is capacity that has fallen.
            self.baseline, before = self._before_rise
            self.capacity, self._capacity_answers = (span.throughput + before) / 2, span.answers
            self._trial = _Trial.CUT
        elif change < -max(_TOLERANCE, 1.7 * noise):
            self._make_room(span, trial)
        else:
            self._hold(span, trial, has_grown=change > max(0.2, 3 * noise + wave))
        return True

    def _has_recovered(self, span: SampleWindow) -> bool:
        before = self._before_rise[1]
        return span.throughput > min(1.3 * before, (before + self.capacity) / 2)

    def _make_room(self, span: SampleWindow, trial: _Trial) -> None:
        if trial in (_Trial.CUT, _Trial.PROBE):
            self.baseline = span.latency  # the cut emptied the queue, so this is the routes' own
        else:
            self._before_rise, self._trial = (self.baseline, span.throughput), _Trial.RISE
            self.baseline = min(span.latency, 2 * self.baseline)
        if trial is not _Trial.PROBE:
            self._verdicts_to_probe = min(self._verdicts_to_probe, _PROBE_AFTER_A_RISE)

    def _hold(self, span: SampleWindow, trial: _Trial, has_grown: bool) -> None:
        remembered = min(self._capacity_answers, span.answers * _CAPACITY_MEMORY)
        self._learn_capacity(span, 0 if has_grown else remembered)
        if span.latency < self.baseline:  # it has become faster, perhaps by more than this shows
            self.baseline, self._verdicts_to_probe = span.latency, 0
        self._verdicts_to_probe -= 1
        is_due = trial is _Trial.PROBE or self._verdicts_to_probe <= 0
        if is_due and self.capacity * self.baseline > 1:
            self.baseline /= 2
            self._trial, self._verdicts_to_probe = _Trial.PROBE, _PROBE_EVERY

    def _learn_capacity(self, span: SampleWindow, remembered: float) -> None:
        self._capacity_answers = span.answers + remembered
        self.capacity = self._capacity_answers / (span.seconds + remembered / self.capacity)
