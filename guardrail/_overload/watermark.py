"""Admits a share of requests that falls quickly above a CPU watermark, and rises gently below."""

# Multiplicative decrease and additive increase, as in TCP: the pair that settles, and that
# shares fairly between workers which each decide alone. The steps are for four samples a second.
_FALL = 0.75
_RISE = 0.025
_LEAST_SHARE = 0.05  # the CPU may be another program's, and then refusing more would not help


class Watermark:
    """The share of requests that the CPU allows."""

    def __init__(self) -> None:
        self.share = 1.0
        self._credit = [0.0, 0.0, 0.0]

    def sample(self, cpu: float, max_cpu: float) -> None:
        if cpu > max_cpu:
            self.share = max(_LEAST_SHARE, self.share * _FALL)
        else:
            self.share = min(1.0, self.share + _RISE)

    def refuses(self, level: int) -> bool:
        """Refuses all of low priority at a share of a half, and none of high above a quarter."""
        share = self.share
        self._credit[level] += (min(1.0, 4 * share), share, max(0.0, 2 * share - 1))[level]
        if self._credit[level] < 1:
            return True
        self._credit[level] -= 1
        return False
