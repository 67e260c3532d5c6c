"""The one rule that refuses: while overloaded, a request that has waited past its allowance.

calm       nothing is refused. Evidence of harm, on any worker, starts shedding on all
shedding   the allowance is about a quarter of the time that clients wait, which leaves the rest
           for the work and the network. It is calm again once the offered load fits
"""

from ctypes import Structure, c_double, c_int32, c_int64
from math import inf

from guardrail._overload.ranking import RANKS

QUIET = 0.02  # a shorter wait is no queue: the kernel counts a socket's age in ticks of up to 10 ms

_ALLOWANCE = 1 / 4
# The rank that is being cut into holds the queue at the allowance. These are for the others.
_SPARED, _SHED_FIRST = 2.5, 1 / 4
_LEAST_IN_COSTS = 2  # so that a worker always has a request to go on with
_COST_MEMORY = 32  # requests; enough to even out a heavy tail
_LASTS = 2  # patiences after the last refusal, or seconds: it must outlast clients' retries
_ODD_SHARE = 0.05  # chance alone takes so many past the allowance of a queue that stands near it
# While under that share of the latest requests is refused, the allowance is so many times as long.
# A load that fits is then refused no more, and its overload lapses. A flood soon brings it back.
_FEW, _LENIENT = 0.1, 2
_SHARE_MEMORY = 128  # requests; refusals come in bursts, so among fewer a mild overload has lulls
# Threads that all refuse at once leave no work under way. So for so many seconds after one has
# refused, the others leave that to it, and their allowance is so many times as long.
_REFUSING, _RELIEVED = 0.01, 1.2
_STARVED, _FLUSH = 2, 0.002  # allowances, and seconds; see `note_starving`
# In each cycle the queue settles, the usual load is measured, and the allowance dips for a moment;
# see `_test_whether_the_load_fits`. In allowances:
_SETTLE, _USUAL, _DIP, _DIPS_TO = 4, 4, 2, 1 / 4
_DIP_BEGINS, _CYCLE = _SETTLE + _USUAL, _SETTLE + _USUAL + _DIP
_DIPS_END = 1  # a backlog is refused in one burst, so the dip's end alone must show a rise too
_LEAST_IN_A_DIP = 20  # refusals in its end; chance alone can double fewer
_AS_USUAL, _IN_DIP, _AT_END = range(3)


class OverloadRecord(Structure):
    """A server's overload. Its workers share a queue, so what one of them learns holds for all."""

    _fields_ = [
        ("since", c_double),
        ("until", c_double),
        ("patience", c_double),  # how long clients wait
        ("longest_fit", c_double),  # the longest wait that would do no harm
        ("longest_timeout", c_double),  # of those harmed; requests with a longer one are spared
        ("cycle", c_double),  # the present one, in which the next two are counted
        ("refused_at", c_double),
        ("refuser", c_int64),  # the thread that made that latest refusal
        ("admitted", c_int32),  # as usual
        ("refused", c_int32 * 3),  # as usual, in its dip, and in the end of that
    ]


class Shedder:
    """One worker's refusals. Workers write the record with no lock: a lost count does no harm."""

    def __init__(self, record: OverloadRecord) -> None:
        self.record = record
        self._cost = 0.0  # the time between two admissions while requests wait: 1 / capacity
        self._surplus = 0.0  # the work that refusals have kept from the queue, less time to spare
        self._refused_share = 1.0
        self._refused_at, self._seen_at = [-inf] * RANKS, [-inf] * RANKS
        self._since = self._last_admitted = self._last_seen = self._starved_at = -inf

    def is_shedding(self, now: float) -> bool:
        record = self.record
        if now < record.until and record.since != self._since:  # another worker may have said so
            self._since, self._surplus, self._refused_share = record.since, self._memory(), 1.0
        return bool(now < record.until)

    def has_seen_clients_leave(self) -> bool:
        """Returns whether the latest overload's patience was measured, and not assumed."""
        return bool(self.record.patience == self.record.longest_fit)

    def declare(self, now: float, patience: float, longest_fit: float, timeout: float) -> None:
        """Starts an overload on all workers, or corrects what is known of its clients."""
        record = self.record
        # Leavers that are found only at their responses seem more patient than they were.
        was_seen = now < record.until and self.has_seen_clients_leave()
        if not was_seen or longest_fit < record.longest_fit:
            record.patience, record.longest_fit = patience, longest_fit
        record.longest_timeout = max(timeout, record.longest_timeout if now < record.until else 0)
        if now >= record.until:
            record.since, record.cycle, record.admitted, record.refused[:] = now, 0, 0, (0, 0, 0)
        self._surplus, record.until = self._memory(), now + self._memory()

    def note_arrival(self, now: float, waited: float) -> None:
        if waited < QUIET:  # there was no queue, so the worker has had time to spare
            self._surplus = max(0.0, self._surplus - max(0.0, now - self._last_seen - self._cost))
        self._last_seen = now
        if now < self.record.until:
            self._test_whether_the_load_fits(now)

    def note_starving(self, now: float, by_socket: float, patience: float) -> None:
        """Shortens an event loop's turns for a while, if this request was far past its allowance.

        A loop accepts few connections in each turn, uvloop only one. So while turns are long, new
        connections starve behind kept-alive ones.
        """
        if by_socket > _STARVED * _ALLOWANCE * patience:
            self._starved_at = now

    def note_admission(self, now: float, waited: float) -> None:
        self._refused_share -= self._refused_share / _SHARE_MEMORY
        if waited > QUIET:
            cost = min(now - self._last_admitted, 4 * waited)  # a longer gap was mostly idle
            self._cost += (cost - self._cost) / _COST_MEMORY if self._cost else cost
            self._last_admitted = now
            self.record.admitted += now < self.record.until and self._is_usual(now)

    def allowance(self, now: float, rank: int, patience: float, thread: int = 0) -> float:
        """How long a request of that rank may wait."""
        full, lately = _ALLOWANCE * patience, now - self._memory() / _LASTS
        self._seen_at[rank] = now
        cut = next((each for each, at in enumerate(self._refused_at) if at > lately), None)
        if cut is None:
            cut = max(each for each, at in enumerate(self._seen_at) if at > lately)
        if rank < cut:
            return _SPARED * full
        if now < self._starved_at + _FLUSH:
            return -inf
        if self._refused_share < _FEW and now >= self._starved_at + full:
            return _LENIENT * full
        share = 0 if now < self._starved_at + full else _DIPS_TO if self._is_in_a_dip(now) else 1
        allowance = min(full, max(share * full, _LEAST_IN_COSTS * self._cost))
        if rank > cut:
            return max(QUIET / 2, allowance * _SHED_FIRST)
        record = self.record
        is_relieved = thread and thread != record.refuser and now < record.refused_at + _REFUSING
        return max(QUIET / 2, allowance * (_RELIEVED if is_relieved else 1))

    def note_refusal(self, now: float, rank: int, thread: int = 0) -> None:
        record = self.record
        record.refuser, record.refused_at = thread, now
        self._refused_share += (1 - self._refused_share) / _SHARE_MEMORY
        is_starving = now <= self._starved_at + _ALLOWANCE * record.patience
        was_shortened = is_starving or self._is_in_a_dip(now)  # so it may not be this rank's turn
        if not (was_shortened and self._is_worse_refused(now, rank)):
            self._refused_at[rank] = now
        if self._surplus > 0:
            record.until = now + self._memory()
        self._surplus = min(self._memory(), self._surplus + self._cost)
        if self._is_usual(now):
            record.refused[_AS_USUAL] += 1
        elif self._is_in_a_dip(now):
            record.refused[_IN_DIP] += 1
            left = _CYCLE - self._time_in_cycle(now)[1]
            record.refused[_AT_END] += left <= _DIPS_END

    def _is_worse_refused(self, now: float, rank: int) -> bool:
        return max(self._refused_at[rank + 1 :], default=-inf) > now - self._memory() / _LASTS

    def _test_whether_the_load_fits(self, now: float) -> None:
        """Ends an overload that only chance, or the refusals themselves, keep up.

        A fixed number of clients that ask again at once look like a flood for as long as they are
        refused. But they come more often when the allowance dips, which a real flood does not.
        """
        record, (cycle, part) = self.record, self._time_in_cycle(now)
        if part >= _DIP_BEGINS and record.admitted:
            share = (record.refused[_AS_USUAL] + 1) / record.admitted
            if share < _FEW:  # its own mean still holds the refusals that began the overload
                self._refused_share = min(self._refused_share, share)
            if share < _ODD_SHARE:
                record.until = now
        if cycle != record.cycle:
            usual = self._offered(_AS_USUAL, _USUAL)
            in_dip = min(self._offered(_IN_DIP, _DIP), self._offered(_AT_END, _DIPS_END))
            is_whole = self._starved_at < now - (_USUAL + _DIP) * _ALLOWANCE * record.patience
            if in_dip > 2 * usual and record.refused[_AT_END] >= _LEAST_IN_A_DIP and is_whole:
                record.until = now
            record.cycle, record.admitted, record.refused[:] = cycle, 0, (0, 0, 0)

    def _time_in_cycle(self, now: float) -> tuple[float, float]:
        """The cycle's number, and how many allowances of it have passed."""
        allowances = (now - self.record.since) / (_ALLOWANCE * self.record.patience)
        return divmod(float(allowances) + 1, _CYCLE)  # the first has no dip to settle after

    def _is_usual(self, now: float) -> bool:
        return _SETTLE <= self._time_in_cycle(now)[1] < _DIP_BEGINS

    def _is_in_a_dip(self, now: float) -> bool:
        """There is none if few are refused, or if a closed loop of so many would not fit."""
        record = self.record
        return bool(
            self._time_in_cycle(now)[1] >= _DIP_BEGINS
            and record.refused[_AS_USUAL] > _FEW * record.admitted
            and self._offered(_AS_USUAL, _USUAL) * _ALLOWANCE * record.patience < record.longest_fit
        )

    def _offered(self, part: int, allowances: int) -> float:
        """The load in a part of this cycle, as a multiple of what is served."""
        served = max(1, self.record.admitted) / _USUAL
        return float(1 + self.record.refused[part] / allowances / served)

    def _memory(self) -> float:
        return float(_LASTS * max(1.0, self.record.patience))
