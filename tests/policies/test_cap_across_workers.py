"""One cap's queue across workers. Each worker is a store of its own, and time is passed in."""

import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail._policies.cap import LEVELS, SlotRecord, Slots
from guardrail._state.counters import ABANDONED, Tally
from guardrail._state.folder import Folder
from guardrail._state.workers import Crew, Roster

HIGH, NORMAL, LOW = LEVELS.values()


class Server:
    """Workers that answer their bells only when told to."""

    def __init__(self, workers=3, limit=1, queue_size=None):
        self.record, roster, self.rung = SlotRecord(), Roster(rows=workers), []
        self.workers = [
            Slots(self.record, Crew(roster, row, self.rung.append), lambda effect: effect())
            for row in range(workers)
        ]
        for slots in self.workers:
            slots.limit, slots.queue_size = limit, queue_size

    def release(self, row, now):
        if self.workers[row].give_back():
            self.workers[row].dispatch(now)

    def answer_bells(self, now, stopped=()):
        for answered in itertools.count():
            assert answered < 100, "the workers ring each other without end"
            if not self.rung:
                return
            if (row := self.rung.pop(0)) not in stopped:
                self.workers[row].dispatch(now)


def test_a_freed_slot_rings_only_the_worker_whose_turn_it_is():
    server = Server()
    a, b, c = server.workers
    assert a.take(1, NORMAL)
    earlier, later = c.enqueue(2, NORMAL, False), b.enqueue(3, NORMAL, False)
    server.release(0, 4)
    assert server.rung == [2]
    server.answer_bells(4)
    assert (earlier.granted, later.granted) == (True, None)


def test_a_fresh_arrival_does_not_overtake_another_workers_waiter_unless_it_outranks_it():
    server = Server()
    a, b, _ = server.workers
    assert a.take(1, NORMAL)
    b.enqueue(2, NORMAL, False)
    server.release(0, 3)
    assert not a.take(3, NORMAL)
    assert a.take(3, HIGH)


def test_the_queue_size_is_a_total():
    a, b, c = Server(queue_size=2).workers
    assert a.take(1, NORMAL)
    assert a.enqueue(2, NORMAL, False) and b.enqueue(3, NORMAL, False)
    assert c.enqueue(4, NORMAL, False) is None


def test_a_higher_priority_takes_the_place_of_the_lowest_in_any_worker_once():
    server = Server(queue_size=2)
    a, b, c = server.workers
    assert a.take(1, NORMAL)
    normal, low = a.enqueue(2, NORMAL, False), b.enqueue(3, LOW, False)
    assert a.enqueue(4, HIGH, False)
    assert c.enqueue(5, NORMAL, False) is None  # the low one's place is spoken for
    server.answer_bells(5)
    assert (normal.granted, low.granted) == (None, False)
    assert sum(server.record.waiting) == 2


def test_a_stopped_worker_loses_its_turn_without_a_busy_loop_and_is_served_when_it_is_back():
    server = Server(workers=4, limit=2)
    a, stopped, c, d = server.workers
    assert a.take(1, NORMAL) and a.take(1, NORMAL)
    asleep = [stopped.enqueue(2, NORMAL, False) for _ in range(2)]
    awake = [c.enqueue(3, NORMAL, False), d.enqueue(3, NORMAL, False)]
    server.release(0, 4)
    server.release(0, 4)
    server.answer_bells(4, stopped=[1])
    assert [waiter.granted for waiter in awake] == [None, None]

    c.dispatch(4.1)
    server.answer_bells(4.1, stopped=[1])
    assert [waiter.granted for waiter in awake] == [True, True]

    stopped.dispatch(5)
    server.release(2, 5)
    server.answer_bells(5)
    assert [waiter.granted for waiter in asleep] == [True, None]


def test_a_slot_that_a_dead_worker_leaves_is_not_kept_for_a_stopped_one_for_ever():
    server = Server()
    dead, stopped, running = server.workers
    assert dead.take(1, NORMAL)
    stopped.enqueue(2, NORMAL, False)
    server.record.forget(0)
    assert running.needs_dispatch()
    running.dispatch(3)
    assert running.take(3.1, NORMAL)


ACTIONS = st.sampled_from(["arrive", "arrive", "release", "leave", "bells"])


@given(st.integers(1, 3), st.lists(st.tuples(ACTIONS, st.integers(0, 2), st.integers(0, 2))))
def test_in_any_order_the_cap_holds_no_slot_idles_and_everything_comes_back(limit, steps):
    server = Server(limit=limit, queue_size=4)
    running, waiting = [], []

    def collect():
        running.extend(row for row, waiter in waiting if waiter.granted)
        waiting[:] = [(row, waiter) for row, waiter in waiting if waiter.granted is None]
        assert sum(server.record.held) == len(running) <= limit

    for number, (action, row, level) in enumerate(steps):
        now, slots = 1 + number / 1e6, server.workers[row]
        if action == "arrive" and slots.take(now, level):
            running.append(row)
        elif action == "arrive" and (waiter := slots.enqueue(now, level, False)):
            waiting.append((row, waiter))
        elif action == "release" and running:
            server.release(running.pop(level % len(running)), now)
        elif action == "leave" and waiting:
            row, waiter = waiting.pop(level % len(waiting))
            server.workers[row].leave(now, waiter)
        elif action == "bells":
            server.answer_bells(now)
            collect()
            assert len(waiting) <= 4 and (len(running) == limit or not waiting)
        collect()
    while running or server.rung:
        if running:
            server.release(running.pop(), 1.01)
        server.answer_bells(1.01)
        collect()
    assert not waiting and not any(server.record.waiting)


def slots_of(store, limit=1):
    slots = Slots(store.record(SlotRecord, "cap"), store.crew, store.effects.append)
    slots.limit = limit
    return slots


@pytest.mark.timeout(30)
def test_the_bell_wakes_a_sleeping_worker_which_does_not_poll(join):
    holder, sleeper = join(), join()
    assert slots_of(holder).take(1, NORMAL)
    slots_of(sleeper).enqueue(2, NORMAL, False)
    asleep = threading.Thread(target=sleeper.wait_for_bell, args=[600], daemon=True)
    asleep.start()
    asleep.join(0.05)
    assert asleep.is_alive()

    assert slots_of(holder).give_back()
    slots_of(holder).dispatch(3)
    holder.run_effects()
    asleep.join()


def test_a_stopped_holder_of_the_lock_leaves_the_cap_exact(join):
    stopped, running = join(), join()
    with stopped.lock:
        assert slots_of(stopped, 2).take(1, NORMAL)
        with running.lock:
            assert [slots_of(running, 2).take(2, NORMAL) for _ in range(2)] == [True, False]


def test_a_late_release_by_a_worker_that_left_does_not_touch_its_successor(join):
    witness, leaver = join(), join()
    late = slots_of(leaver)
    assert late.take(1, NORMAL)
    leaver.close()
    successor = join()
    assert successor.crew.row == leaver.crew.row and slots_of(successor).take(2, NORMAL)
    late.give_back()
    assert not slots_of(witness).take(3, NORMAL)


def test_a_new_worker_never_makes_a_dead_ones_requests_seem_alive(join, monkeypatch):
    witness, dead = join(), join()
    assert slots_of(dead).take(1, NORMAL)
    dead.close()
    held_when_claimed, claim = [], Folder.claim

    def watched_claim(folder, row):
        held_when_claimed.append(witness.record(SlotRecord, "cap").held[row])
        return claim(folder, row)

    monkeypatch.setattr(Folder, "claim", watched_claim)
    assert (join().crew.row, held_when_claimed) == (1, [0])


def test_a_reaper_that_is_stopped_does_not_hold_up_the_next(join):
    dead, stopped, running = join(), join(), join()
    assert slots_of(dead).take(1, NORMAL)
    dead.record(Tally, "0 /a").started = 1
    dead.close()
    with stopped.folder.vacant(0) as is_vacant:
        assert is_vacant and running.reap()
        assert slots_of(running).take(2, NORMAL)
        assert join().crew.row == 3
    assert running.record(Tally, "0 /a").outcomes[ABANDONED] == 1
