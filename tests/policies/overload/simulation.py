"""A seeded discrete-event model of a server, driving the real overload controller.

A request waits in one of three places:
- "workers": in front of single-threaded workers, each with a controller of its own;
- "threads": in front of one worker's threads;
- "pool": inside the app, for one of a pool's connections.
"""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf, log

from guardrail._policies.cap import LEVELS
from guardrail._policies.overload.backlog import Wait
from guardrail._policies.overload.controller import Overload

_TICK = 0.004  # the kernel's, in which a socket's age is counted
_REFUSAL = 0.00002  # seconds of the server's time


def constant(mean):
    return lambda dice, now: mean


def lognormal(mean, sigma):
    return lambda dice, now: dice.lognormvariate(log(mean) - sigma**2 / 2, sigma)


def heavy_tailed(mean):
    """The 99th percentile is ten times the median."""
    return lognormal(mean, 1.0)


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


@dataclass
class Traffic:
    arrivals: Callable
    service: Callable
    name: str = "work"
    priority: str = "normal"


@dataclass(slots=True)
class Request:
    route: str
    arrived: float
    work: float
    refused: bool = False
    started: float = inf
    answered: float = inf

    @property
    def latency(self):
        return self.answered - self.arrived


@dataclass
class Result:
    requests: list
    servers: int
    timeout: float
    controllers: list = field(default_factory=list)

    def between(self, start=0.0, end=inf, route=None):
        return [r for r in self.requests if start <= r.arrived < end and route in (None, r.route)]

    def refused(self, start=0.0, end=inf, route=None):
        requests = self.between(start, end, route)
        return sum(request.refused for request in requests) / len(requests)

    def goodput(self, start, end, route=None):
        """The share of the servers' time that went to requests which did not wait too long."""
        useful = sum(
            max(0.0, min(end, r.answered) - max(start, r.answered - r.work))
            for r in self.requests
            if not r.refused
            and r.work < inf
            and r.latency - r.work <= self.timeout
            and route in (None, r.route)
        )
        return useful / (self.servers * (end - start))

    def latency(self, start, end, quantile=0.99, route=None):
        served = sorted(r.latency for r in self.between(start, end, route) if not r.refused)
        return served[int(len(served) * quantile)] if served else inf


def simulate(where, servers, *traffic, seed=1, timeout=inf, skew=0.0, unfair=0.0):
    """Clients give up after `timeout`. `skew` is added to every wait that the guard reads.

    The share `unfair` of arrivals jumps the queue, as at a `threading.Semaphore`.
    """
    dice = random.Random(seed)
    requests = sorted(
        (
            Request(each.name, at, each.service(dice, at))
            for each in traffic
            for at in each.arrivals(dice)
        ),
        key=lambda request: request.arrived,
    )
    levels = {each.name: LEVELS[each.priority] for each in traffic}
    controllers = [Overload() for _ in range(servers if where == "workers" else 1)]
    idle = deque(controllers[number % len(controllers)] for number in range(servers))
    queue, running, order = deque(), [], itertools.count()

    def admits(controller, now, request):
        load = controller.route(request.route, levels[request.route])
        wait = None
        if now >= controller.next_sample:
            age = (now // _TICK - request.arrived // _TICK) * _TICK
            wait = Wait(age + skew, gone=age > timeout)
        request.refused = bool(wait) and controller.sheds(now, load, wait)
        if not request.refused:
            request.started = now
            load.in_flight += 1
        return not request.refused

    def serve(now):
        while idle and queue:
            controller, request = idle.popleft(), queue.popleft()
            runs = where == "pool" or admits(controller, now, request)
            done = now + (request.work if runs else _REFUSAL)
            heapq.heappush(running, (done, next(order), controller, request))

    def answered(controller, now, request, latency):
        controller.answered(now, controller.routes[request.route], latency)

    def run_until(time):
        while running and running[0][0] <= time:
            now, _, controller, request = heapq.heappop(running)
            request.answered = now
            if not request.refused:
                answered(controller, now, request, now - request.started)
            idle.append(controller)
            serve(now)

    for request in requests:
        run_until(request.arrived)
        if where != "pool" or admits(controllers[0], request.arrived, request):
            if where == "pool" and request.work == inf:  # it hangs, and holds no connection
                continue
            if where == "pool" and not request.work:  # a cache hit needs no connection
                request.answered = now = request.arrived
                answered(controllers[0], now, request, 0.0)
                continue
            (queue.appendleft if unfair and dice.random() < unfair else queue.append)(request)
            serve(request.arrived)
    run_until(inf)
    return Result(requests, servers, timeout, controllers)
