"""One worker's overload control. Every method needs the thread lock."""

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from guardrail._core.pools import ThreadLimiter
from guardrail._core.queue import Defer
from guardrail._core.request import CLIENT_TIMEOUT, QueueWait
from guardrail._overload.estimate import WORTH_MOVING, RouteLoad
from guardrail._overload.harm import Departures, StandingWait
from guardrail._overload.limiter import AdaptiveLimiter, State
from guardrail._overload.offset import WaitOffset
from guardrail._overload.ranking import Ranking
from guardrail._overload.shedding import QUIET, OverloadRecord, Shedder
from guardrail._overload.threads import ThreadQueue
from guardrail._overload.watermark import Watermark

# While all is calm, one request in so many seconds is sampled. No wait can grow by more meanwhile.
_SAMPLE_EVERY = 0.025
_TIMEOUT_IN_LATENCIES = 20  # of the route's own, without `client_timeout` and if that is longer
_ASSUMED, _ASSUMED_IN_LATENCIES = 1.0, 5  # the patience, once the wait has passed that unseen
_HOLD_AT_ONCE = 0.5  # seconds; then a held request is judged again
_MOST_JUDGEMENTS = 40  # within its client's patience, where that is long


@dataclass(slots=True, eq=False)
class Arrival:
    """A request that is sampled, as every one is while any wait."""

    load: RouteLoad
    level: int
    client: object
    is_write: bool
    blocks_a_thread: bool
    client_timeout: float | None
    thread: int = 0  # its id on the host, where threads or workers take turns at one queue
    rank: int = 0
    queue_rank: int = 0
    queued: float = 0.0  # its wait before the guard, and for a thread
    held: float = 0.0  # and under the adaptive limit
    has_left: bool = False
    is_impatient: bool = False  # see `Passage`

    def timeout(self) -> float:
        own = max(CLIENT_TIMEOUT, _TIMEOUT_IN_LATENCIES * self.load.baseline)
        return self.client_timeout or own


class Overload:
    """Samples waits, finds out whether they do harm, and refuses requests while they do."""

    def __init__(
        self, record: OverloadRecord, threads: ThreadLimiter, defer: Defer, is_shadow: bool
    ) -> None:
        self.next_sample, self._is_shadow = -inf, is_shadow
        self.limiter, self.threads = AdaptiveLimiter(defer), ThreadQueue(threads, defer)
        self.watermark, self.offset = Watermark(), WaitOffset()
        self._shedder, self._ranking, self._departures = Shedder(record), Ranking(), Departures()
        self._standing = defaultdict[float | None, StandingWait](StandingWait)  # by time-out

    def cause(self, now: float) -> str | None:
        """Returns why requests are being refused, if they are."""
        if self._shedder.is_shedding(now):
            return "concurrency" if self.limiter.state is State.ON else "queue"
        return "cpu" if self.watermark.share < 1 else None

    def update(self, now: float) -> None:
        """Keeps up while no request arrives, and with what the CPU and other workers show."""
        self.limiter.update(now)
        if self.cause(now):
            self.next_sample = now

    def refuses_on_arrival(self, now: float, arrival: Arrival, wait: QueueWait | None) -> bool:
        """Returns whether to shed this request. Call it only from `next_sample` on."""
        wait, limiter, load = wait or QueueWait(0.0), self.limiter, arrival.load
        arrival.queued = self.offset.queued(wait)
        arrival.rank = self._ranking.rank(arrival.level, load, arrival.client)
        limiter.is_tight = is_shedding = self._shedder.is_shedding(now)
        # Until there is harm a queue keeps its order, but for routes that may not belong in it.
        arrival.queue_rank = arrival.rank if is_shedding or load.is_new() else 2 * arrival.level + 1
        limiter.update(now)
        in_guard = self.threads.queue.longest_wait(now) + limiter.queue.longest_wait(now)
        longest = max(self._waited(arrival), in_guard)
        self._shedder.note_arrival(now, longest)
        timeout = arrival.timeout()
        # A delay inside the app may be no queue, and a trial would make its requests later still.
        # So until they are too late, it counts only as far as there is a wait in front as well.
        most = 0.0 if limiter.limit else inf if load.latency > timeout else longest
        inside = min(load.delay(), most)
        standing = self._standing[arrival.client_timeout]
        if standing.stands(now, longest + inside, timeout) and not self.is_strict(now, arrival):
            # Busy threads refuse nothing, so a shorter patience would lapse between their turns.
            assumed = max(_ASSUMED, load.latency if arrival.thread else 0.0)
            self._meet_harm(now, arrival, arrival.client_timeout or assumed, timeout / 2)
        is_calm = longest < QUIET and not (limiter.limit or wait.needs_next or self.cause(now))
        self.next_sample = now + _SAMPLE_EVERY if is_calm else now
        if self.is_strict(now, arrival):
            self._suspect_a_queue(now, arrival, self._shedder.has_seen_clients_leave())
            if wait.trusted and not arrival.thread:
                self._shedder.note_starving(now, arrival.queued, self._patience(arrival))
        is_refused = self.refuses(now, arrival, wait.left_after)
        self.offset.note_decision(now, wait, is_refused and not arrival.has_left)
        return is_refused or (self.watermark.share < 1 and self.watermark.refuses(arrival.level))

    def refuses(self, now: float, arrival: Arrival, left_after: float | None) -> bool:
        """Returns whether a request has waited too long. This is the one rule that sheds."""
        if left_after is not None and not arrival.has_left:
            arrival.has_left = True
            self._note_departure(now, arrival, left_after)
        if not self.is_strict(now, arrival):
            # Nobody will see a read's response, but a write may matter without one.
            has_waited = arrival.queued + arrival.held > QUIET
            return arrival.has_left and has_waited and not arrival.is_write
        if is_late := self._waited(arrival) > self._allowance(now, arrival):
            self._shedder.note_refusal(now, arrival.rank, arrival.thread)
        return is_late or arrival.has_left

    def next_judgement(self, now: float, arrival: Arrival) -> float:
        """Returns the seconds after which to ask `refuses` again of a request that waits."""
        longest = max(_HOLD_AT_ONCE, self._patience(arrival) / _MOST_JUDGEMENTS)
        if not self.is_strict(now, arrival):
            return longest
        return min(longest, max(QUIET, self._allowance(now, arrival) - self._waited(arrival)))

    def has_probed_enough(self, arrival: Arrival) -> bool:
        """Returns whether a limit that may be needless has held a request for too long."""
        return self.limiter.state is State.PROBING and arrival.held > arrival.timeout()

    def note_start(self, now: float, arrival: Arrival) -> None:
        self._shedder.note_admission(now, arrival.queued + arrival.held)

    def note_end(self, now: float, arrival: Arrival, latency: float | None, has_left: bool) -> None:
        """Records a sampled request's end. `latency` is the time to its first chunk, if any."""
        load = arrival.load
        if latency is not None:
            # A route that is merely slow asks for little, so a long latency is cut short.
            work = load.baseline if self.limiter.limit or load.delay() else latency
            self._ranking.note_work(load, arrival.client, min(work, _ASSUMED / 4))
        if not arrival.has_left:
            elapsed = arrival.queued + arrival.held + (latency or 0.0)
            if has_left:
                # A limit is a sign of a queue, which a baseline learnt in that queue would hide.
                inside = (latency or 0.0) if self.limiter.limit else load.delay()
                self._note_departure(now, arrival, elapsed, inside)
            else:
                self._departures.stayed(elapsed)

    def is_strict(self, now: float, arrival: Arrival) -> bool:
        """Returns whether it sheds for this request. Harm to less patient routes does not count."""
        timeout = arrival.client_timeout or CLIENT_TIMEOUT
        return self._shedder.is_shedding(now) and timeout <= self._shedder.record.longest_timeout

    def _waited(self, arrival: Arrival) -> float:
        """Returns its wait in all, without the delay of a limit that may yet prove needless."""
        if self.limiter.limit and self._is_shadow:  # none is held, so the queue stays inside
            return arrival.queued + arrival.load.delay()
        # While it is held it keeps a thread, which is needed to refuse the queue in front.
        is_in_the_way = arrival.thread and self.limiter.is_tight
        is_counted = self.limiter.state is State.ON or is_in_the_way
        return arrival.queued + (arrival.held if is_counted else 0.0)

    def _allowance(self, now: float, arrival: Arrival) -> float:
        """Returns how long it may wait, less what it will yet wait inside the app."""
        thread = 0 if self.limiter.limit else arrival.thread  # a limit keeps work under way
        allowance = self._shedder.allowance(now, arrival.rank, self._patience(arrival), thread)
        if self.limiter.limit and arrival.load.is_delayed:
            return max(allowance / 2, allowance - self.limiter.added_wait())
        return allowance

    def _patience(self, arrival: Arrival) -> float:
        """Returns how long its client waits: as configured, as seen, or as assumed."""
        record, was_seen = self._shedder.record, self._shedder.has_seen_clients_leave()
        least = arrival.load.baseline * (1 if was_seen else _ASSUMED_IN_LATENCIES)
        return arrival.client_timeout or float(max(record.patience, least))

    def _note_departure(
        self, now: float, arrival: Arrival, after: float, inside: float = 0
    ) -> None:
        """Records that a client left `after` so many seconds, some spent `inside` the app."""
        if arrival.is_impatient:
            return
        limiter = self.limiter
        held = arrival.held if limiter.limit else 0.0  # a limit that was lifted was wrong
        queued = max(arrival.queued + held + inside, self._waited(arrival))
        limiter.serves_newest = bool(limiter.limit)
        if patience := self._departures.left(now, queued, after):
            if self._shedder.is_shedding(now):
                self.offset.forget()
            self._meet_harm(now, arrival, patience, patience)

    def _suspect_a_queue(self, now: float, arrival: Arrival, are_clients_leaving: bool) -> None:
        # A server's threads bound any queue inside the app, and a trial would leave them idle.
        may_fit = not are_clients_leaving and arrival.load.latency < arrival.timeout() / 2
        if arrival.load.delay() > WORTH_MOVING and not (arrival.thread and may_fit):
            self.limiter.start(now)

    def _meet_harm(self, now: float, arrival: Arrival, patience: float, longest_fit: float) -> None:
        """Starts shedding, unless the wait may be a limit's own doing, or be no queue at all."""
        limiter = self.limiter
        self._suspect_a_queue(now, arrival, patience == longest_fit)
        # Where each held request occupies a thread, holding also causes a wait in front.
        is_in_front = arrival.queued > patience / 2 and not (
            arrival.blocks_a_thread and limiter.queue
        )
        if is_in_front or limiter.state is not State.PROBING or self._is_shadow:
            timeout = arrival.client_timeout or CLIENT_TIMEOUT
            self._shedder.declare(now, patience, longest_fit, timeout)
