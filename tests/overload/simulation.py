"""A seeded discrete-event model of a server and its clients, which drives real permits.

A request waits in one of three places:
- "workers": in front of single-threaded workers, each with a guard of its own;
- "threads": in front of one worker's threads;
- "pool": inside the app, for one of a pool's connections.

All kinds of traffic share those workers, threads or connections, unless one `has_own_pool`.
"""

import heapq
import itertools
import logging
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf, log

from guardrail import Guard, Rule
from guardrail._core import request as core
from guardrail._core.permit import Permit
from guardrail._core.pools import ServerPool
from guardrail._core.request import QueueWait
from guardrail._core.waits import Pause
from guardrail._shared.store import Store
from tests.support.permits import admit
from tests.support.tables import PatternTable

PLACES = ("workers", "threads", "pool")

_TICK = 0.004  # the kernel's, in which a socket's age is counted
_REFUSAL = 0.00005  # seconds of the server's time
_UPKEEP_EVERY = 0.5  # as by a worker's background thread
_NETWORK = 0.001  # until a client that asks again is back


def constant(mean):
    return lambda dice, now: mean


def lognormal(mean, sigma):
    return lambda dice, now: dice.lognormvariate(log(mean) - sigma**2 / 2, sigma)


def heavy_tailed(mean):
    """The 99th percentile is ten times the median."""
    return lognormal(mean, 1.0)


def changing(at, before, after):
    return lambda dice, now: (before if now < at else after)(dice, now)


def steps(*phases):
    """A rate from (rate, seconds) pairs. A rate of (from, to) is a ramp."""

    def arrivals(dice):
        start = 0.0
        for rate, seconds in phases:
            first, last = rate if isinstance(rate, tuple) else (rate, rate)
            peak, now = max(first, last), start
            while peak and (now := now + dice.expovariate(peak)) < start + seconds:
                if dice.random() * peak < first + (last - first) * (now - start) / seconds:
                    yield now
            start += seconds

    return arrivals


def users(count, start=0.0, over=0.0):
    """The first requests of a closed loop. Give its `Traffic` a `repeats_until`."""
    return lambda dice: [start + over * number / count for number in range(count)]


@dataclass
class Traffic:
    arrivals: Callable
    service: Callable
    name: str = "work"
    priority: str = "normal"
    method: str = "GET"
    path: Callable | None = None  # from the dice, where it is not /NAME
    clients: int = 1  # addresses, which no other traffic has
    timeout: float | None = None  # in place of the simulation's
    retries: int = 0  # at once, after a refusal or a time-out
    repeats_until: float = 0.0  # a closed loop: each asks again when it has its response
    has_own_pool: bool = False  # it waits for nothing inside the app
    settings: dict = field(default_factory=dict)  # of its rule


@dataclass(slots=True)
class Request:
    traffic: Traffic
    arrived: float
    work: float
    client: str
    timeout: float
    retries: int
    refused: bool = False
    answered: float = inf
    is_over: bool = False  # for its client

    @property
    def route(self):
        return self.traffic.name

    @property
    def latency(self):
        return self.answered - self.arrived


@dataclass
class Result:
    requests: list
    servers: int
    guards: list = field(default_factory=list)

    def between(self, start=0.0, end=inf, route=None):
        return [r for r in self.requests if start <= r.arrived < end and route in (None, r.route)]

    def refused(self, start=0.0, end=inf, route=None):
        """The share that was refused while its client still waited. `served` sees time-outs too."""
        requests = self.between(start, end, route)
        return sum(r.refused and r.latency < r.timeout for r in requests) / len(requests)

    def served(self, start=0.0, end=inf, route=None):
        """The share that was served in time."""
        requests = self.between(start, end, route)
        return sum(not r.refused and r.latency <= r.timeout for r in requests) / len(requests)

    def goodput(self, start, end, route=None):
        """The share of the servers' time that went to responses which came in time."""
        useful = sum(
            max(0.0, min(end, r.answered) - max(start, r.answered - r.work))
            for r in self.requests
            if not (r.refused or r.traffic.has_own_pool)
            and r.latency <= r.timeout
            and route in (None, r.route)
        )
        return useful / (self.servers * (end - start))

    def latency(self, start, end, quantile=0.99, route=None):
        served = sorted(r.latency for r in self.between(start, end, route) if not r.refused)
        return served[int(len(served) * quantile)] if served else inf


@dataclass(slots=True)
class _Exchange(core.Request):
    """A request as its permit sees it."""

    model: "_Model"
    request: Request
    worker: object
    permit: Permit | None = None
    pause: Pause | None = None
    path: str = ""
    has_client = True

    @property
    def blocks_a_thread(self):
        return self.model.where != "pool"

    @property
    def raw(self):
        return self.request

    def peer(self):
        return self.request.client

    def queue_wait(self):
        model, request = self.model, self.request
        age = (model.now // _TICK - request.arrived // _TICK) * _TICK
        left_after = request.timeout if self.has_left() else None
        return QueueWait(age + model.skew, left_after, trusted=not model.skew)

    def has_left(self):
        return self.model.hang_up and self.model.now - self.request.arrived > self.request.timeout


class _Model:
    def __init__(self, where, servers, traffic, seed, timeout, skew, unfair, hang_up, guard):
        self.where, self.timeout, self.skew = where, timeout, skew
        self.unfair, self.hang_up = unfair, hang_up
        self.dice, self.now, self.requests = random.Random(seed), 0.0, []
        self._events, self._order, self._queue = [], itertools.count(), deque()
        rules = {f"/{t.name}": Rule(priority=t.priority, **t.settings) for t in traffic}
        table = PatternTable(f"/{t.name}" for t in traffic if not t.path)
        count, store = servers if where == "workers" else 1, Store()
        self.guards = [Guard(rules=rules, clock=lambda: self.now, **guard) for _ in range(count)]
        for each in self.guards:
            if where == "threads":
                each._runtime.pool = ServerPool(
                    "threads", lambda: servers, False, self._queue.__len__
                )
            each._runtime.use(store, None)
        routers = [each._runtime.app(table).router for each in self.guards]
        self._idle = deque(routers[number % count] for number in range(servers))
        self._router = routers[0]
        for each in traffic:
            for moment in each.arrivals(self.dice):
                client = f"{each.name}-{self.dice.randrange(each.clients)}"
                self.at(moment, self._arrive, each, client, each.retries)

    def at(self, moment, function, *arguments):
        if moment < inf:
            heapq.heappush(self._events, (moment, next(self._order), function, arguments))

    def run(self):
        upkeep_at = 0.0
        while self._events:
            self.now, _, function, arguments = heapq.heappop(self._events)
            if self.now > upkeep_at:
                upkeep_at = self.now + _UPKEEP_EVERY
                for each in self.guards:
                    each._runtime.binder.isolation.before_snapshot()
            function(*arguments)

    # The clients.

    def _arrive(self, traffic, client, retries):
        work, timeout = traffic.service(self.dice, self.now), traffic.timeout or self.timeout
        self.requests.append(request := Request(traffic, self.now, work, client, timeout, retries))
        exchange = _Exchange(self, request, self._router)
        if self.hang_up:
            self.at(self.now + timeout + 1e-6, self._give_up, exchange)
        if self.where == "pool":
            self._enter(exchange)
        else:
            self._wait_for_a_server(exchange)

    def _give_up(self, exchange):
        self._end(exchange.request, is_served=False)
        if self.where == "pool":  # an ASGI server tells of it at once
            self._wake(exchange, exchange.pause)

    def _end(self, request, is_served):
        if not request.is_over:
            request.is_over, traffic = True, request.traffic
            if not is_served and request.retries:
                self.at(
                    self.now + _NETWORK, self._arrive, traffic, request.client, request.retries - 1
                )
            elif self.now < traffic.repeats_until:
                self.at(self.now + _NETWORK, self._arrive, traffic, request.client, traffic.retries)

    # The guard.

    def _enter(self, exchange):
        traffic = exchange.request.traffic
        exchange.path = traffic.path(self.dice) if traffic.path else f"/{traffic.name}"
        exchange.permit = Permit(exchange.worker.find(traffic.method, exchange.path), exchange)
        self._follow(exchange, admit(exchange.permit))

    def _follow(self, exchange, step):
        request = exchange.request
        if isinstance(step, Pause):
            exchange.pause = step
            if step.waiter:
                step.waiter.wake = lambda: self.at(self.now, self._wake, exchange, step)
            self.at(self.now + step.seconds, self._wake, exchange, step)
        elif step:
            request.refused = True
            self.at(self.now + _REFUSAL, self._finish, exchange, self.where != "pool")
        elif self.where != "pool":
            self.at(self.now + request.work, self._finish, exchange, True)
        elif request.traffic.has_own_pool or request.work in (0, inf):  # a cache hit, or it hangs
            self.at(self.now + request.work, self._finish, exchange, False)
        else:
            self._wait_for_a_server(exchange)

    def _wake(self, exchange, pause):
        if pause and exchange.pause is pause:
            exchange.pause = None
            self._follow(exchange, admit(exchange.permit))

    # The servers.

    def _wait_for_a_server(self, exchange):
        jumps = self.unfair and self.dice.random() < self.unfair
        (self._queue.appendleft if jumps else self._queue.append)(exchange)
        self._serve()

    def _serve(self):
        while self._idle and self._queue:
            exchange = self._queue.popleft()
            exchange.worker = self._idle.popleft()
            if self.where == "pool":
                self.at(self.now + exchange.request.work, self._finish, exchange, True)
            else:
                self._enter(exchange)

    def _finish(self, exchange, frees_a_server):
        request, permit = exchange.request, exchange.permit
        request.answered = self.now
        if not request.refused:
            permit.respond(200)
            permit.first_chunk()
        permit.release()
        self._end(request, is_served=not request.refused)
        if frees_a_server:
            self._idle.append(exchange.worker)
            self._serve()


def simulate(
    where, servers, *traffic, seed=1, timeout=inf, skew=0.0, unfair=0.0, hang_up=True, **guard
):
    """Clients want a response within `timeout`, and then leave, unless they never `hang_up`.

    `skew` is how far behind a proxy's stamps are. The share `unfair` of arrivals jumps the
    queue, as at a `threading.Semaphore`. Other arguments go to `Guard`.
    """
    model = _Model(where, servers, traffic, seed, timeout, skew, unfair, hang_up, guard)
    logging.disable(logging.WARNING)
    try:
        model.run()
    finally:
        logging.disable(logging.NOTSET)
    assert not any(each._runtime.reporter._told for each in model.guards)
    return Result(model.requests, servers, model.guards)
