"""One cap's queue across workers. Each worker is a store of its own, and time is passed in."""

import itertools
import threading
from operator import call

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail._cap.limiter import CapLimiter, CapRecord
from guardrail._core.counters import ABANDONED, claim_counters, read_counters
from guardrail._core.queue import LEVELS
from guardrail._runtime.snapshots import take_snapshot
from guardrail._shared.workers import Workers, WorkerTable

HIGH, NORMAL, LOW = LEVELS.values()


class Server:
    """Workers that react to a notification only when told to."""

    def __init__(self, workers=3, limit=1, queue_size=None):
        self.record, self.table, self.notified = CapRecord(), WorkerTable(size=workers), []
        self.workers = [
            CapLimiter(self.record, Workers(self.table, index, self.notified.append), call)
            for index in range(workers)
        ]
        for slots in self.workers:
            slots.limit, slots.queue_size = limit, queue_size

    def release(self, index, now):
        self.workers[index].release(now)

    def react(self, now, stopped=()):
        for answered in itertools.count():
            assert answered < 100, "the workers notify each other without end"
            if not self.notified:
                return
            if (index := self.notified.pop(0)) not in stopped:
                self.workers[index].dispatch(now)


def test_a_freed_slot_notifies_only_the_worker_whose_turn_it_is():
    server = Server()
    a, b, c = server.workers
    assert a.acquire(1, NORMAL)
    earlier, later = c.enqueue(2, NORMAL, False), b.enqueue(3, NORMAL, False)
    server.release(0, 4)
    assert server.notified == [2]
    server.react(4)
    assert (earlier.granted, later.granted) == (True, None)


def test_a_fresh_arrival_does_not_overtake_another_workers_waiter_unless_it_outranks_it():
    server = Server()
    a, b, _ = server.workers
    assert a.acquire(1, NORMAL)
    b.enqueue(2, NORMAL, False)
    server.release(0, 3)
    assert not a.acquire(3, NORMAL)
    assert a.acquire(3, HIGH)


def test_the_queue_size_is_a_total():
    a, b, c = Server(queue_size=2).workers
    assert a.acquire(1, NORMAL)
    assert a.enqueue(2, NORMAL, False) and b.enqueue(3, NORMAL, False)
    assert c.enqueue(4, NORMAL, False) is None


def test_a_higher_priority_takes_the_place_of_the_lowest_in_any_worker_once():
    server = Server(queue_size=2)
    a, b, c = server.workers
    assert a.acquire(1, NORMAL)
    normal, low = a.enqueue(2, NORMAL, False), b.enqueue(3, LOW, False)
    assert a.enqueue(4, HIGH, False)
    assert c.enqueue(5, NORMAL, False) is None  # the low one's place is spoken for
    server.react(5)
    assert (normal.granted, low.granted) == (None, False)
    assert sum(server.record.waiting) == 2


def test_a_stopped_worker_loses_its_turn_without_a_busy_loop_and_is_served_when_it_is_back():
    server = Server(workers=4, limit=2)
    a, stopped, c, d = server.workers
    assert a.acquire(1, NORMAL) and a.acquire(1, NORMAL)
    asleep = [stopped.enqueue(2, NORMAL, False) for _ in range(2)]
    awake = [c.enqueue(3, NORMAL, False), d.enqueue(3, NORMAL, False)]
    server.release(0, 4)
    server.release(0, 4)
    server.react(4, stopped=[1])
    assert [waiter.granted for waiter in awake] == [None, None]

    c.dispatch(4.1)
    server.react(4.1, stopped=[1])
    assert [waiter.granted for waiter in awake] == [True, True]

    stopped.dispatch(5)
    server.release(2, 5)
    server.react(5)
    assert [waiter.granted for waiter in asleep] == [True, None]


def test_a_slot_that_a_dead_worker_leaves_is_not_kept_for_a_stopped_one_for_ever():
    server = Server()
    dead, stopped, running = server.workers
    assert dead.acquire(1, NORMAL)
    stopped.enqueue(2, NORMAL, False)
    server.table.assign(0, 0)
    assert not running.acquire(3, NORMAL)
    assert running.acquire(3.1, NORMAL)


ACTIONS = st.sampled_from(["arrive", "arrive", "release", "leave", "react"])


@given(st.integers(1, 3), st.lists(st.tuples(ACTIONS, st.integers(0, 2), st.integers(0, 2))))
def test_in_any_order_the_cap_holds_no_slot_idles_and_everything_comes_back(limit, steps):
    server = Server(limit=limit, queue_size=4)
    running, waiting = [], []

    def collect():
        running.extend(index for index, waiter in waiting if waiter.granted)
        waiting[:] = [(index, waiter) for index, waiter in waiting if waiter.granted is None]
        assert sum(server.record.held) == len(running) <= limit

    for number, (action, index, level) in enumerate(steps):
        now, slots = 1 + number / 1e6, server.workers[index]
        if action == "arrive" and slots.acquire(now, level):
            running.append(index)
        elif action == "arrive" and (waiter := slots.enqueue(now, level, False)):
            waiting.append((index, waiter))
        elif action == "release" and running:
            server.release(running.pop(level % len(running)), now)
        elif action == "leave" and waiting:
            index, waiter = waiting.pop(level % len(waiting))
            server.workers[index].leave(now, waiter)
        elif action == "react":
            server.react(now)
            collect()
            assert len(waiting) <= 4 and (len(running) == limit or not waiting)
        collect()
    while running or server.notified:
        if running:
            server.release(running.pop(), 1.01)
        server.react(1.01)
        collect()
    assert not waiting and not any(server.record.waiting)


def cap_of(store, limit=1):
    slots = CapLimiter(store.record(CapRecord, "cap"), store.workers, store.deferred.append)
    slots.limit = limit
    slots.refresh(0)
    return slots


@pytest.mark.timeout(30)
def test_a_notification_wakes_a_sleeping_worker_which_does_not_poll(join):
    holder, sleeper = join(), join()
    assert cap_of(holder).acquire(1, NORMAL)
    cap_of(sleeper).enqueue(2, NORMAL, False)
    asleep = threading.Thread(target=sleeper.wait_until_notified, args=[600], daemon=True)
    asleep.start()
    asleep.join(0.05)
    assert asleep.is_alive()

    cap_of(holder).release(3)
    holder.run_deferred()
    asleep.join()


def test_a_stopped_holder_of_the_lock_leaves_the_cap_exact(join):
    stopped, running = join(), join()
    first, second = cap_of(stopped, 2), cap_of(running, 2)
    with stopped.lock:
        assert first.acquire(1, NORMAL)
        with running.lock:
            assert [second.acquire(2, NORMAL) for _ in range(2)] == [True, False]


def test_a_late_release_by_a_worker_that_left_does_not_touch_its_successor(join):
    witness, leaver = join(), join()
    late = cap_of(leaver)
    assert late.acquire(1, NORMAL)
    leaver.close()
    successor = join()
    assert successor.workers.index == leaver.workers.index and cap_of(successor).acquire(2, NORMAL)
    late.release(3)
    assert not cap_of(witness).acquire(3, NORMAL)


def test_a_new_worker_never_makes_a_dead_ones_requests_seem_alive(join):
    witness, dead = join(), join()
    assert cap_of(dead).acquire(1, NORMAL)
    dead.record(CapRecord, "cap").limit = 1
    dead.close()
    assert join().workers.index == 1
    assert [cap.in_flight for cap in take_snapshot(witness, 2).caps.values()] == [0]
    assert cap_of(witness).acquire(2, NORMAL)


def test_a_reaper_that_is_stopped_does_not_hold_up_the_next(join):
    dead, stopped, running = join(), join(), join()
    assert cap_of(dead).acquire(1, NORMAL)
    claim_counters(dead, "/a").started = 1
    dead.close()
    with stopped.folder.vacant(0) as is_vacant:
        running.reap()
        assert is_vacant
        assert cap_of(running).acquire(2, NORMAL)
        assert join().workers.index == 3
    assert [each.outcomes[ABANDONED] for each in read_counters(running)["/a"]] == [1]
