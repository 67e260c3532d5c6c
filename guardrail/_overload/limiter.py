"""Moves a queue out of the app into the guard, where it can be ordered and dropped from.

    OFF       no request is held
    PROBING   a queue is suspected, so requests are held. That is no reason to refuse any yet
    ON        holding has made the others quicker, so the queue is real

OFF goes to PROBING on a flood, or when clients are harmed. PROBING goes to ON or to OFF after one
round of responses. Both go to OFF once the limit has long held nobody.

The limit is Little's law: the queue's throughput, times the latency that is wanted. The first round
and every so many are low ones. They let the queue run empty, to measure the latency without it.
"""

from enum import Enum
from math import ceil, inf

from guardrail._core.latency import QUICK, late_after
from guardrail._core.queue import Defer, Waiter, WaitQueue
from guardrail._overload.estimate import (
    LEAST_SAMPLES,
    WORTH_MOVING,
    QueueEstimate,
    RouteLoad,
    Ticket,
)
from guardrail._overload.ranking import RANKS

_ALIKE = 4  # a request that is so many times quicker or slower does not wait in the same queue
_CHANGE = 1.25  # a smaller ratio between two latencies may be chance
_HANDOVER = 0.04  # seconds of work, for the time that a busy worker takes to wake a request
_LOW_EVERY = 8  # rounds
_LONGEST_LOW = 4.0  # seconds; after that a low round does with the least samples
_UNUSED_FOR, _UNUSED_IN_LATENCIES = 2.0, 16  # the longer of the two counts


class State(Enum):
    OFF, PROBING, ON = range(3)


class AdaptiveLimiter:
    """One worker's limit, and the requests that it holds back.

    Routes that share a pool would bid each other up under a limit each. So one limit covers all
    that are delayed, and those that are on time pass it by.
    """

    def __init__(self, defer: Defer) -> None:
        self.state, self.limit = State.OFF, 0
        self.inside, self.queue = QueueEstimate(), WaitQueue(RANKS, defer)
        self.is_tight = False  # requests are being shed. Until then it errs on the high side
        self.serves_newest = False  # clients are leaving, and nobody may be refused yet
        self._woken = 0  # requests that have been given room, and are yet to start
        self._capacity = self._unqueued = self._before = 0.0
        self._round: list[tuple[Ticket, float]] = []
        self._until_low = self._rises = 0  # rounds
        self._excess = 0  # the requests in the queue beyond the limit, as the round began
        self._round_began = self._needed_at = self._started_at = 0.0

    def start(self, now: float) -> None:
        """Starts probing, if there is no limit yet and anything seems to queue."""
        inside = self.inside
        if self.state is State.OFF and inside.length > 1 and inside.wait() > WORTH_MOVING:
            self.state, self._needed_at, self._unqueued = State.PROBING, now, 0.0
            self._capacity, self._before = inside.throughput, inside.latency
            self._begin_round(now, until_low=0)

    def added_wait(self) -> float:
        """Returns how long a request that is let in will yet wait inside the app."""
        return self._wanted() - self._least()

    def enqueue(self, now: float, load: RouteLoad, rank: int) -> Waiter | None:
        """Returns None if the request need not wait."""
        if not (self.limit and load.is_delayed) or (self._room(now) > 0 and not self.queue):
            return None
        return self.queue.add(rank, now)

    def leave(self, now: float, waiter: Waiter) -> None:
        if waiter.granted:
            self._woken -= 1
            self.update(now)
        else:
            self.queue.remove(waiter)

    def note_start(self, now: float, load: RouteLoad) -> Ticket:
        self.inside.in_flight += 1
        load.in_flight += 1
        if load.is_delayed:
            self._started_at = now
        return self.inside.join(now, load)

    def note_end(self, now: float, ticket: Ticket, latency: float | None) -> None:
        """Counts a request out. It has no `latency` if it was cancelled, or waits for an upload."""
        load, inside = ticket.load, self.inside
        inside.in_flight -= 1
        load.in_flight -= 1
        if latency is not None and not load.is_delayed and load.is_routine(latency):
            inside.overtake(ticket)
        elif latency is not None:
            load.note_latency(latency, load.in_flight, not (self.limit and load.is_delayed))
            load.latest.append(latency)
            if not self.limit:
                load.note_crowd(ticket.crowd, latency)
            inside.set_delayed(load, self._is_delayed(load, latency))
            if not load.is_delayed:
                inside.overtake(ticket)
            elif ticket in load.tickets and not self._has_jumped(ticket, latency):
                inside.overtake(ticket)
                inside.note_latency(now, ticket, latency)
                if self.limit:
                    self._note_sample(now, ticket, latency)
                elif inside.is_flooded(now, load):
                    self.start(now)
        inside.remove(ticket)
        if self.limit:
            self.update(now)

    def update(self, now: float) -> None:
        """Lifts a limit that is not needed, and wakes the held requests for which there is room."""
        if self.queue or self.inside.length > self.limit:
            self._needed_at = now
        elif now - self._needed_at > max(_UNUSED_FOR, _UNUSED_IN_LATENCIES * self._wanted()):
            self._stop()
        newest = self.serves_newest and self.state is State.PROBING
        while self._room(now) > 0 and (waiter := self.queue.first(newest)):
            self._woken += 1
            self.queue.end_wait(waiter, granted=True)

    def _room(self, now: float) -> float:
        if not self.limit:
            return inf
        inside = self.inside
        # If those in the queue hang, only a request that overtakes them can show it.
        has_stalled = now - max(inside.moved_at, self._started_at) > max(1.0, inside.latency)
        return max(self.limit - inside.length, has_stalled) - self._woken

    def _is_delayed(self, load: RouteLoad, latency: float) -> bool:
        slower = max(latency, load.latency)
        is_late = slower > QUICK and (load.is_new() or slower > late_after(load.baseline))
        if not self.limit:
            return is_late
        # Its routes are quick again under it, and must stay under it all the same.
        least, most = self._wanted() / _ALIKE, _ALIKE * max(self._wanted(), self.inside.latency)
        is_alike = least < max(slower, *load.latest) and min(load.latest) < most
        is_alike &= load.baseline < _ALIKE * self._wanted()
        return is_alike and (is_late or load.is_delayed)

    def _has_jumped(self, ticket: Ticket, latency: float) -> bool:
        """Returns whether a response came too soon to have queued, as from a cache."""
        if latency <= QUICK or self.inside.is_first(ticket):
            return latency <= QUICK
        is_too_quick = bool(self.limit) and latency < self._wanted() / _ALIKE
        return is_too_quick or ticket.load.has_jumped(latency)

    def _least(self) -> float:
        """Returns the latency without a queue."""
        return max(self.inside.baseline, self._unqueued)

    def _wanted(self) -> float:
        """Returns the latency to keep: enough of a queue that the pool is never idle."""
        least = self._least()
        wanted = late_after(least)
        if self.is_tight:  # a queue that keeps no order starves some, so it must be shorter still
            wanted = wanted if self.inside.keeps_order else _CHANGE**2 * least
            wanted = min(wanted, max(_CHANGE * least, least + WORTH_MOVING / 2))
        return max(wanted, least + _HANDOVER)

    def _note_sample(self, now: float, ticket: Ticket, latency: float) -> None:
        if ticket.started < self._round_began or ticket.place > self.limit + 1:
            self._before = max(self._before, latency)
            return
        self._round.append((ticket, latency))
        if len(self._round) < (
            max(3 * LEAST_SAMPLES, self.limit) if self._until_low else LEAST_SAMPLES
        ):
            return
        total = sum(latency for _, latency in self._round)
        places = sum(ticket.place for ticket, _ in self._round)
        end = self._end_round if self._until_low else self._end_low_round
        end(now, total / len(self._round), places / total)

    def _end_round(self, now: float, latency: float, throughput: float) -> None:
        has_slowed = latency > _CHANGE**2 * self._wanted()
        if self._needed_at > self._round_began:
            # While it brings no queue, the limit is too low, but nothing says by how much.
            self._rises = self._rises + 1 if latency < (self._least() + self._wanted()) / 2 else 0
            if has_slowed or self._rises > 1:
                self._capacity = throughput * _CHANGE ** min(4, max(0, self._rises - 1))
            else:
                self._capacity = (self._capacity + throughput) / 2
        self._begin_round(now, 0 if has_slowed else self._until_low - 1)

    def _end_low_round(self, now: float, latency: float, throughput: float) -> None:
        is_late = latency >= late_after(self._least())
        first = min(ticket.started for ticket, _ in self._round)
        # If all were as late, it was no chance: they still queued, or the pool has slowed.
        is_steady = is_late and min(each for _, each in self._round) > latency / 2
        is_enough = len(self._round) >= 3 * LEAST_SAMPLES or (
            is_steady and now - first > _LONGEST_LOW
        )
        if self.state is State.PROBING and latency * _CHANGE**2 > self._before:
            for ticket, _ in self._round:  # the delay is the route's own
                ticket.load.baseline = ticket.load.latency
            self._stop()
        elif not is_late or is_enough:
            if is_steady and first > self._round_began:  # so the capacity may be a wrong guess
                drained = self._excess / (first - self._round_began)
                self._capacity = min(self._capacity, _CHANGE * max(throughput, drained))
            self.state, self._unqueued = State.ON, latency
            self._begin_round(now, _LOW_EVERY)

    def _begin_round(self, now: float, until_low: int) -> None:
        self._round, self._round_began, self._until_low = [], now, until_low
        if until_low:
            self.limit = ceil(self._capacity * self._wanted())
        else:
            self.limit = max(1, round(self._capacity * self._least() / _CHANGE))
        self._excess = self.inside.length - self.limit

    def _stop(self) -> None:
        self.state, self.limit, self.serves_newest = State.OFF, 0, False
