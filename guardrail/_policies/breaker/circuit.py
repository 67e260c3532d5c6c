"""The circuit breaker's state machine.

    closed --too many failed or slow calls--> open --the cool-down ends--> half-open
    half-open --every probe succeeds--> closed
    half-open --one probe fails, is slow or times out--> open, for twice as long

- Every change of state starts a new generation, and a result counts only in the generation that
  admitted its call. Late results decide nothing.
- There is no timer: each request first applies what time alone has changed.
- It is never stuck. A probe's place comes back on every path, or times out.
"""

from collections.abc import Callable
from ctypes import Structure, c_double, c_int16, c_int64
from typing import NamedTuple

from guardrail._config.breaker import MOST_PROBES, Breaker
from guardrail._policies.breaker.slow_calls import Unanswered, Watch
from guardrail._policies.breaker.window import FAILED, Window
from guardrail._policies.cells import cells

CLOSED, OPEN, HALF_OPEN = range(3)
STATE_NAMES = ("closed", "open", "half_open")
NOT_A_PROBE = -1
_MOST_DOUBLINGS = 60

Ticket = tuple[int, int]  # the generation, and the probe's place


class CircuitRecord(Structure):
    _fields_ = [
        ("state", c_int64),
        ("generation", c_int64),
        ("open_until", c_double),
        ("failed_rounds", c_int64),
        ("probes_passed", c_int64),
        ("entered", c_int64 * len(STATE_NAMES)),
        ("probe_due", c_double * MOST_PROBES),  # 0: free
        ("probe_owner", c_int16 * MOST_PROBES),
    ]

    def forget(self, row: int) -> None:
        for place, owner in enumerate(self.probe_owner):
            if owner == row:
                self.probe_due[place] = 0


class Change(NamedTuple):
    old: str
    new: str
    cause: str
    calls: int
    failures: int
    slow_calls: int
    open_for: float


def _after(now: float, seconds: float) -> float:
    """In whole nanoseconds, like the clock: 0.1 + 0.2 would end a hair after 0.3."""
    return round(now + seconds, 9)


class Circuit:
    def __init__(
        self,
        config: Breaker,
        record: CircuitRecord,
        window: Window,
        unanswered: Unanswered | None,
        row: int,
        cap: int | None,
        on_change: Callable[[Change], None],
    ) -> None:
        """`cap` is the most calls that can run at once, and `row` is this worker's."""
        self.config, self.record = config, record
        self._window, self._unanswered = window, unanswered
        self._row, self._cap, self._on_change = row, cap, on_change
        self._state, self._generation = cells(record, "state"), cells(record, "generation")
        self._calm_until = cells(window.record, "calm_until")
        self._successes = cells(window.record, "successes")

    def admit(self, now: float, earlier: Ticket | None = None) -> Ticket | None:
        """`earlier` is the ticket of a call that has waited, while the state may have changed."""
        if self._state[0] or self._unanswered:
            record = self.record
            self.review(now)
            if earlier and earlier[0] == record.generation:
                return earlier
            if record.state:
                return self._probe(now) if record.state == HALF_OPEN else None
        return self._generation[0], NOT_A_PROBE

    def count_success(self, now: float, ticket: Ticket | None) -> bool:
        """Counts it in this worker's own row, if it can decide nothing. Otherwise `report` it.

        So a healthy route's answers need no lock between processes.
        """
        if now < self._calm_until[0] and ticket is not None and ticket[0] == self._generation[0]:
            self._successes[self._row] += 1
            return True
        return False

    def cool_down_left(self, now: float) -> float:
        return max(0.0, self.record.open_until - now) if self.record.state == OPEN else 0.0

    def watch(self, now: float, ticket: Ticket, due: float) -> Watch | None:
        """The call counts as slow from `due` on, until `unwatch`."""
        if self._unanswered and ticket[0] == self.record.generation:
            return self._unanswered.watch(now, due)
        return None

    def unwatch(self, ticket: Ticket, watch: Watch) -> None:
        if self._unanswered and ticket[0] == self.record.generation:
            self._unanswered.unwatch(watch)

    def report(self, now: float, ticket: Ticket, verdict: int) -> None:
        """`verdict` is 0 for a good call, or FAILED, SLOW or both."""
        generation, place = ticket
        record = self.record
        if place != NOT_A_PROBE:
            self.review(now)
        if generation != record.generation:
            return
        if place == NOT_A_PROBE:
            self._window.add(now, verdict)
            self._judge(now)
        elif verdict:
            self._open(now, "probe_failed" if verdict & FAILED else "probe_slow")
        else:
            record.probe_due[place] = 0
            record.probes_passed += 1
            if record.probes_passed >= self.config.probes:
                self.close(now, "probes_passed")

    def report_broken_off(self, now: float, ticket: Ticket) -> None:
        """A call that answered well has failed before its response was complete."""
        if ticket[0] != self.record.generation:
            return
        if ticket[1] == NOT_A_PROBE:
            self._window.turn_to_failure(now)
            self._judge(now)
        else:
            self._open(now, "probe_failed")

    def withdraw(self, ticket: Ticket) -> None:
        """The call tells nothing about the route, so a probe gives its place back."""
        generation, place = ticket
        if place != NOT_A_PROBE and generation == self.record.generation:
            self.record.probe_due[place] = 0

    def review(self, now: float) -> None:
        """Applies what the passing of time has changed."""
        record, unanswered = self.record, self._unanswered
        if record.state == CLOSED:
            if unanswered and unanswered.overdue(now):
                self._judge(now)
            return
        if record.state == HALF_OPEN:
            # The round failed when the probe ran out of time, not when somebody noticed.
            if unanswered and unanswered.overdue(now):
                self._open(min(now, unanswered.record.latest_due or now), "probe_slow")
            elif late := [due for due in record.probe_due[:] if 0 < due <= now]:
                self._open(min(late), "probe_timeout")
        if record.state == OPEN and now >= record.open_until:
            self._enter(now, HALF_OPEN, "cool_down_over")

    def close(self, now: float, cause: str) -> None:
        self.record.failed_rounds = 0
        self._window.clear()
        self._enter(now, CLOSED, cause)

    def _probe(self, now: float) -> Ticket | None:
        record = self.record
        places = record.probe_due[:]
        if record.probes_passed + MOST_PROBES - places.count(0) >= self.config.probes:
            if record.probes_passed < self.config.probes:
                return None
            # The number of probes was lowered in mid-round.
            self.close(now, "probes_passed")
            return record.generation, NOT_A_PROBE
        place = places.index(0)
        record.probe_owner[place] = self._row
        record.probe_due[place] = _after(now, self.config.probe_timeout)
        return record.generation, place

    def _figures(self, now: float) -> tuple[int, int, int, int]:
        calls, failures, slow = self._window.totals(now)
        hung = self._unanswered.overdue(now) if self._unanswered else 0
        return calls + hung, failures, slow + hung, hung

    def _judge(self, now: float) -> None:
        config = self.config
        calls, failures, slow, hung = self._figures(now)
        enough = calls >= config.min_calls
        # A success opens the breaker only as the call that makes enough, or as a bucket expires.
        self._calm_until[0] = self._window.bucket_ends if enough or not (failures or slow) else 0
        if config.error_count and failures >= config.error_count:
            self._open(now, "error_count")
        elif enough and config.error_rate and failures / calls >= config.error_rate:
            self._open(now, "error_rate")
        elif enough and config.slow_call_rate and slow / calls >= config.slow_call_rate:
            self._open(now, "slow_call_rate")
        elif self._cap and hung >= self._cap:
            self._open(now, "all_slots_hung")

    def _open(self, now: float, cause: str) -> None:
        record, config = self.record, self.config
        record.failed_rounds = record.failed_rounds + 1 if record.state == HALF_OPEN else 0
        grown = config.open_for * 2 ** min(record.failed_rounds, _MOST_DOUBLINGS)
        record.open_until = _after(now, min(grown, config.max_open_for or config.open_for))
        self._enter(now, OPEN, cause)

    def _enter(self, now: float, state: int, cause: str) -> None:
        record, old = self.record, self.record.state
        calls, failures, slow, _ = self._figures(now)
        # The state is written last: a worker killed before that leaves a change still to be made.
        self._calm_until[0] = 0
        record.generation += 1
        record.probes_passed = 0
        record.probe_due[:] = [0.0] * MOST_PROBES
        if self._unanswered:
            self._unanswered.clear()
        record.state = state
        if state != old:
            record.entered[state] += 1
            names = STATE_NAMES[old], STATE_NAMES[state]
            self._on_change(Change(*names, cause, calls, failures, slow, self.cool_down_left(now)))
