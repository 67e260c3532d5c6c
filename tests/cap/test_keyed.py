"""Caps for each client, and fairness between clients in a cap's queue."""

from contextlib import ExitStack, closing, suppress

import pytest

from guardrail import Cap, Guard, Refused, Rule
from tests.support.permits import permit_for
from tests.support.service import Service
from tests.support.waiting import eventually

LOUD, QUIET = {"client": "192.0.2.1"}, {"client": "192.0.2.2"}


@pytest.fixture
def worker(join):
    """Builds guards that share one server's memory."""
    with ExitStack() as stack:

        def build(**options):
            guard = Guard(adaptive=False, **options)
            guard._runtime.use(join(), None)
            return stack.enter_context(closing(Service("wsgi", guard=guard)))

        yield build


def test_a_client_over_its_own_cap_gets_a_429_and_takes_no_common_slot(guarded):
    service = guarded(max_concurrency=[Cap(3), Cap(2, per="client")], max_queueing_time=60)
    first, _, third = (service.start(**LOUD) for _ in range(3))
    assert (third.status, third.reason) == (429, "client_concurrency")
    assert service.call(**QUIET).status == 200
    first.finish()
    assert service.call(**LOUD).status == 200


def test_a_request_that_the_common_cap_refuses_gives_its_own_slot_back(guarded):
    service = guarded(max_concurrency=[1, Cap(1, per="client")])
    holder = service.start(**LOUD)
    assert [service.call(**QUIET).reason for _ in range(2)] == ["concurrency"] * 2
    holder.finish()
    assert service.call(**QUIET).status == 200


def test_it_is_exact_across_workers_and_freed_when_one_dies(worker):
    first, second = (worker(limits={"jobs": Cap(2)}) for _ in range(2))
    jobs, same_jobs = first.guard.limit("jobs"), second.guard.limit("jobs")
    jobs.hold("a").__enter__()
    with same_jobs.hold("a"), same_jobs.hold("b"):
        with pytest.raises(Refused, match="client_concurrency"), same_jobs.hold("a"):
            pass
        first.guard._runtime.store.close()
        second.guard._runtime.store.reap()
        assert same_jobs.usage("a").remaining == 1
    assert same_jobs.usage("a").remaining == 2


def test_dead_workers_rows_are_used_again_and_a_full_table_refuses(worker):
    for life in range(3):
        service, held = worker(limits={"jobs": Cap(1)}, rate_table_size=64), 0
        jobs = service.guard.limit("jobs")
        for number in range(200):
            with suppress(Refused):
                jobs.hold((life, number)).__enter__()
                held += 1
        assert held == 64
        service.guard._runtime.store.close()


def test_thousands_of_keys_can_be_held_at_once():
    jobs = Guard(limits={"jobs": Cap(1)}).limit("jobs")
    with ExitStack() as stack:
        for number in range(3000):
            stack.enter_context(jobs.hold(number))
        assert {jobs.usage(number).remaining for number in range(3000)} == {0}
    assert {jobs.usage(number).remaining for number in range(3000)} == {1}


def test_a_named_cap_covers_several_rules_and_the_apps_own_code(guarded):
    service = guarded(limits={"gpu": Cap(1)}, rules=dict.fromkeys(["/a", "/b"], Rule(limits="gpu")))
    with service.guard.limit("gpu").hold():
        assert service.call("/a").reason == "concurrency"
    service.start("/a")
    assert service.call("/b").reason == "concurrency"


def limiter_of(service):
    return permit_for(service.guard).route.gates[-1].limiter


def served_in_turn(holder, waiting):
    order = []
    while waiting:
        holder.finish()
        eventually(lambda: any(each.entered for each in waiting))
        waiting.remove(holder := next(each for each in waiting if each.entered))
        order.append(holder.client[-1])
    return "".join(order)


def test_clients_take_turns_in_a_queue(guarded):
    service = guarded(max_concurrency=1, max_queueing_time=60, max_queue_size=9)
    holder = service.start(**LOUD)
    waiting = [service.start(**each) for each in [LOUD] * 4 + [QUIET] * 2]
    assert served_in_turn(holder, waiting) == "121211"


def test_every_quiet_client_goes_before_a_floods_backlog(worker):
    cap = limiter_of(worker(max_concurrency=1, max_queueing_time=60, max_queue_size=999))
    assert cap.acquire(0, 1)
    flood = [cap.enqueue(1, 1, False, 1) for _ in range(5)]
    quiet = [cap.enqueue(2, 1, False, client) for client in range(2, 600)]
    flood.append(cap.enqueue(3, 1, False, 1))
    assert {each.turn for each in quiet} == {flood[0].turn}
    assert [each.turn - flood[0].turn for each in flood] == list(range(6))


def test_a_flood_that_fills_the_queue_makes_way(guarded):
    service = guarded(max_concurrency=1, max_queueing_time=60, max_queue_size=3)
    holder, *waiting = (service.start(**LOUD) for _ in range(4))
    assert service.call(**LOUD).reason == "queue_full"
    service._has_queued = lambda request, before: waiting[-1].done
    quiet = service.start(**QUIET)
    assert waiting.pop().reason == "queue_full"
    assert served_in_turn(holder, [*waiting, quiet]) == "121"


def test_they_take_turns_across_workers_too(worker):
    options = {"max_concurrency": 1, "max_queueing_time": 60, "max_queue_size": 9}
    caps = [limiter_of(worker(**options)) for _ in range(3)]
    assert caps[0].acquire(0, 1)
    waiters = [
        (cap, cap.enqueue(1 + n, 1, False, client))
        for n, (cap, client) in enumerate([(caps[0], 1), (caps[1], 1), (caps[2], 2)])
    ]
    order, holder = [], caps[0]
    for _ in waiters:
        holder.release(5)
        for cap in caps:
            cap.refresh(5)
        [number] = [n for n, (_, each) in enumerate(waiters) if each.granted and n not in order]
        order.append(number)
        holder = waiters[number][0]
    assert order == [0, 2, 1]
