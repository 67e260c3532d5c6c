"""Equal requests in flight share one run of the handler."""

import pytest

from guardrail import Breaker
from tests.cache.support import cached, next_leader, results, says, start, waiters
from tests.support.waiting import eventually


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("GET", 404), ("HEAD", 200)])
def test_they_share_one_run_and_hold_up_no_other_key(guarded, method, status):
    service = guarded(**cached())
    first, *others = (start(service, f"{method} /a") for _ in range(5))
    assert service.call("/b").entered
    first.finish(says("one", status, ETag='"1"'))
    for each in others:
        assert (each.result().status, each.entered, each.headers["age"]) == (status, False, "0")
        assert (each.body, each.headers["etag"]) == (b"one" * (method == "GET"), '"1"')
    assert "age" not in first.headers
    assert service.call(f"{method} /a").entered
    assert results(service) == {"miss": 3, "coalesced": 4}


@pytest.mark.parametrize("failure", [500, KeyError()], ids=["status", "exception"])
def test_after_a_failure_one_other_tries_and_after_two_the_rest_give_up(guarded, failure):
    service = guarded(**cached(rule={"breaker": Breaker()}))
    first, *others = (start(service) for _ in range(5))
    first.finish(failure)
    eventually(lambda: waiters(service) == 3)
    others.remove(next_leader(others).finish(failure))
    assert {(each.result().status, each.reason, each.entered) for each in others} == {
        (503, "error", False)
    }
    [route] = service.guard.snapshot().routes.values()
    assert (route.breaker.calls, route.breaker.failures) == (2, 2)


def test_the_one_that_tries_next_serves_the_rest(guarded):
    service = guarded(**cached())
    first, *others = (start(service) for _ in range(4))
    first.finish(500)
    eventually(lambda: waiters(service) == 2)
    next_leader(others).finish(says("two"))
    assert [each.result().body for each in others] == [b"two"] * 3
    assert sum(each.entered for each in others) == 1


@pytest.mark.parametrize("guarded", ["asyncio", "trio"], indirect=True)
def test_a_leader_that_leaves_its_queue_hands_over_and_a_waiter_holds_no_slot(guarded):
    service = guarded(**cached(), max_concurrency=1, max_queueing_time=60, max_queue_size=1)
    running = start(service, "/other")
    first, second, third = (start(service) for _ in range(3))
    first.left = True
    eventually(lambda: first.done and waiters(service) == 1)
    running.finish()
    next_leader([second, third]).finish(says("one"))
    assert [second.result().body, third.result().body] == [b"one", b"one"]


@pytest.mark.parametrize("guarded", ["wsgi"], indirect=True)
def test_a_thread_that_waits_counts_as_running(guarded):
    service = guarded(**cached(), max_concurrency=2)
    first, second = start(service), start(service)
    assert (service.call().reason, service.guard.snapshot().in_flight) == ("concurrency", 2)
    first.finish(says("one"))
    assert second.result().body == b"one"


def test_a_leader_that_hangs_is_joined_by_one_more_and_either_serves_the_rest(guarded):
    service = guarded(**cached())
    first, waiter = start(service), start(service)
    service.clock.advance(6)
    second, third = start(service), start(service)
    assert (second.entered, third.entered) == (True, False)
    second.finish(says("two"))
    assert [waiter.result().body, third.result().body, first.done] == [b"two", b"two", False]


def test_nobody_waits_again_for_a_response_that_could_not_be_shared(guarded):
    service = guarded(**cached())
    first, *others = (start(service) for _ in range(3))
    first.finish(says("mine", Set_Cookie="a=1"))
    eventually(lambda: all(each.entered for each in others))
    assert start(service).entered
    others[0].finish(says("anybody's"))
    assert [start(service).entered for _ in range(2)] == [True, False]


def test_those_that_vary_from_the_leader_share_among_themselves(guarded):
    service = guarded(**cached())
    first, *others = (start(service, headers={"Accept-Language": x}) for x in "ade" + "d")
    first.finish(says("a", Vary="Accept-Language"))
    eventually(lambda: sum(each.entered for each in others) == 2 and waiters(service) == 1)
    for each in [x for x in others if x.entered]:
        each.finish(says(each.sent_headers["Accept-Language"], Vary="Accept-Language"))
    assert [each.result().body for each in others] == [b"d", b"e", b"d"]


def test_a_conditional_request_leads_nobody(guarded):
    service = guarded(**cached())
    conditional = {"headers": {"If-None-Match": '"1"'}}
    assert start(service, **conditional).entered
    leader, follower = start(service), start(service, **conditional)
    assert leader.finish(says("one")).entered
    assert follower.result().body == b"one"


def test_a_waiter_keeps_to_its_own_deadline(guarded):
    service = guarded(**cached(), deadline_header="X-Timeout-Ms", clock=None)
    start(service)
    reply = service.call(headers={"X-Timeout-Ms": "30"})
    assert (reply.status, reply.reason, reply.entered) == (504, "deadline", False)


def test_one_slow_run_is_one_slow_call(guarded):
    service = guarded(**cached(rule={"breaker": Breaker(slow_call_duration=1)}))
    requests = [start(service) for _ in range(4)]
    service.clock.advance(2)
    requests[0].finish(says("one"))
    assert {each.result().body for each in requests} == {b"one"}
    [route] = service.guard.snapshot().routes.values()
    assert (route.breaker.calls, route.breaker.slow_calls, route.slow_calls) == (1, 1, 1)


def test_nobody_waits_beyond_the_client_timeout(guarded):
    service = guarded(**cached(), client_timeout="30ms", clock=None)
    start(service)
    assert service.call().status == 504
