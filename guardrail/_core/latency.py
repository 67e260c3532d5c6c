"""How long a route's requests take: lately, and when nothing delays them."""

QUICK = 0.001  # seconds; such a response waited in no queue
_LEAST_SAMPLES = 4  # for a baseline; with more, a slow pool's would include its queue
_MEMORY = 12  # responses; so one slow response cannot make a route late
_BASELINE_RISE = 0.05  # for each round of the requests in flight
_JITTER = 0.01  # seconds by which any latency varies


def late_after(usual: float) -> float:
    """Returns the seconds beyond which a request that usually takes `usual` is late."""
    return 2 * usual + _JITTER


class RouteLatency:
    """One route's mean latency over its latest responses, and its baseline."""

    def __init__(self, name: str = "") -> None:
        self.name, self.responses = name, 0
        self.latency = self.baseline = 0.0
        self._is_known = False

    def is_routine(self, latency: float) -> bool:
        """Returns whether a response is quick on a route that is known to be, and so is no news."""
        return latency <= QUICK and self.latency <= QUICK and self.responses >= _MEMORY

    def note_latency(self, latency: float, in_flight: int, may_rise: bool = True) -> None:
        self.responses += 1
        self.latency += (latency - self.latency) / min(self.responses, _MEMORY)
        if self.latency < self.baseline or not self._is_known:
            self.baseline = self.latency
            # The quickest respond first, so it takes several to know.
            self._is_known = self.responses >= _LEAST_SAMPLES
        elif may_rise:  # slowly, so that a growing queue does not pass for the norm
            rise = (self.baseline + _JITTER) * _BASELINE_RISE / (in_flight + 1)
            self.baseline = min(self.latency, self.baseline + rise)

    def delay(self) -> float:
        """Returns how much later than its baseline it responds, if that is more than chance."""
        return self.latency - self.baseline if self.latency > late_after(self.baseline) else 0.0
