"""The lock between processes, of both kinds, with real processes that die and stop."""

import multiprocessing
import os
import signal
import time
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest

from guardrail._policies.breaker.circuit import CircuitRecord
from guardrail._state import lock
from guardrail._state.shared import SharedStore
from guardrail.testing import ManualClock

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True, params=["spin", "file"])
def kind(request, monkeypatch):
    if request.param == "spin" and not lock.HAS_SPIN_LOCKS:
        pytest.skip("this platform has no spin locks")
    monkeypatch.setattr("guardrail._state.shared.HAS_SPIN_LOCKS", request.param == "spin")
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


def test_workers_take_turns(join, worker, monkeypatch):
    monkeypatch.setattr(lock, "_LONGEST_WAIT", 60)  # a busy machine must not look like a death

    def add_slowly(store):
        record = counter(store)
        for _ in range(300):
            with store.lock:
                before = record.generation
                time.sleep(0)
                record.generation = before + 1

    record = counter(join())
    for process in [worker(add_slowly) for _ in range(4)]:
        process.join()
    assert record.generation == 4 * 300


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_holder_that_dies_or_stops_holds_the_others_up_once_at_most(join, worker, naps, number):
    def hold(store):
        store.lock.acquire()
        os.kill(os.getpid(), number)

    store = join()
    os.waitid(os.P_PID, worker(hold).pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    with store.lock:
        naps.clear()
    for _ in range(3):
        with store.lock:
            assert not naps


def test_the_lock_excludes_again_after_a_stopped_holder_has_gone_on(join, naps):
    stopped, running = join(), join()
    with stopped.lock, running.lock:
        pass
    with running.lock:
        naps.clear()
    with stopped.lock, running.lock:
        assert naps


def test_a_pause_of_the_whole_container_does_not_cost_a_holder_its_turn(join, monkeypatch):
    def nap(_):
        clock.advance(0.1)
        if next(naps) == 2:
            events.append("released")
            holder.lock.release()

    holder, waiter, clock, naps, events = join(), join(), ManualClock(), count(1), []
    monkeypatch.setattr(lock, "_usleep", nap)
    monkeypatch.setattr(lock, "time", SimpleNamespace(monotonic=clock))
    holder.lock.acquire()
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
