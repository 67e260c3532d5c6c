"""What each worker counts for each route. Only that worker writes it."""

from ctypes import Structure, c_double, c_int64

OUTCOMES = ("success", "failure", "ignored", "abandoned")
SUCCESS, FAILURE, IGNORED, ABANDONED = range(len(OUTCOMES))
REASONS = ("concurrency", "queue_full", "queue_timeout", "overload", "circuit_open", "rate_limit")
# Upper bounds in seconds; one more bucket takes the rest.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


class Tally(Structure):
    """Named "ROW ROUTE". A worker that takes over a row counts on from where the last stopped."""

    _fields_ = [
        ("started", c_int64),
        ("queued", c_int64),
        ("slow_calls", c_int64),
        ("adaptive_limit", c_int64),
        ("latency_sum", c_double),
        ("queueing_sum", c_double),
        ("outcomes", c_int64 * len(OUTCOMES)),
        ("refusals", c_int64 * len(REASONS)),
        ("shadow_refusals", c_int64 * len(REASONS)),
        ("latency", c_int64 * (len(BUCKETS) + 1)),
        ("queueing", c_int64 * (len(BUCKETS) + 1)),  # only requests that waited
    ]

    def in_flight(self) -> int:
        return max(0, int(self.started - sum(self.outcomes)))

    def abandon(self) -> None:
        """Its worker has died. Several of the others may say so at once."""
        counted = self.outcomes[:]
        self.outcomes[ABANDONED] = counted[ABANDONED] + max(0, self.started - sum(counted))
        self.queued = self.adaptive_limit = 0
