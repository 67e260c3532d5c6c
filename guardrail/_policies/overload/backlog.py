"""Sheds on the queue in front of one worker: patient with bursts, strict with standing queues.

The input is how long each request waited before the middleware saw it. The unit is the `cost` of
a request: the time from admitting one to seeing the next, while the next was waiting. That is a
sync worker's whole call, a thread pool's call divided by its threads, and an event loop's CPU time,
so no rule here needs to know the server.

Patient, it refuses nothing. It turns strict on evidence that the queue will not drain: the wait
is past its patience and still growing, or clients are giving up. Strict, it refuses whatever
waited for more than about two costs, which leaves the worker a request or two to go on with. It
relaxes when what arrives would fit again.

Constants marked "simulated" come from tests/overload, and those marked "measured" from
benchmarks/overload.py.
"""

from math import exp, inf, sqrt
from typing import NamedTuple

# A person notices a second; below it a queue harms nobody, however quick the route.
LEAST_PATIENCE = 1.0
# At 70% load a queue passes 15 costs for under 1 request in 10,000 (the M/D/1 tail, e^-0.68x).
# Uneven costs stretch that tail by E[S²]/E[S]² (Pollaczek-Khinchine), so patience grows with it.
PATIENCE_IN_COSTS = 15
MOST_VARIABILITY = 16.0
# Simulated: the shortest allowance that keeps one server over 90% busy at 1.5 times its capacity.
_ALLOWANCE_IN_COSTS = 2.0
_LEAST_ALLOWANCE = 0.010  # the kernel counts a socket's age in ticks of up to 10 ms
# Whoever has the shortest allowance holds the queue at it, and one this much longer is rarely hit.
_SPARED = 6.0
LIGHT_ROUTE = 4.0  # one that asks for under a quarter of the heaviest's work is not the cause
_ABANDONED, _ABANDONED_FADE = 4, 0.9  # simulated: it takes about a quarter of the queue
_LEVEL = 0.02  # of a second a second: the wait under 2% more than capacity
_QUIET = 0.020  # a shorter wait teaches nothing
_STALE, _FLUSH = 3.0, 0.002  # measured; see `_too_late`
_COST_MEMORY, _LATENCY_MEMORY = 48, 512  # in requests


class Wait(NamedTuple):
    seconds: float
    gone: bool = False  # the client has hung up
    trusted: bool = True  # False for a header, which a client can forge


class Demand:
    """The work that one route has lately asked of this worker, refused requests included."""

    __slots__ = ("cost", "recent", "at")

    def __init__(self) -> None:
        self.cost = self.recent = self.at = 0.0

    def now(self, now: float, memory: float) -> float:
        return self.recent * exp((self.at - now) / memory) if self.recent else 0.0


class Backlog:
    def __init__(self) -> None:
        self.strict = False
        self.needs_next_wait = False  # the next request must be measured too
        self.cost = 0.0
        self._cost_samples = 0
        self._answers, self._latencies, self._squares = 0, 0.0, 0.0
        self._last_seen = self._last_long_wait = -inf
        self._last_admitted: Demand | None = None
        self._heaviest = Demand()
        self._offset = 0.0
        # Patient: the evidence so far.
        self._lowest, self._lowest_arrived, self._suspicion_ends = inf, 0.0, -inf
        self._after_burst = inf
        self._abandoned, self._abandoned_until, self._abandoned_fade = 0.0, -inf, 1.0
        # Strict.
        self._surplus = 0.0
        self._last_shed = self._flush_until = -inf
        self._shed_at = [-inf, -inf, -inf]  # by level, of routes that are not light
        self._refusing_since: tuple[float, float] | None = None

    def answered(self, latency: float, count: int = 1) -> None:
        self._answers += count
        self._latencies += count * latency
        self._squares += count * latency * latency
        if self._answers >= _LATENCY_MEMORY:
            self._answers //= 2
            self._latencies /= 2
            self._squares /= 2

    def sheds(self, now: float, wait: Wait, demand: Demand, level: int) -> bool:
        self._offset = min(self._offset, wait.seconds)
        waited = wait.seconds - self._offset
        shed = wait.gone
        if self.strict or waited > _QUIET:
            self._learn_cost(now, waited)
            spread = variability(self._answers, self._latencies, self._squares)
            patience = max(LEAST_PATIENCE, PATIENCE_IN_COSTS * self.cost * spread)
            light = self._is_light(now, demand, patience)
            if self.strict:
                self.strict = self._still_overloaded(now, patience)
            elif self._is_standing(now, waited, wait, patience):
                self.strict, self._surplus, self._last_shed = True, patience, now
            if self.strict:
                allowance = max(_LEAST_ALLOWANCE, _ALLOWANCE_IN_COSTS * self.cost * sqrt(spread))
                factor = self._favour(now, level, light, patience)
                if self._too_late(now, waited, wait.trusted, allowance, factor):
                    shed = True
                    if not light:
                        self._shed_at[level] = now
                self._follow(now, wait.seconds, shed, allowance)
        elif now - self._last_seen > _QUIET + 3 * self.cost:
            self._suspicion_ends = -inf  # it was idle, so a queue after this is a new one
        self.needs_next_wait = waited > _QUIET or wait.gone
        if self.needs_next_wait:
            self._last_long_wait = now
        if not wait.trusted and waited < LEAST_PATIENCE / 2:
            # A real queue delays everybody, so an honest request refutes a forged one.
            self._suspicion_ends = -inf
        self._last_seen, self._last_admitted = now, None if shed else demand
        return shed

    def is_calm(self, now: float) -> bool:
        return now - self._last_long_wait > LEAST_PATIENCE

    def learn_no_cost(self) -> None:
        """The time from the request last seen to the next will not be that request's cost."""
        self._last_admitted = None

    def rest(self, now: float) -> None:
        """Relaxes when traffic has stopped altogether."""
        if now - self._last_seen > self._surplus + PATIENCE_IN_COSTS * self.cost:
            self.strict = False

    def _learn_cost(self, now: float, waited: float) -> None:
        if (demand := self._last_admitted) and waited > 0:
            # A request that waited briefly after a long gap found the worker idle for most of it.
            cost = min(now - self._last_seen, 4 * waited)
            self._cost_samples = min(self._cost_samples + 1, _COST_MEMORY)
            self.cost += (cost - self.cost) / self._cost_samples
            demand.cost += (cost - demand.cost) / 8 if demand.cost else cost

    def _is_light(self, now: float, demand: Demand, memory: float) -> bool:
        demand.recent, demand.at = demand.now(now, memory) + demand.cost, now
        heaviest = self._heaviest.now(now, memory)
        if demand.recent >= heaviest:
            self._heaviest = demand
        return demand.recent * LIGHT_ROUTE < heaviest

    def _is_standing(self, now: float, waited: float, wait: Wait, patience: float) -> bool:
        if self._are_giving_up(now, waited, wait.gone, patience):
            return True
        if waited < patience / 2:
            return False
        # Growth is measured from the shortest long wait: after a stall the waits only fall.
        if now > self._suspicion_ends or waited < self._lowest:
            self._lowest, self._lowest_arrived = waited, now - waited
            self._after_burst = waited
        self._suspicion_ends = now + patience
        if self._after_burst < patience:  # a short queue that stays level is one that it copes with
            self._after_burst += _LEVEL * (now - self._last_seen)
        if not wait.trusted:  # no real wait grows faster than time passes
            waited = min(waited, now - self._lowest_arrived)
        # A burst's wait grows too, but its requests all arrived at one moment. It may grow further.
        if now - waited - self._lowest_arrived < patience / 5:
            self._after_burst = waited
        self._after_burst = min(self._after_burst, waited)
        return waited - self._after_burst > patience / 2 or waited - self._lowest > 2 * patience

    def _are_giving_up(self, now: float, waited: float, gone: bool, patience: float) -> bool:
        """Clients that give up hold the wait below their time-out, so it may never look long."""
        if not gone:
            self._abandoned *= self._abandoned_fade
            return False
        self._abandoned = self._abandoned + 1 if now < self._abandoned_until else 1
        self._abandoned_until = now + patience
        # Some clients always leave early. They are evidence only as a large share of all.
        self._abandoned_fade = _ABANDONED_FADE if waited < patience / 2 else 1.0
        return self._abandoned >= _ABANDONED

    def _still_overloaded(self, now: float, patience: float) -> bool:
        """The surplus is the queue that there would be if nothing were refused, up to a bound."""
        self._surplus = min(patience, self._surplus + self.cost) - (now - self._last_seen)
        return self._surplus > 0 and now - self._last_shed < patience

    def _favour(self, now: float, level: int, light: bool, patience: float) -> float:
        """How many allowances a route may wait. Levels count down from high priority."""
        is_shed = [now - at < patience for at in self._shed_at]
        if any(is_shed[:level]):
            return 0.5
        return _SPARED ** (any(is_shed[level + 1 :]) + light)

    def _too_late(
        self, now: float, waited: float, trusted: bool, allowance: float, factor: float
    ) -> bool:
        # uvloop accepts one connection in each turn, so new connections starve behind kept-alive
        # ones. A stale request shows that. Refusing briefly makes short turns, which clear them.
        if trusted and waited > _STALE * allowance:
            self._flush_until = now + _FLUSH
        return waited > allowance * factor or (factor <= 1 and now < self._flush_until)

    def _follow(self, now: float, seconds: float, shed: bool, allowance: float) -> None:
        """Discounts a wait that refusing everything does not shorten, since it is no queue.

        A proxy's clock that runs behind gives one, and so does a slow outer middleware.
        """
        if not shed:
            self._refusing_since = None
            return
        self._last_shed = now
        since, before = self._refusing_since = self._refusing_since or (now, seconds)
        if now - since > 10 * allowance:
            if abs(seconds - before) < (now - since) / 2:
                self._offset = min(seconds, before)
            self._refusing_since = None


def variability(count: int, total: float, squares: float) -> float:
    """E[S²]/E[S]²: 1 for equal times, 2 for exponential ones, more for heavy tails."""
    return min(MOST_VARIABILITY, max(1.0, count * squares / total**2)) if total > 1e-9 else 1.0
