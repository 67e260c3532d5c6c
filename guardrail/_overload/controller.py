"""One worker's overload control. Every method needs the thread lock."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from random import expovariate

from guardrail._core.queue import Defer, Waiter
from guardrail._core.request import QueueWait
from guardrail._overload.harm import Departures, StandingWait
from guardrail._overload.latency import RouteLatency
from guardrail._overload.limiter import AdaptiveLimiter
from guardrail._overload.offset import WaitOffset
from guardrail._overload.ranking import Ranking
from guardrail._overload.shedding import QUIET, OverloadRecord, Shedder
from guardrail._overload.watermark import Watermark

# While all is calm, one request in so many seconds is sampled. No wait can grow by more meanwhile.
_SAMPLE_EVERY = 0.025
# Without `client_timeout`: in seconds, or in the route's own latencies if that is longer.
_TIMEOUT, _TIMEOUT_IN_LATENCIES = 10.0, 20
_ASSUMED, _ASSUMED_IN_LATENCIES = 1.0, 5  # the patience, once the wait has passed that unseen
_HOLD_AT_ONCE = 0.5  # seconds; then a held request is judged again


def _jitter() -> float:
    """A request's part of the allowance, where threads or workers take turns at one queue.

    At a sharp edge they fall into step, and then all refuse at once, with no work under way.
    """
    return min(1.6, 0.5 + 0.3 * expovariate(1))


@dataclass(slots=True, eq=False)
class Arrival:
    """A request that is sampled, as every one is while any wait."""

    load: RouteLatency
    level: int
    client: object
    is_write: bool
    blocks_a_thread: bool
    client_timeout: float | None
    jitter: float = field(default_factory=_jitter)
    rank: int = 0
    in_front: float = 0.0  # its wait before the guard
    held: float = 0.0  # and under the limit
    has_left: bool = False
    must_run: bool = False  # it can be held no longer
    is_unheld: bool = False  # see `AdaptiveLimiter.lets_pass`
    waiter: Waiter | None = None
    concurrency: int = 0  # as it started

    def may_have_left(self) -> bool:
        """Whether it has waited enough for its socket to be worth a look."""
        return self.in_front + self.held + self.load.delay() > QUIET


class Overload:
    """Samples waits, holds requests back under the limit, and refuses them while overloaded."""

    def __init__(self, record: OverloadRecord, defer: Defer, is_shadow: bool) -> None:
        self.next_sample, self._is_shadow = -inf, is_shadow
        self.limiter, self.watermark, self.offset = (
            AdaptiveLimiter(defer),
            Watermark(),
            WaitOffset(),
        )
        self._shedder, self._ranking = Shedder(record), Ranking()
        self._departures = Departures()
        self._standing = defaultdict[float | None, StandingWait](StandingWait)  # by time-out

    def cause(self, now: float) -> str | None:
        """Why requests are being refused, if they are."""
        if self._shedder.is_overloaded(now):
            return "concurrency" if self.limiter.is_confirmed else "queue"
        return "cpu" if self.watermark.share < 1 else None

    def update(self, now: float) -> None:
        """Keeps up while no request arrives, and with what the CPU and other workers show."""
        self.limiter.update(now)
        if self.cause(now):
            self.next_sample = now

    def refuses_on_arrival(self, now: float, arrival: Arrival, wait: QueueWait | None) -> bool:
        """Returns whether to shed this request. Call it only from `next_sample` on."""
        wait, limiter = wait or QueueWait(0.0), self.limiter
        arrival.in_front = self.offset.queued(wait)
        arrival.rank = self._ranking.rank(arrival.level, arrival.load, arrival.client)
        limiter.update(now)
        longest = max(self._waited(arrival), limiter.queue.longest_wait(now))
        self._shedder.note_arrival(now, longest)
        own_timeout = max(_TIMEOUT, _TIMEOUT_IN_LATENCIES * arrival.load.baseline)
        timeout, inside = arrival.client_timeout or own_timeout, limiter.unmoved_wait(arrival.load)
        standing = self._standing[arrival.client_timeout]
        if standing.stands(now, longest + inside, timeout) and not self._is_strict(now, arrival):
            self._meet_harm(now, arrival, arrival.client_timeout or _ASSUMED, timeout / 2)
        is_calm = longest < QUIET and not (limiter.limit or wait.needs_next or self.cause(now))
        self.next_sample = now + _SAMPLE_EVERY if is_calm else now
        if wait.trusted and self._is_strict(now, arrival):
            self._shedder.note_starving(now, arrival.in_front, self._patience(arrival))
        is_refused = self._refuses(now, arrival, wait.left_after)
        self.offset.note_decision(now, wait, is_refused and not arrival.has_left)
        return is_refused or (self.watermark.share < 1 and self.watermark.refuses(arrival.level))

    def hold(self, now: float, arrival: Arrival) -> float | None:
        """How long to hold the request before `refuses_held`, or None if it may run."""
        if not (arrival.waiter or self._is_shadow):
            arrival.waiter = self.limiter.enqueue(now, arrival.load, arrival.rank)
        if arrival.waiter is None or arrival.waiter.granted or arrival.must_run:
            return None
        arrival.is_unheld = self.limiter.lets_pass(arrival.load)
        if arrival.is_unheld:
            return None
        if not (self._is_strict(now, arrival) and self.limiter.is_confirmed):
            return _HOLD_AT_ONCE
        return min(_HOLD_AT_ONCE, max(QUIET, self._allowance(now, arrival) - self._waited(arrival)))

    def refuses_held(self, now: float, arrival: Arrival, has_left: bool) -> bool:
        """Judges a held request again, when it is woken or its time is up."""
        assert arrival.waiter
        arrival.held = now - arrival.waiter.since
        self.limiter.update(now)
        return self._refuses(now, arrival, arrival.in_front + arrival.held if has_left else None)

    def note_start(self, now: float, arrival: Arrival) -> None:
        """Records that a sampled request starts. Call it once `limiter` has counted it."""
        arrival.concurrency = self.limiter.concurrency
        if arrival.is_unheld:
            self.limiter.note_unheld(+1)
        self._shedder.note_admission(now, arrival.in_front + arrival.held)
        self.stop_holding(now, arrival)

    def stop_holding(self, now: float, arrival: Arrival) -> None:
        if waiter := arrival.waiter:
            arrival.waiter = None
            self.limiter.leave(now, waiter)

    def note_end(self, now: float, arrival: Arrival, latency: float | None, has_left: bool) -> None:
        """Counts a sampled request out. `latency` is the time to its first chunk, if it had one."""
        load = arrival.load
        if arrival.is_unheld:
            self.limiter.note_unheld(-1)
        if latency is not None:
            # A route that is merely slow asks for little, so a long latency is cut short.
            self._ranking.note_work(load, arrival.client, min(latency, _ASSUMED / 4))
        if not arrival.has_left:
            elapsed = arrival.in_front + arrival.held + (latency or 0.0)
            if has_left:
                # A limit is a sign of a queue, which a baseline learnt in that queue would hide.
                inside = (latency or 0.0) if self.limiter.limit else load.delay()
                self._note_departure(now, arrival, elapsed, inside)
            else:
                self._departures.stayed(elapsed)
        self.limiter.note_end(now, load, latency, arrival.concurrency)

    def _refuses(self, now: float, arrival: Arrival, left_after: float | None) -> bool:
        """The one rule."""
        if left_after is not None and not arrival.has_left:
            arrival.has_left = True
            self._note_departure(now, arrival, left_after)
        if not self._is_strict(now, arrival):
            # Nobody will see a read's response, but a write may matter without one.
            has_waited = arrival.in_front + arrival.held > QUIET
            return arrival.has_left and has_waited and not arrival.is_write
        if is_late := self._waited(arrival) > self._allowance(now, arrival):
            self._shedder.note_refusal(now, arrival.rank)
        return is_late or arrival.has_left

    def _is_strict(self, now: float, arrival: Arrival) -> bool:
        """Whether it is overloaded for this request. Harm to less patient routes does not count."""
        timeout = arrival.client_timeout or _TIMEOUT
        return self._shedder.is_overloaded(now) and timeout <= self._shedder.record.longest_timeout

    def _waited(self, arrival: Arrival) -> float:
        """Its wait in all, without the delay of a limit that may yet prove needless."""
        if self.limiter.limit and self._is_shadow:  # none is held, so the queue stays inside
            return arrival.in_front + arrival.load.delay()
        return arrival.in_front + (arrival.held if self.limiter.is_confirmed else 0.0)

    def _allowance(self, now: float, arrival: Arrival) -> float:
        """How long it may wait, less what it will yet wait inside the app."""
        limit = self.limiter.limit if arrival.waiter else None
        jitter = arrival.jitter if arrival.blocks_a_thread else 1.0
        allowance = self._shedder.allowance(now, arrival.rank, self._patience(arrival), jitter)
        return max(allowance / 2, allowance - limit.added_wait()) if limit else allowance

    def _patience(self, arrival: Arrival) -> float:
        """How long its client waits: as configured, as seen, or as assumed."""
        record = self._shedder.record
        was_seen = record.patience == record.longest_fit
        least = arrival.load.baseline * (1 if was_seen else _ASSUMED_IN_LATENCIES)
        return arrival.client_timeout or float(max(record.patience, least))

    def _note_departure(
        self, now: float, arrival: Arrival, after: float, inside: float = 0
    ) -> None:
        """Records that a client left `after` so many seconds, some spent `inside` the app."""
        held = arrival.held if self.limiter.limit else 0.0  # a limit that was lifted was wrong
        queued = max(arrival.in_front + held + inside, self._waited(arrival))
        self.limiter.note_departure()
        if patience := self._departures.left(now, queued, after):
            if self._shedder.is_overloaded(now):
                self.offset.forget()
            self._meet_harm(now, arrival, patience, patience)
            if self.limiter.limit:
                self.limiter.limit.cut_to_fit(now, patience)

    def _meet_harm(self, now: float, arrival: Arrival, patience: float, longest_fit: float) -> None:
        """Starts refusing, unless the wait may be a limit's own doing, or be no queue at all."""
        limiter = self.limiter
        limiter.meet_harm(now, arrival.load)
        # Where each held request occupies a thread, holding also causes a wait in front.
        is_in_front = arrival.in_front > patience / 2 and not (
            arrival.blocks_a_thread and limiter.queue
        )
        if is_in_front or limiter.is_confirmed or not limiter.limit or self._is_shadow:
            self._shedder.declare(now, patience, longest_fit, arrival.client_timeout or _TIMEOUT)
