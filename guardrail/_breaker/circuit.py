"""The circuit breaker's state machine.

    closed --too many failed or slow calls--> open --the cool-down ends--> half-open
    half-open --every probe succeeds--> closed
    half-open --one probe fails, is slow or times out--> open, for twice as long

- Every change of state starts a new generation, and a result counts only in the generation that
  admitted its call. Late results decide nothing.
- There is no timer: each request first applies what time alone has changed.
- It is never stuck. A probe ends on every path, or times out. One that waits for its client's
  upload gives its place to another.
- While it is open for one client, the culprit, it is closed for the others. They are bystanders,
  whose calls are judged by the same thresholds, in a window that starts empty. They may probe, so
  that it closes once the culprit has gone, but a bad probe of theirs is just one more bad call.
"""

from collections.abc import Callable, Set
from ctypes import Structure, c_bool, c_double, c_int64, c_uint8, c_uint32
from typing import Any, NamedTuple

from guardrail._breaker.blame import Blame
from guardrail._breaker.settings import MOST_PROBES, Breaker
from guardrail._breaker.slow_calls import SlowCallTracker
from guardrail._breaker.window import FAILED, Window
from guardrail._core.counters import FAILURE
from guardrail._shared.workers import Workers

CLOSED, OPEN, HALF_OPEN = range(3)
STATE_NAMES = ("closed", "open", "half_open")
NOT_A_PROBE, BYSTANDER = -1, -2
_UPLOAD_GRACE = 0.1  # seconds, in all; a body that has already arrived takes far less
_ROUNDS_TO_BLAME = 2
_MOST_DOUBLINGS = 60
FLEET = "another_server"  # as a cause

Ticket = tuple[int, int]  # the generation that admitted a call, and its number as a probe


class CircuitRecord(Structure):
    """A breaker's state, and the probes that are running."""

    _fields_ = [
        ("workers_version", c_uint32),
        ("state", c_int64),
        ("generation", c_int64),
        ("open_until", c_double),
        ("failed_rounds", c_int64),
        ("probes_passed", c_int64),
        ("culprit", c_uint32),  # the one client that it is open for; 0: all
        ("bystanders_since", c_int64),  # the generation from which the window is theirs, or 0
        ("blame", Blame),
        ("decisions", c_int64),  # how often it has opened or closed for all, of its own accord
        ("decided_at", c_double),  # the latest of those, like the next
        ("has_decided_to_open", c_bool),
        ("has_recovered", c_bool),  # it has closed after being open for all
        ("recovered_at", c_double),
        ("entered", c_int64 * len(STATE_NAMES)),
        ("probe_due", c_double * MOST_PROBES),  # 0: free. Below 0: paused, and free from -that on
        ("probe_owner", c_uint8 * MOST_PROBES),
    ]

    def forget(self, indexes: Set[int]) -> None:
        for probe, due in enumerate(self.probe_due[:]):
            if due and self.probe_owner[probe] in indexes:
                self.probe_due[probe] = 0


class Transition(NamedTuple):
    """A change of state, with the window's totals at that moment."""

    old: str
    new: str
    cause: str
    calls: int
    failures: int
    slow_calls: int
    open_for: float
    one_client: bool


class Circuit:
    """One worker's use of one breaker."""

    def __init__(
        self,
        config: Breaker,
        record: CircuitRecord,
        window: Window,
        on_transition: Callable[[Transition], None],
        workers: Workers,
        slow_calls: SlowCallTracker | None = None,
        cap: int | None = None,
    ) -> None:
        """`cap` is the most calls that can run at once."""
        # Gives a number for the client of a `caller`, or 0. It is asked only when needed.
        self.client_of: Callable[[Any], int] = lambda caller: 0
        # Whether this server may probe. It is told of each call while it is open for all.
        self.has_turn: Callable[[float], bool] = lambda now: True
        self.config, self.record, self._window = config, record, window
        self._on_transition, self.slow_calls = on_transition, slow_calls
        self._workers, self._cap = workers, cap

    def admit(
        self, now: float, earlier: Ticket | None = None, caller: object = None
    ) -> Ticket | None:
        """Returns None to refuse. `earlier` is the ticket of a call that has had to wait."""
        record = self.record
        self.review(now)
        if earlier and earlier[0] == record.generation:
            return earlier
        if record.state == CLOSED:
            return record.generation, NOT_A_PROBE
        is_bystander = self.is_bystander(caller)
        if is_bystander and not record.bystanders_since:
            self._window.clear()  # not before, so that it shows why the breaker opened
            record.bystanders_since = record.generation
        may_probe = record.culprit or self.has_turn(now)
        if record.state == HALF_OPEN and may_probe and (probe := self._probe(now)):
            return probe
        return (record.generation, BYSTANDER) if is_bystander else None

    def is_bystander(self, caller: object) -> bool:
        """Returns whether it is open for one client only, and this is not that client's call."""
        return bool(self.record.culprit) and self.record.culprit != self.client_of(caller)

    def outlasts_rounds(self, ticket: Ticket) -> bool:
        """Returns whether it is a bystander's, for whom nothing has changed since."""
        return ticket[1] == BYSTANDER and 0 < self.record.bystanders_since <= ticket[0]

    def pause(self, since: float, ticket: Ticket) -> None:
        """Records that a call waits for its client. `since` is now, less its earlier waits."""
        generation, probe = ticket
        if probe >= 0 and generation == self.record.generation:
            self.record.probe_due[probe] = _paused(since)

    def resume(self, now: float, ticket: Ticket, since: float) -> Ticket | None:
        """Returns the ticket to go on with: None for a probe whose place has been taken."""
        record, (generation, probe) = self.record, ticket
        if probe < 0 or generation != record.generation:
            return ticket
        if record.probe_due[probe] != _paused(since):
            return self._probe(now)
        record.probe_due[probe] = _after(now, self.config.probe_timeout)
        return ticket

    def report(self, now: float, ticket: Ticket, verdict: int, caller: object = None) -> None:
        """Records the end of a call of this generation. `verdict` has FAILED and SLOW as bits."""
        if ticket[1] >= 0:
            self._report_probe(now, ticket, verdict, caller)
        elif self._window.add(now, verdict):  # calls that hang are judged as others arrive
            if verdict:
                self._blame(now, caller)
            self._judge(now)

    def report_broken_off(self, now: float, ticket: Ticket, outcome: int, caller: object) -> None:
        """Records that a call which had responded well did not complete its response."""
        if ticket[0] != self.record.generation and not self.outlasts_rounds(ticket):
            return
        if ticket[1] >= 0 and not self.is_bystander(caller):
            if outcome == FAILURE:
                self._report_probe(now, ticket, FAILED, caller)
        elif outcome == FAILURE:
            self._window.turn_to_failure(now)
            self._blame(now, caller)
            self._judge(now)
        else:
            self._window.drop_a_success(now)

    def fail_round(self, now: float, ticket: Ticket) -> None:
        """Opens it for all, for a probe whose failure cannot have been its client's doing."""
        if ticket[0] == self.record.generation or self.record.culprit:
            self._open(now, "probe_failed", 0)

    def withdraw(self, ticket: Ticket) -> None:
        """Ends a call that tells nothing about the route. Another may probe in its stead."""
        generation, probe = ticket
        if probe >= 0 and generation == self.record.generation:
            self.record.probe_due[probe] = 0

    def review(self, now: float) -> None:
        """Applies what the passing of time has changed."""
        record, slow_calls = self.record, self.slow_calls
        self.forget_departed()
        if record.state == CLOSED:
            if slow_calls and slow_calls.overdue(now):
                self._judge(now)
            return
        hung = slow_calls.record if slow_calls and slow_calls.overdue(now) else None
        if hung and record.culprit not in (0, hung.overdue_client):
            hung = None
            self._judge(now)
        # The round failed when the probe ran out of time, not when somebody noticed.
        if hung:
            self._open(min(now, hung.latest_due or now), "probe_slow", record.culprit)
        elif late := [due for due in record.probe_due[:] if 0 < due <= now]:
            self._open(min(late), "probe_timeout", record.culprit)
        if record.state == OPEN and now >= record.open_until:
            self._enter(now, HALF_OPEN, "cool_down_over")

    def close(self, now: float, cause: str) -> None:
        record = self.record
        if self._is_open_for_all():
            record.recovered_at, record.has_recovered = now, True
            if cause != FLEET:
                self._decide(now, to_open=False)
        record.failed_rounds = record.culprit = record.bystanders_since = 0
        self._window.clear()
        self._enter(now, CLOSED, cause)

    def open_with_fleet(self, now: float, until: float, failed_rounds: int) -> None:
        """Opens it for all, as another server has."""
        record = self.record
        is_news = record.state != OPEN or record.culprit
        record.culprit = record.bystanders_since = 0
        record.open_until, record.failed_rounds = until, failed_rounds
        if is_news:
            self._enter(now, OPEN, FLEET)

    def close_with_fleet(self, now: float) -> None:
        """Closes it, as another server has. That says nothing of one client's calls here."""
        if self._is_open_for_all():
            self.close(now, FLEET)

    def recovered_at(self) -> float | None:
        """Returns when it last closed after being open for all."""
        return self.record.recovered_at if self.record.has_recovered else None

    def cool_down_left(self, now: float) -> float:
        return max(0.0, self.record.open_until - now) if self.record.state == OPEN else 0.0

    def totals(self, now: float) -> tuple[int, int, int, int]:
        """Returns calls, failures and slow calls, with those that hang; and those that hang."""
        hung = self.slow_calls.overdue(now) if self.slow_calls else 0
        calls, failures, slow = self._window.totals(now, hung)
        return calls + hung, failures, slow + hung, hung

    def forget_departed(self) -> None:
        """Drops the probes and the running calls of workers that have gone."""
        table = self._workers.table
        table.forget_departed(self.record)
        if self.slow_calls:
            table.forget_departed(self.slow_calls.record)

    def _probe(self, now: float) -> Ticket | None:
        record = self.record
        due = [0 if -now <= each < 0 else each for each in record.probe_due[:]]
        if record.probes_passed + MOST_PROBES - due.count(0) >= self.config.probes:
            if record.probes_passed < self.config.probes:
                return None
            # The number of probes was lowered in mid-round.
            self.close(now, "probes_passed")
            return record.generation, NOT_A_PROBE
        probe = due.index(0)
        record.probe_owner[probe] = self._workers.index
        record.probe_due[probe] = _after(now, self.config.probe_timeout)
        return record.generation, probe

    def _report_probe(self, now: float, ticket: Ticket, verdict: int, caller: object) -> None:
        record, (generation, probe) = self.record, ticket
        self.review(now)
        if generation != record.generation:
            return
        is_bystander = self.is_bystander(caller)
        if verdict and not is_bystander:
            cause = "probe_failed" if verdict & FAILED else "probe_slow"
            record.blame.extend_run(client := self.client_of(caller))
            # Or one client could keep it open for all, by failing every probe.
            is_culprit = record.culprit or record.blame.in_a_row >= _ROUNDS_TO_BLAME
            self._open(now, cause, client if is_culprit else 0)
            return
        record.probe_due[probe] = 0
        record.probes_passed += 0 if verdict else 1
        if record.probes_passed >= self.config.probes:
            self.close(now, "probes_passed")
        elif is_bystander:
            self.report(now, (generation, BYSTANDER), verdict, caller)

    def _blame(self, now: float, caller: object) -> None:
        _, failures, slow = self._window.totals(now)
        self.record.blame.vote(self.client_of(caller), max(failures, slow))

    def _culprit(self, calls: int, ended: int, hung: int) -> int:
        """Returns the one client to open for, given how many bad calls ended and hang, or 0."""
        if self.record.culprit:  # the calls were those of the bystanders
            return 0
        hung_client = self.slow_calls.record.overdue_client if self.slow_calls else 0
        rate = min(self.config.error_rate or 1, self.config.slow_call_rate or 1)
        return int(self.record.blame.culprit(calls, ended, hung, hung_client, rate))

    def _judge(self, now: float) -> None:
        config = self.config
        self.forget_departed()
        calls, failures, slow, hung = self.totals(now)
        enough = calls >= config.min_calls
        if config.error_count and failures >= config.error_count:
            cause = "error_count"
        elif enough and config.error_rate and failures / calls >= config.error_rate:
            cause = "error_rate"
        elif enough and config.slow_call_rate and slow / calls >= config.slow_call_rate:
            cause = "slow_call_rate"
        elif self._cap and hung >= self._cap:
            cause = "all_slots_hung"
        else:
            return
        self._open(now, cause, self._culprit(calls, max(failures, slow - hung), hung))
        self.record.blame.in_a_row = 0  # from here on it counts rounds of probes

    def _open(self, now: float, cause: str, culprit: int) -> None:
        record, config = self.record, self.config
        if culprit != record.culprit:
            record.culprit, record.bystanders_since = culprit, 0
        record.failed_rounds = record.failed_rounds + 1 if record.state == HALF_OPEN else 0
        grown = config.open_for * 2 ** min(record.failed_rounds, _MOST_DOUBLINGS)
        record.open_until = _after(now, min(grown, config.max_open_for or config.open_for))
        if not culprit:
            self._decide(now, to_open=True)
        self._enter(now, OPEN, cause)

    def _is_open_for_all(self) -> bool:
        return self.record.state != CLOSED and not self.record.culprit

    def _decide(self, now: float, to_open: bool) -> None:
        self.record.decided_at, self.record.has_decided_to_open = now, to_open
        self.record.decisions += 1

    def _enter(self, now: float, state: int, cause: str) -> None:
        record, old = self.record, self.record.state
        calls, failures, slow, _ = self.totals(now)
        # The state is written last: a worker killed before that leaves a change still to be made.
        record.generation += 1
        record.probes_passed = 0
        record.probe_due[:] = [0.0] * MOST_PROBES
        if self.slow_calls:
            self.slow_calls.clear()
        record.state = state
        if state != old:
            record.entered[state] += 1
        if state != old or state == OPEN:  # it may have been open for one client until now
            names = STATE_NAMES[old], STATE_NAMES[state]
            left = self.cool_down_left(now)
            self._on_transition(
                Transition(*names, cause, calls, failures, slow, left, bool(record.culprit))
            )


def _paused(since: float) -> float:
    return -(since + _UPLOAD_GRACE)


def _after(now: float, seconds: float) -> float:
    """Returns a time in whole nanoseconds, as the clock has: 0.1 + 0.2 is a hair above 0.3."""
    return round(now + seconds, 9)
