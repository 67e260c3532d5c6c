"""What comes back to a limit is what was taken, in every store, and whose counts are whose."""

import asyncio
from contextlib import closing

import anyio
import httpx
import pytest
from fastapi import Depends, FastAPI
from hypothesis import example, given, settings
from hypothesis import strategies as st

from guardrail import Guard, Guardrail, RateLimit, Rule, WSGIGuardrail
from guardrail._core.refusal import Refusal
from guardrail._core.waits import Pause
from guardrail._rate_limit.meanings import assign_places, meaning_of
from guardrail._rules.settings import Settings
from tests.support.permits import admit, permit_for
from tests.support.redis_servers import new_name
from tests.support.service import Service
from tests.support.waiting import eventually


def give_back(permit, status=None):
    if refunds := permit.refund(status):
        permit.route.context.redis.connection.run(*refunds)
    permit.release()


@settings(max_examples=25)
@given(
    costs=st.lists(st.integers(1, 30), min_size=1, max_size=3).flatmap(
        lambda costs: st.tuples(st.just(costs), st.permutations(range(len(costs))))
    )
)
@example(costs=([1, 90], [1, 0]))
def test_a_token_buckets_refunds_leave_it_whole_in_any_order(new_fleet, costs):
    costs, order = costs
    limit = RateLimit("100/day", burst=100, count_statuses=[401])
    with new_fleet(limits={"api": limit}) as fleet:
        api, permits = fleet.services[0].guard.limit("api"), []
        for cost in costs:
            permits.append(api._limit.use("spend", "a", cost).run())
            fleet.clock.advance(0.4)
        for number in order:
            give_back(permits[number], 200)
        assert api.usage("a").remaining == 100


@settings(max_examples=30)
@given(steps=st.lists(st.integers(-3, 5), max_size=25), burst=st.sampled_from([None, 1]))
@example(steps=[-1, -1, -1, -1, 0, 0, -1], burst=None)
def test_whoever_leaves_the_others_start_one_a_second(new_fleet, steps, burst):
    limit = RateLimit("60/minute", per="all", max_wait=30, burst=burst)
    with new_fleet(rate_limit=limit, adaptive=False) as fleet:
        guard, waiting = fleet.services[0].guard, []
        assert admit(permit_for(guard)) is None
        for step in steps:
            fleet.clock.advance(0.01)
            if step < 0:
                pause = admit(permit := permit_for(guard))
                waiting.append((fleet.clock() + pause.seconds, permit))
            elif waiting:
                give_back(waiting.pop(step % len(waiting))[1])
        starts = [0, *sorted(round(at, 2) for at, _ in waiting)]
        assert len(set(starts)) == len(starts) and not any(each % 1 for each in starts)
        for _, permit in waiting:
            give_back(permit)
        assert fleet.clock() + admit(permit_for(guard)).seconds == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("status", "served"), [(200, 12), (401, 5)])
def test_requests_over_a_limit_on_failures_wait_for_the_undecided(fleet, status, served):
    limit = RateLimit("5/minute", per="client", count_statuses=[401])
    services = fleet(rate_limit=limit, adaptive=False).services
    requests = [services[number % 2].start() for number in range(12)]
    assert [each.entered for each in requests] == [True] * 5 + [False] * 7
    for each in requests:
        each.answer = status
        each.may_answer.set()
    statuses = [each.result().status for each in requests]
    assert statuses == [status] * served + [429] * (12 - served)


def test_nobody_waits_for_what_is_decided_or_for_its_own_request(fleet):
    limit = RateLimit("2/minute", per="all", count_statuses=[401])
    both = fleet(limits={"api": limit}, rules={"/login": Rule(rate_limit=limit)}, adaptive=False)
    guard = both.services[0].guard
    assert both.statuses(2, "/login", 401) == [401, 401]
    eventually(lambda: not isinstance(admit(permit_for(guard, "/login")), Pause), seconds=4)

    def spend_in_a_loop(request):
        for _ in range(3):
            guard.limit("api").spend()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pause, "block", lambda pause: pytest.fail("it has waited"))
        assert both.services[0].call("/", spend_in_a_loop).status == 429


def test_an_abandoned_request_stays_counted_and_nobody_waits_for_it(fleet):
    both = fleet(rate_limit=RateLimit("1/minute", per="all", count_statuses=[401]), adaptive=False)
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/"}
    guard = both.services[0].guard
    WSGIGuardrail(lambda environ, start_response: iter(()), guard=guard)(environ, None).close()
    eventually(lambda: isinstance(admit(permit_for(guard)), Refusal), seconds=4)


def user(request):
    return "7"


def tenant(request):
    return "7"


FAILURES = RateLimit("5/day", per="client", count_statuses=[401])
TWINS = [
    (RateLimit("1000/day", per="client"), FAILURES, 5),
    (RateLimit("99/day", per="client", cost=lambda _: 9), RateLimit("9/day", per="client"), 2),
    (RateLimit("99/day", per=user, cost=9), RateLimit("9/day", per=tenant), 2),
]


@pytest.mark.parametrize(("other", "kept", "left"), TWINS)
def test_a_rate_keeps_its_own_counts_as_another_comes_and_goes(fleet, other, kept, left):
    both = fleet(rate_limit=[other, kept])

    def reload(*limits):
        for runtime in (each.guard._runtime for each in both.services):
            runtime.reconfigure(Settings.read(runtime.settings.given() | {"rate_limit": limits}))

    assert both.statuses(7) == [200] * 7
    reload(kept)
    assert both.statuses(left + 1, answer=401) == [401] * left + [429]
    for limits in (other, kept), (kept, other):
        reload(*limits)
        assert both.statuses(2) == [429, 429]


@pytest.mark.parametrize("store", ["files", "redis"])
def test_so_it_does_for_a_server_that_never_saw_the_other(store, request, join):
    redis = request.getfixturevalue("redis_server").url if store == "redis" else None
    options = {"name": new_name(), "redis": redis}
    for run, (limits, statuses) in enumerate(
        [(TWINS[0][:2], [200] * 7), ([FAILURES], [401] * 5 + [429])]
    ):
        guard = Guard(rate_limit=limits, **options)
        with closing(join(f"host {run}" if redis else "host", f"run {run}")) as shared:
            guard._runtime.use(shared, None)
            with closing(Service("wsgi", guard)) as service:
                assert [service.call(answer=statuses[0]).status for _ in statuses] == statuses


@pytest.mark.parametrize("removed_first", [True, False])
def test_an_edited_rate_never_takes_the_place_of_a_removed_one(removed_first):
    other, kept = RateLimit("99/day", per="client", cost=9), RateLimit("9/day", per="client")
    edited = RateLimit("8/day" if removed_first else "9/day", per="client", exempt=["10.0.0.0/8"])
    known = []
    for limits in [[other, kept], *[[kept]] * removed_first, [edited]]:
        places = assign_places(known, [meaning_of(each, "enforce") for each in limits])
    assert places == [1]


def test_nobody_takes_the_last_thread_to_wait_for_the_undecided():
    guard = Guard(limits={"api": RateLimit("1/minute", count_statuses=[401])})
    app, may_end = FastAPI(), asyncio.Event()

    @app.get("/", dependencies=[Depends(lambda: guard.limit("api").spend())])
    async def log_in():
        await may_end.wait()

    async def scenario():
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        transport = httpx.ASGITransport(Guardrail(app, guard=guard))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            both = [asyncio.create_task(client.get("/")) for _ in range(2)]
            refused = await next(asyncio.as_completed(both))
            may_end.set()
            await asyncio.gather(*both)
        return refused.status_code, refused.headers["retry-after"]

    assert asyncio.run(scenario()) == (429, "1")
