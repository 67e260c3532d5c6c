"""Counts stay exact among threads."""

import sys
import threading
from contextlib import closing

import pytest

from guardrail import Breaker, RateLimit
from guardrail._adapter.exchange import EXCHANGE
from tests.support.service import Service

THREADS, EACH = 6, 1500


@pytest.fixture(autouse=True)
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def awaiting_a_chunk(service):
    return service.guard._runtime.binder.overload.controllers["enforce"].limiter.inside.in_flight


def in_threads(function):
    threads = [threading.Thread(target=function) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_concurrency": THREADS, "breaker": Breaker()},
        {"rate_limit": RateLimit("1000000/hour", per="client")},
    ],
    ids=["defaults", "cap and breaker", "rate"],
)
def test_every_request_is_counted_once(options):
    with closing(Service("wsgi", **options)) as service:
        in_threads(lambda: [service.call() for _ in range(EACH)])
        route = service.guard.snapshot().routes["(other)"]
        assert route.outcomes["success"] == sum(route.latency.counts) == THREADS * EACH
        assert sum(route.queueing_time.counts) == THREADS * EACH  # those that started
        assert route.in_flight == awaiting_a_chunk(service) == 0
        assert not route.breaker or route.breaker.calls == THREADS * EACH


def test_a_rate_limit_admits_exactly_its_number():
    limit, statuses = THREADS * EACH // 2, []
    with closing(Service("wsgi", rate_limit=RateLimit(f"{limit}/hour", per="client"))) as service:
        in_threads(lambda: statuses.extend([service.call().status for _ in range(EACH)]))
    assert statuses.count(200) == statuses.count(429) == limit


def test_an_answer_that_races_an_upload_is_counted_once_and_leaves_nothing_behind():
    def upload(permit):
        for _ in range(20):
            permit.begin_upload_wait()
            permit.end_upload_wait()

    def answer_while_uploading(environ):
        uploads.append(threading.Thread(target=upload, args=[environ[EXCHANGE].permit]))
        uploads[-1].start()

    uploads = []
    with closing(Service("wsgi", breaker=Breaker(slow_call_duration=1, window="1h"))) as service:
        for _ in range(500):
            service.call(answer=answer_while_uploading)
        for thread in uploads:
            thread.join()
        service.clock.advance(2)  # a call that was still watched would now be slow
        breaker = service.guard.snapshot().routes["(other)"].breaker
        assert (breaker.calls, breaker.slow_calls) == (500, 0)
        assert awaiting_a_chunk(service) == 0
