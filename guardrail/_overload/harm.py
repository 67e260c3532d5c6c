"""Tells a queue that does harm from one that only delays. There are two kinds of evidence."""

from math import inf

# Clients leave.
_LEAVING_SHARE = 1 / 3  # of those that took as long; some always leave, however quick the server
_LEAST_LEAVERS = 3  # in a window, so that no single client decides
_WINDOW = 1 / 6  # of their patience
_WINDOWS = 3  # in a row: after a stall all leavers are found at once, and then their retries
_LEAST_PATIENCE = 0.2  # seconds; whoever leaves sooner did not want the response

# The wait stands above half of the time-out.
_STANDS_FOR = 1 / 10  # of the time-out
_ARRIVALS_FOR = 1 / 20  # of it too. A burst's requests all arrived at once, and it will drain


class Departures:
    """Learns how long clients wait, once many of them are leaving before their responses."""

    def __init__(self) -> None:
        self._leavers = self._stayers = self._outlasters = 0
        self._began, self._patience, self._harmful_windows = -inf, 0.0, 0.0

    def left(self, now: float, queued: float, patience: float) -> float | None:
        """Records that a client left. Returns how long clients wait, once enough have left."""
        if queued < patience / 2 or patience < _LEAST_PATIENCE / 2:
            return None  # no queue drove it away, so refusing others would not have kept it
        if now - self._began > 2 * max(patience, self._patience):
            self._harmful_windows = 0
            self._begin(inf)
        self._began, self._leavers = min(self._began, now), self._leavers + 1
        self._patience += (patience - self._patience) / self._leavers
        if self._leavers < _LEAST_LEAVERS or now - self._began < _WINDOW * self._patience:
            return None
        # Those who stay for much longer show that the leavers are the impatient few.
        is_harmful = (
            self._leavers >= _LEAVING_SHARE * (self._leavers + self._stayers)
            and self._outlasters < _LEAVING_SHARE * self._leavers
        )
        # An event loop finds leavers once in each turn, so long turns give few windows.
        windows = _WINDOWS / 2 if now - self._began > self._patience / 2 else 1
        self._harmful_windows = self._harmful_windows + windows if is_harmful else 0
        patience = self._patience
        self._begin(now, patience)
        return max(_LEAST_PATIENCE, patience) if self._harmful_windows >= _WINDOWS else None

    def stayed(self, elapsed: float) -> None:
        """Records that a client stayed for its response. Quick responses are ignored."""
        self._stayers += elapsed > self._patience / 2
        self._outlasters += elapsed > 2 * self._patience

    def _begin(self, now: float, patience: float = 0.0) -> None:
        self._began, self._patience = now, patience
        self._leavers = self._stayers = self._outlasters = 0


class StandingWait:
    """Finds a wait that nobody would accept, for where clients cannot be seen to leave."""

    def __init__(self) -> None:
        self._since = self._first_arrival = inf
        self._longest = 0.0

    def stands(self, now: float, waited: float, timeout: float) -> bool:
        is_falling = waited < min(timeout, self._longest - _ARRIVALS_FOR * timeout / 2)
        if waited < timeout / 2 or is_falling:
            self._since, self._longest = inf, 0.0
            return False
        if self._since == inf:
            self._since, self._first_arrival = now, now - waited
        self._longest = max(self._longest, waited)
        is_no_burst = now - waited - self._first_arrival > _ARRIVALS_FOR * timeout
        return now - self._since > _STANDS_FOR * timeout and (is_no_burst or waited > timeout)
