"""What a cold route has used of a total rate. Use it under the store's lock.

It is counted on this server, apart from the rate itself, whose size and counts stay as they are.
"""

from ctypes import Structure, c_double

_SLICES = 16


class Allowance(Structure):
    """The part of one rate that one ramp allows: as a sliding window, or as a token bucket."""

    debt: float
    refilled_at: float
    _fields_ = [
        ("expiries", c_double * (_SLICES + 1)),
        ("counts", c_double * (_SLICES + 1)),
        ("debt", c_double),  # the tokens that the bucket lacks
        ("refilled_at", c_double),
    ]

    def wait_in_window(self, now: float, cost: int, limit: float) -> float:
        """Returns the seconds until the cost fits. Any cost fits in an empty window."""
        slices = sorted(x for x in zip(self.expiries, self.counts, strict=True) if x[0] > now)
        used, wait = sum(count for _, count in slices), 0.0
        for expiry, count in slices:
            if not used or used + cost <= limit + 1e-9:
                break
            used, wait = used - count, expiry - now
        return wait

    def wait_in_bucket(self, now: float, cost: int, size: float, per_second: float) -> float:
        """Returns the seconds until the bucket has the tokens. A full one serves any cost."""
        self.debt = max(0.0, self.debt - max(0.0, now - self.refilled_at) * per_second)
        self.refilled_at = now
        return float(max(0.0, self.debt + cost - max(size, cost) - 1e-9) / per_second)

    def spend(self, now: float, cost: int, period: float) -> None:
        index = _slice(now, period)
        self.counts[index] = cost + (self.counts[index] if self.expiries[index] > now else 0)
        self.expiries[index] = round(now + period, 9)
        self.debt += cost

    def refund(self, spent_at: float, cost: int, period: float) -> None:
        index = _slice(spent_at, period)
        if self.expiries[index] < spent_at + 1.5 * period:  # or else the slice is a later one
            self.counts[index] = max(0.0, self.counts[index] - cost)
        self.debt = max(0.0, self.debt - cost)


def _slice(now: float, period: float) -> int:
    return int(now / period * _SLICES) % (_SLICES + 1)
