"""The lock between workers, of both kinds, with its real time-outs and real processes."""

import multiprocessing
import os
import signal
import time
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest

from guardrail._breaker.circuit import CircuitRecord
from guardrail._shared import lock
from guardrail._shared.shared import SharedStore
from guardrail.testing import ManualClock
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True, params=["mutex", "file"])
def kind(request, monkeypatch):
    if request.param == "mutex" and not lock.HAS_ROBUST_MUTEXES:
        pytest.skip("this platform has no robust mutexes")
    monkeypatch.setattr("guardrail._shared.shared.HAS_ROBUST_MUTEXES", request.param == "mutex")
    return request.param


@pytest.fixture
def worker():
    """Runs a function in another worker, with that one's store."""
    processes = []

    def run(function):
        with closing(SharedStore.join("shop", "run", 0)) as store:
            function(store)

    def start(function):
        processes.append(multiprocessing.get_context("fork").Process(target=run, args=[function]))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def naps(monkeypatch):
    """One for each time that this process has slept while it waited for the lock."""
    taken = []
    monkeypatch.setattr(lock, "_usleep", lambda length: taken.append(time.sleep(length / 1e6)))
    return taken


def counter(store):
    return store.record(CircuitRecord, "/a")


def adding(times, seconds):
    def add_slowly(store):
        record = counter(store)
        for _ in range(times):
            with store.lock:
                before = record.generation
                time.sleep(seconds)
                record.generation = before + 1

    return add_slowly


def signalled_inside_the_lock(worker, number):
    def hold(store):
        with store.lock:
            os.kill(os.getpid(), number)

    holder = worker(hold)
    os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    return holder


@pytest.mark.parametrize(("times", "seconds"), [(300, 0), (1, 0.06)], ids=["brief", "descheduled"])
def test_workers_take_turns(join, worker, times, seconds):
    record = counter(join())
    for process in [worker(adding(times, seconds)) for _ in range(4)]:
        process.join()
    assert record.generation == 4 * times


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_holder_that_dies_or_stops_holds_the_others_up_once_at_most(join, worker, naps, number):
    store, other = join(), join()
    signalled_inside_the_lock(worker, number)
    with store.lock:
        assert bool(naps) == (number == signal.SIGSTOP)
        naps.clear()
    for each in (store, other) * 3:
        with each.lock:
            assert not naps


def test_the_others_exclude_each_other_while_a_holder_is_stopped_and_after_it_goes_on(
    join, worker, monkeypatch
):
    store = join()
    record, holder = counter(store), signalled_inside_the_lock(worker, signal.SIGSTOP)
    with store.lock:
        pass
    # With a worker stopped, a holder that a busy machine keeps waiting would be given up too.
    monkeypatch.setattr(lock, "_ROUND", 1)
    adders = [worker(adding(300, 0)) for _ in range(4)]
    eventually(lambda: record.generation > 300)
    os.kill(holder.pid, signal.SIGCONT)
    for process in (holder, *adders):
        process.join()
    assert (record.generation, holder.exitcode) == (4 * 300, 0)


def test_the_lock_excludes_again_after_a_holder_that_hung_has_gone_on(join, naps):
    hung, running = join(), join()
    with hung.lock, running.lock:
        pass
    with running.lock:
        naps.clear()
    with hung.lock, running.lock:
        assert naps


def test_a_pause_of_the_whole_container_does_not_cost_a_holder_its_turn(join, monkeypatch):
    def nap(_):
        clock.advance(10)
        if next(naps) == 2:
            events.append("released")
            holder.lock.__exit__(None, None, None)

    holder, waiter, clock, naps, events = join(), join(), ManualClock(), count(1), []
    monkeypatch.setattr(lock, "_usleep", nap)
    monkeypatch.setattr(lock, "time", SimpleNamespace(monotonic=clock))
    holder.lock.__enter__()
    with waiter.lock:
        events.append("entered")
    assert events == ["released", "entered"]


def test_a_worker_that_has_left_neither_waits_for_the_lock_nor_frees_it(join, naps):
    holder, leaver, third = join(), join(), join()
    leaver.close()
    with holder.lock:
        with leaver.lock:
            assert not naps
        with third.lock:
            assert naps


def test_mutexes_that_were_overwritten_stall_nobody(join, root, naps):
    store = join()
    with open(next(root.glob("*/state")), "r+b") as file:
        file.write(b"\xff" * 4096)
    with store.lock:
        assert not naps
