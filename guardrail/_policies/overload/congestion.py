"""Tells a queue inside the app from a route that is merely busy, or has become slower.

In a queue, requests in flight and their latency climb together while throughput stays flat. More
traffic raises throughput too. A slower dependency makes throughput dip and then rise with the
requests in flight, and its latency stops climbing. So the recent past is cut into thirds, at
several scales, and a queue must show across all three.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt

from guardrail._policies.overload.backlog import LEAST_PATIENCE, PATIENCE_IN_COSTS
from guardrail._policies.overload.samples import SampleWindow, merged

_SCALES = (1, 2, 3, 5, 8, 13, 21, 34)
HISTORY = 3 * _SCALES[-1]
_CLIMB = 1.5  # in flight, from the first third to the last
_FLAT = 0.25  # throughput may change by this power of that climb; without a queue the power is 1
_ENOUGH_FOR_MEANS = 100  # answers in each third; simulated
_ENOUGH_IN_A_SURGE, _STEEP = 12, 2.2  # over a climb this steep, noise cannot pass for flatness
_MOST_UNEVEN = 1.5  # however steep the climb
# A dependency that is still slowing looks like a queue until it stops. So with no more traffic than
# the route has coped with, latency must really reach this much patience, not just head there.
_SLOWDOWN_PATIENCE = 2.0


def patience(throughput: float, baseline: float, spread: float) -> float:
    return max(LEAST_PATIENCE, PATIENCE_IN_COSTS * spread / throughput, 2 * baseline)


def find_queue(
    spans: Sequence[SampleWindow], baseline: float, spread: float, usual: float
) -> SampleWindow | None:
    """The stretch over which a queue has grown past patience. `usual` is the throughput before."""
    if spans[-1].in_flight / spans[-1].throughput < LEAST_PATIENCE / 2:
        return None  # the usual case, and the rest is too costly to do ten times a second
    history = list(spans)
    for scale in _SCALES:
        if 3 * scale > len(history):
            break
        recent = history[-3 * scale :]
        thirds = [merged(recent[start : start + scale]) for start in (0, scale, 2 * scale)]
        whole = merged(thirds)
        allowed = patience(whole.throughput, baseline, spread)
        arrivals = max(1, whole.answers + whole.growth)
        if is_surge := arrivals / whole.seconds > usual * (1.1 + 3 / sqrt(arrivals)):
            # Little's law gives the wait of a request that arrives now, long before it is measured.
            wait = whole.in_flight / whole.throughput - baseline
        else:
            wait = (thirds[-1].latency - baseline) / _SLOWDOWN_PATIENCE
        if wait > allowed and _is_queue(thirds, baseline, is_surge):
            return whole
    return None


def _is_queue(thirds: list[SampleWindow], baseline: float, is_surge: bool) -> bool:
    first, middle, last = thirds
    climb = last.in_flight / max(1, first.in_flight)
    # Even latencies come in waves, and a third may have caught part of one more than another.
    wave = baseline / last.seconds / 4 if last.slow_share > 0.8 else 0.0
    leeway = min(_MOST_UNEVEN, climb**_FLAT + wave)
    if climb < _CLIMB or not _is_flat([third.throughput for third in thirds], leeway):
        return False
    # A queue delays even the fastest answer, which a few samples can show. Where some answers
    # bypass it (a cache, an unfair lock), only the mean climbs, which takes more samples to trust.
    by_fastest = last.fastest >= 0.75 * (last.latency - baseline)
    if not by_fastest:
        # Steady quick answers would hide that the slow ones are ever more, as with no queue.
        slow = [third.throughput * third.slow_share for third in thirds]
        is_plain = is_surge and climb >= _STEEP and last.slow_share > 0.5
        enough = _ENOUGH_IN_A_SURGE if is_plain else _ENOUGH_FOR_MEANS
        if last.answers * last.slow_share < enough or not _is_flat(slow, leeway):
            return False
    if last.growth < middle.growth / 3:  # it is levelling off
        return False
    for earlier, later in pairwise(thirds):
        if later.growth < 1.5 * sqrt(later.answers):
            return False
        # Each second, a first-come queue's wait grows by the share of arrivals left unserved.
        expected = earlier.seconds * later.growth / (later.growth + later.answers)
        if later.latency - earlier.latency < expected / 3:
            return False
    return True


def _is_flat(throughputs: list[float], leeway: float) -> bool:
    return max(throughputs) <= min(throughputs) * leeway
