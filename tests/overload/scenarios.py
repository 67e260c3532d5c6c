"""Simulated traffic, each with one figure and a bar for it. Capacity is 100 requests a second.

The tests run them on fixed seeds, and `./run bench simulate` on many others.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.overload.simulation import (
    PLACES,
    Traffic,
    changing,
    constant,
    heavy_tailed,
    lognormal,
    simulate,
    steps,
    users,
)

SERVERS, WORK, UNLIMITED = 4, constant(0.04), 100_000
# With heavy tails, over a tenth of the work is in requests that take half of the time-out or more.
HEAVY_BAR = 0.8


class Scenario(NamedTuple):
    name: str
    where: str
    figure: Callable  # from a seed
    bar: float


SCENARIOS = []


def scenario(name, bar, places=PLACES, **arguments):
    def add(function):
        for where in places:
            SCENARIOS.append(Scenario(name, where, partial(function, where, **arguments), bar))
        return function

    return add


# Overload. The figure is goodput, from 3 s to 8 s after the load rises unless it says otherwise.


@scenario("goodput at 3x, with three retries", 0.85, retries=3)
@scenario("goodput at 3x, heavy tails", HEAVY_BAR, servers=10, work=heavy_tailed(0.1))
@scenario("goodput at 10x", 0.85, load=10)
@scenario("goodput at 3x", 0.9)
def flood(where, seed, load=3, servers=SERVERS, work=WORK, retries=0):
    traffic = Traffic(steps((50, 2), (100 * load, 8)), work, retries=retries, clients=50)
    return simulate(where, servers, traffic, seed=seed, timeout=1).goodput(5, 10)


@scenario("goodput at 3x, clients never hang up (11 s to 20 s)", 0.9)
def hidden_departures(where, seed):
    traffic = Traffic(steps((50, 2), (300, 20)), WORK)
    return simulate(where, SERVERS, traffic, seed=seed, timeout=1, hang_up=False).goodput(13, 22)


@scenario("quiet clients served beside a flood", 0.95)
def quiet_clients(where, seed):
    loud = Traffic(steps((0, 2), (300, 8)), WORK, "loud", path=lambda dice: "/work")
    quiet = Traffic(steps((30, 10)), WORK, "quiet", path=loud.path, clients=20)
    return simulate(where, SERVERS, loud, quiet, seed=seed, timeout=1).served(5, 10, "quiet")


@scenario("a cheap path served beside a flood of new paths", 0.95)
def cheap_path(where, seed):
    def any_path(dice):
        return "/" + "".join(dice.choices("abcdefgh", k=9))

    flood = Traffic(steps((50, 2), (300, 8)), WORK, path=any_path)
    cheap = Traffic(steps((50, 10)), constant(0.0003), "cheap", path=lambda dice: "/cheap")
    cheap.has_own_pool = True
    return simulate(where, SERVERS, flood, cheap, seed=seed, timeout=1).served(5, 10, "cheap")


# Traffic that the bare app serves. The figure is the share that is served.


@scenario("a batch job served, beside an impatient few", 1, impatient=6)
@scenario("a batch job served", 1)
def batch_job(where, seed, impatient=0):
    batch = Traffic(users(200, over=4), WORK, repeats_until=16)
    few = Traffic(steps((impatient, 16)), WORK, "few", timeout=0.2)
    return simulate(where, SERVERS, batch, few, seed=seed, timeout=30).served(route="work")


@scenario("twice the capacity for 2 s served", 1)
def short_surge(where, seed):
    traffic = Traffic(steps((50, 2), (200, 2), (50, 8)), WORK)
    return simulate(where, SERVERS, traffic, seed=seed, timeout=30).served()


@scenario("a burst of 400 served", 1)
def burst(where, seed):
    traffic = Traffic(steps((10, 2), (4000, 0.1), (10, 8)), WORK, method="POST")
    return simulate(where, SERVERS, traffic, seed=seed, timeout=30).served()


@scenario("a closed loop served, 6 s after a stall", 1)
def stall(where, seed):
    stalls = iter([3.0])

    def work(dice, now):
        return next(stalls, 0.01) if now > 2 else lognormal(0.01, 0.3)(dice, now)

    traffic = Traffic(users(100), work, repeats_until=16)
    return simulate(where, 1, traffic, seed=seed, timeout=2).served(11, 16)


@scenario("a cold surge served, on a route that scales", 1, places=["pool"])
def cold_surge(where, seed):
    traffic = Traffic(steps((200, 15)), lognormal(2, 1.5))
    return simulate(where, UNLIMITED, traffic, seed=seed).served()


@scenario("a dependency that slows 30 times served", 1, places=["pool"])
def slower_dependency(where, seed):
    traffic = Traffic(steps((100, 20)), changing(5, constant(0.05), lognormal(1.5, 0.6)))
    return simulate(where, UNLIMITED, traffic, seed=seed).served()
