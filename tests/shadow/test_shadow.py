"""Shadow mode predicts what enforcing would do, and affects only what it is set on."""

import heapq
from collections import Counter
from itertools import count
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail import Breaker, Cap, Dependency, Guard, RateLimit, Rule
from guardrail._core.counters import REASONS
from guardrail._core.permit import Permit
from guardrail._core.waits import Pause
from guardrail._routing.tables import RouteTable
from guardrail.testing import ManualClock
from tests.support.permits import From, admit

FIVE = RateLimit("5/minute", per="client")


class Run:
    """Traffic in simulated time. A request is (gap, path, client, work, status)."""

    def __init__(self, traffic, **options):
        self.now, self._due, self._order = 0.0, [], count()
        self.refused, self.predicted, self.delayed = Counter(), Counter(), 0
        self.guard = Guard(clock=lambda: self.now, adaptive=False, on_event=self._note, **options)
        self._router = self.guard._runtime.app(RouteTable()).router
        moment = 0.0
        for gap, *request in traffic:
            self._at(moment := moment + gap, self._arrive, *request)
        while self._due:
            self.now, _, function, arguments = heapq.heappop(self._due)
            function(*arguments)
        self.now += 1000
        self.snapshot = self.guard.snapshot()

    def _note(self, event):
        if getattr(event, "reason", None) and event.shadow:
            self.predicted[event.route, event.reason] += 1

    def _at(self, moment, function, *arguments):
        heapq.heappush(self._due, (moment, next(self._order), function, arguments))

    def _arrive(self, path, client, work, status):
        request = From(client)
        request.work, request.status = work, status
        request.permit = Permit(self._router.find("GET", path), request)
        self._follow(request, admit(request.permit))

    def _follow(self, request, step):
        request.pause = step
        if isinstance(step, Pause):
            self.delayed += 1
            self._at(self.now + step.seconds, self._wake, request, step)
            if step.waiter:
                step.waiter.wake = lambda: self._at(self.now, self._wake, request, step)
        elif step:
            self.refused[request.permit.route.name, REASONS[step.reason]] += 1
        else:
            self._at(self.now + request.work, self._finish, request)

    def _wake(self, request, step):
        if request.pause is step:
            self._follow(request, admit(request.permit))

    def _finish(self, request):
        request.permit.respond(request.status)
        request.permit.release()


def optional(**settings):
    return st.fixed_dictionaries({}, optional=settings)


rate_limits = st.sampled_from(
    [
        RateLimit("3/2 seconds", per="all"),
        RateLimit("2/second", per="client"),
        RateLimit("2/second", per="all", burst=2),
        RateLimit("3/second", per="all", max_wait=1),
    ]
)
limits = optional(
    max_concurrency=st.integers(1, 3) | st.just([3, Cap(2, per="client")]),
    max_queueing_time=st.sampled_from([0.2, 0.7, 3]),
    rate_limit=rate_limits,
    priority=st.sampled_from(["low", "high"]),
    release=st.just("response"),
    breaker=st.sampled_from(
        [
            Breaker(error_count=2, open_for=1),
            Breaker(slow_call_duration=0.6, min_calls=2, open_for=1),
        ]
    ),
)
short_queue = st.just({"max_concurrency": 1, "max_queueing_time": 3, "max_queue_size": 1})
rules = optional(**{"/a": limits | short_queue, "/b": limits, "/*": limits})


def traffic_of(dice):
    """No two times are equal, so that nothing depends on the order of what happens at once."""
    return [
        (
            dice.expovariate(dice.choice([2, 20])),
            dice.choice(["/a", "/b", "/c"]),
            dice.choice(["192.0.2.1", "192.0.2.2"]),
            dice.uniform(0.01, 1.2),
            dice.choice([200, 200, 500]),
        )
        for _ in range(60)
    ]


def test_the_same_traffic_is_refused_in_one_mode_just_as_it_is_predicted_in_the_other():
    reasons = Counter()

    @settings(max_examples=200)
    @given(limits, rules, st.integers().map(Random).map(traffic_of))
    def check(outermost, rules, traffic):
        enforced = Run(traffic, rules=rules, **outermost)
        tried = Run(traffic, rules=rules, mode="shadow", **outermost)
        assert (tried.predicted, tried.refused, tried.delayed) == (enforced.refused, {}, 0)
        assert all(cap.in_flight == cap.queued == 0 for cap in tried.snapshot.caps.values())
        reasons.update(reason for _, reason in enforced.refused)

    check()
    assert set(reasons) == set(REASONS) - {"overload", "isolated", "deadline"}


@settings(max_examples=100)
@given(limits, rules, limits, st.integers().map(Random).map(traffic_of))
def test_adding_a_rule_in_shadow_mode_changes_nothing(outermost, rules, new, traffic):
    rules.pop("/a", None)
    rules = {"/{page}": Rule(), **rules}
    before = Run(traffic, rules=rules, **outermost)
    after = Run(traffic, rules={**rules, "GET /{page}": {**new, "mode": "shadow"}}, **outermost)
    assert (after.refused.total(), after.delayed) == (before.refused.total(), before.delayed)


def test_a_queue_that_would_time_out_is_predicted(guarded):
    service = guarded(max_concurrency=2, max_queueing_time=0.5, max_queue_size=20, mode="shadow")
    requests = [service.start() for _ in range(12)]
    service.clock.advance(1)
    assert [each.finish().status for each in requests] == [200] * 12
    route = service.guard.snapshot().routes["(other)"]
    assert +Counter(route.shadow_refusals) == {"queue_timeout": 10}
    assert (route.outcomes["success"], route.enforced) == (12, ())


@pytest.mark.parametrize(
    "tried",
    [
        Rule(max_concurrency=1, mode="shadow"),
        Rule(exempt=True, mode="shadow"),
        Rule(rate_limit=RateLimit("1/minute", per="client", mode="shadow")),
        Rule(breaker=Breaker(mode="shadow")),
    ],
)
def test_trying_something_switches_no_enforced_limit_off(guarded, tried):
    service = guarded(rules={"/auth/*": Rule(rate_limit=FIVE), "POST /auth/login": tried})
    replies = [service.call("POST /auth/login") for _ in range(6)]
    assert [each.status for each in replies] == [200] * 5 + [429]
    assert {each.headers["x-ratelimit-limit"] for each in replies} == {"5"}


def test_nor_does_it_switch_one_on_or_cover_a_narrower_rule(guarded):
    rules = {
        "/a/*": Rule(exempt=True),
        "/a/b": Rule(max_concurrency=1, mode="shadow"),
        "/c/*": Rule(mode="shadow"),
        "/c/d": Rule(rate_limit=RateLimit("1/minute", per="all")),
    }
    service = guarded(rules=rules, rate_limit=FIVE)
    assert {service.call("/a/b").status for _ in range(6)} == {200}
    assert [service.call("/c/d").status for _ in range(2)] == [200, 429]


def test_a_limit_that_is_tried_beside_its_like_has_counts_of_its_own(guarded):
    service = guarded(rate_limit=FIVE)
    assert [service.call().status for _ in range(3)] == [200] * 3
    tried = {"rate": "1/minute", "per": "client", "mode": "shadow"}
    service.guard.set("*", rate_limit=[tried, {"rate": "5/minute", "per": "client"}])
    assert [service.call().status for _ in range(3)] == [200, 200, 429]
    route = service.guard.snapshot().routes["(other)"]
    assert (route.shadow_refusals["rate_limit"], route.in_shadow) == (1, ("rate_limit",))


def test_a_breaker_that_is_tried_leaves_the_inherited_one_at_work(guarded):
    events, tried = [], Rule(breaker=Breaker(error_count=1, mode="shadow"))
    service = guarded(breaker=Breaker(error_count=3), rules={"/": tried}, on_event=events.append)
    assert [service.call(answer=500).status for _ in range(4)] == [500, 500, 500, 503]
    assert service.guard.snapshot().routes["(other)"].shadow_refusals["circuit_open"] == 2
    assert [each.shadow for each in events if hasattr(each, "cause")] == [True, False]


def test_a_rule_is_enforced_under_a_guard_in_shadow_mode_if_it_says_so(guarded):
    rules = {"/a": Rule(rate_limit=FIVE, mode="enforce"), "/b": Rule(rate_limit=FIVE)}
    service = guarded(mode="shadow", rate_limit=RateLimit("1/minute", per="all"), rules=rules)
    assert [service.call("/a").status for _ in range(6)] == [200] * 5 + [429]
    assert {service.call("/b").status for _ in range(6)} == {200}


def test_a_policy_can_be_switched_off_alone(guarded):
    off = RateLimit("1/minute", per="all", mode="off")
    rule = Rule(rate_limit=[off, FIVE], breaker=Breaker(mode="off"))
    service = guarded(breaker=Breaker(error_count=1), rules={"/": rule})
    assert [service.call(answer=500).status for _ in range(6)] == [500] * 5 + [429]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "shadow", "breaker": Breaker(error_count=1)},
        {"mode": "shadow", "breaker": Breaker(error_count=1), "isolation": "thread"},
        {"breaker": Breaker(error_count=1, mode="shadow")},
    ],
)
def test_a_dependency_can_be_tried(options):
    dependency = Dependency("tried", clock=ManualClock(), **options)
    failing = dependency.protect(lambda: 1 / 0)
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            failing()
    snapshot = dependency.snapshot()
    assert (snapshot.shadow_refusals["circuit_open"], snapshot.breaker.shadow) == (2, True)


def test_a_breaker_that_is_tried_sees_hung_calls_fill_an_enforced_cap(guarded):
    service = guarded(max_concurrency=2, breaker=Breaker(slow_call_duration=1, mode="shadow"))
    service.start(), service.start()
    service.clock.advance(2)
    assert [each.cause for each in service.guard.snapshot().transitions] == ["all_slots_hung"]


def test_a_limit_on_trial_beside_its_enforced_twin_has_its_own_figures(guarded):
    trial = RateLimit("5/minute", per="client", cost=3, mode="shadow")
    service = guarded(rate_limit=[RateLimit("5/minute", per="client"), trial])
    assert [service.call().status for _ in range(2)] == [200, 200]
    figures = {each.shadow: each.refusals for each in service.guard.snapshot().limits}
    assert figures == {False: 0, True: 1}
