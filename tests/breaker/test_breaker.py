"""The breaker, through every adapter, on a manual clock."""

import pytest

from guardrail import Breaker, RateLimit, Rule, mark_failure, mark_ignored
from tests.support.waiting import eventually


def breaker(service, route="(other)"):
    return service.guard.snapshot().routes[route].breaker


def causes(service):
    return [change.cause for change in service.guard.snapshot().transitions]


def half_open(guarded, breaker=None, **options):
    service = guarded(breaker=Breaker(error_count=1, **breaker or {}), **options)
    service.call(answer=500)
    service.clock.advance(10)
    return service


def ignored(request):
    mark_ignored(request)
    return 500


def test_it_opens_probes_and_closes_with_an_empty_window(guarded):
    service = guarded(breaker=Breaker(window=60))
    for number in range(20):
        assert service.call(answer=500 if number % 5 else 200).entered
    assert service.call().reason == "circuit_open"
    service.clock.advance(10)
    assert [service.call().status for _ in range(3)] == [200] * 3
    assert causes(service) == ["error_rate", "cool_down_over", "probes_passed"]
    assert (breaker(service).calls, breaker(service).failures) == (0, 0)


@pytest.mark.parametrize(
    ("settings", "answers", "state"),
    [
        ({"min_calls": 4}, [500, 500, 500], "closed"),
        ({"min_calls": 4}, [500, 500, 200, 200], "open"),
        ({"min_calls": 4}, [500, 200, 200, 200, 500], "closed"),
        ({"min_calls": 2}, [404, 429, 400, 404], "closed"),
        ({"min_calls": 2}, [KeyError(), KeyError()], "open"),
        ({"min_calls": 2, "error_rate": 1.0}, [500, 500], "open"),
        ({"min_calls": 2, "error_rate": 1.0}, [200, 500, 500], "closed"),
        ({"error_count": 2, "error_rate": None}, [500, *[200] * 30, 500], "open"),
        ({"error_count": 1, "failure_statuses": [502]}, [500, 503], "closed"),
        ({"error_count": 1, "failure_statuses": [502]}, [502], "open"),
        ({"error_count": 2, "window_calls": 3, "min_calls": 3}, [500, 200, 200] * 3, "closed"),
        ({"window_calls": 4, "min_calls": 4}, [*[200] * 9, 500, 500], "open"),
    ],
)
def test_thresholds(guarded, settings, answers, state):
    service = guarded(breaker=Breaker(**settings))
    assert all(service.call(answer=answer).entered for answer in answers)
    assert breaker(service).state == state


@pytest.mark.parametrize(
    ("window", "gap", "state"),
    [
        ({"window": 10}, 8.9, "open"),
        ({"window": 10}, 10, "closed"),
        ({"window_calls": 20}, 3600, "open"),
    ],
)
def test_only_a_time_window_forgets_with_time(guarded, window, gap, state):
    service = guarded(breaker=Breaker(error_count=2, **window))
    service.call(answer=500)
    service.clock.advance(gap)
    service.call(answer=500)
    assert breaker(service).state == state


def test_its_own_refusals_are_not_calls(guarded):
    service = guarded(max_concurrency=1, breaker=Breaker(error_count=1))
    service.start()
    assert {service.call().reason for _ in range(25)} == {"concurrency"}
    assert breaker(service).calls == 0


def test_a_handler_can_overrule_its_status(guarded):
    service = guarded(breaker=Breaker(error_count=1))
    assert service.call(answer=ignored).status == 500
    assert breaker(service).calls == 0
    assert service.call(answer=mark_failure).status == 200
    assert breaker(service).state == "open"


def test_marking_needs_a_request_but_no_guard():
    assert mark_failure({"type": "http"}) is None
    with pytest.raises(TypeError, match="pass the request"):
        mark_ignored("GET /")


def test_probing_begins_exactly_when_the_cool_down_ends(guarded):
    service = guarded(breaker=Breaker(error_count=1, open_for=0.2))
    service.call(answer=500, takes=0.1)
    service.clock.advance(0.199)
    assert service.call().reason == "circuit_open"
    service.clock.advance(0.001)
    assert service.call().status == 200


def test_only_the_probes_reach_a_half_open_route(guarded):
    service = half_open(guarded)
    requests = [service.start() for _ in range(50)]
    assert [each.entered for each in requests] == [True] * 3 + [False] * 47
    assert {each.retry_after for each in requests[3:]} <= {1, 2, 3}
    requests[0].finish(), requests[1].finish()
    assert service.call().reason == "circuit_open"
    requests[2].finish()
    assert breaker(service).state == "closed"


def test_each_failed_round_doubles_the_cool_down_until_it_closes(guarded):
    service = half_open(guarded, {"max_open_for": 50, "probes": 1})
    for cool_down in (20, 40, 50, 50):
        service.call(answer=500)
        assert breaker(service).retry_in == cool_down
        service.clock.advance(cool_down)
    service.call()
    service.call(answer=500)
    assert breaker(service).retry_in == 10


def test_a_probe_refused_by_a_cap_gives_its_place_back(guarded):
    rules = {"/hog": Rule(breaker=False)}
    service = half_open(guarded, {"probes": 1}, max_concurrency=1, rules=rules)
    hog = service.start("/hog")
    assert service.call().reason == "concurrency"
    hog.finish()
    assert service.call().status == 200


def test_a_probe_refused_by_a_rate_gives_its_place_back(guarded):
    service = half_open(guarded, {"probes": 1}, rate_limit=RateLimit("1/minute", per="client"))
    assert service.call().status == 429
    assert service.call(client="192.0.2.2").status == 200


def test_an_ignored_probe_gives_its_place_back(guarded):
    service = half_open(guarded, {"probes": 1})
    service.call(answer=ignored)
    assert breaker(service).state == "half_open"
    assert service.call().status == 200


def test_a_hung_probe_fails_its_round_and_has_no_say_in_the_next(guarded):
    service = half_open(guarded, {"probes": 1})
    hung = service.start()
    service.clock.advance(30)
    assert service.call().retry_after >= 10
    assert causes(service)[-1] == "probe_timeout"
    service.clock.advance(10)
    second = service.start()
    hung.finish(200)
    assert breaker(service).state == "half_open"
    assert service.call().reason == "circuit_open"
    second.finish()
    assert breaker(service).state == "closed"


def test_a_slow_probe_reopens_it_without_answering(guarded):
    service = half_open(guarded, {"slow_call_duration": 1})
    service.start()
    service.clock.advance(2)
    assert service.call().reason == "circuit_open"
    assert (causes(service)[-1], breaker(service).retry_in) == ("probe_slow", pytest.approx(9))


@pytest.mark.parametrize("late_answer", [200, 500])
def test_a_late_result_leaves_an_open_breaker_as_it_is(guarded, late_answer):
    service = guarded(breaker=Breaker(error_count=1))
    late = service.start()
    service.call(answer=500)
    service.clock.advance(4)
    assert late.finish(late_answer).status == late_answer
    assert (breaker(service).state, breaker(service).retry_in) == ("open", 6)


def test_a_waiter_does_not_enter_a_route_that_opened_meanwhile(guarded):
    service = guarded(max_concurrency=1, max_queueing_time=60, breaker=Breaker(error_count=1))
    holder, waiter = service.start(), service.start()
    holder.finish(500)
    assert (waiter.result().reason, waiter.entered) == ("circuit_open", False)
    assert service.guard.snapshot().caps["*"].in_flight == 0


def test_hung_calls_open_it_while_they_hang(guarded):
    service = guarded(breaker=Breaker(slow_call_duration="100ms", min_calls=5))
    for _ in range(5):
        service.start()
    service.clock.advance("200ms")
    assert service.call().reason == "circuit_open"


def test_a_cap_full_of_hung_calls_opens_it_below_min_calls(guarded):
    service = guarded(max_concurrency=4, breaker=Breaker(slow_call_duration="100ms"))
    for _ in range(3):
        service.start()
    service.clock.advance("200ms")
    assert service.start().entered
    service.clock.advance("200ms")
    assert service.call().reason == "circuit_open"
    assert causes(service) == ["all_slots_hung"]


def test_a_hung_call_counts_once_for_as_long_as_it_hangs(guarded):
    service = guarded(breaker=Breaker(slow_call_duration=1))
    hung = service.start()
    service.clock.advance(600)
    assert (breaker(service).calls, breaker(service).slow_calls) == (1, 1)
    hung.finish()
    assert (breaker(service).calls, breaker(service).slow_calls) == (1, 1)


def test_a_call_is_slow_only_beyond_the_limit(guarded):
    service = guarded(breaker=Breaker(slow_call_duration=0.1, slow_call_rate=0.25, min_calls=12))
    for _ in range(9):
        service.call(takes=0.1)
    assert breaker(service).slow_calls == 0
    for _ in range(3):
        service.call(takes=0.101)
    assert causes(service) == ["slow_call_rate"]


def test_each_route_has_a_breaker_of_its_own(guarded):
    service = guarded(breaker=Breaker(error_count=1), rules={"/a": Rule(), "/b": Rule()})
    service.call("/a", answer=500)
    assert [service.call(path).status for path in ("/a", "/b", "/c")] == [503, 200, 200]


def test_a_request_without_a_breaker_does_not_hide_its_routes(guarded):
    service = guarded(rules={"/a": Rule(), "POST /*": Rule(breaker=Breaker(error_count=1))})
    service.call("POST /a", answer=500)
    assert service.call("GET /a").status == 200
    assert breaker(service, "/a").state == "open"


def test_a_shadow_breaker_runs_its_course_and_refuses_nothing(guarded):
    service = guarded(breaker=Breaker(error_count=1, probes=1), mode="shadow")
    assert [service.call(answer=status).status for status in (500, 200)] == [500, 200]
    assert service.guard.snapshot().routes["(other)"].shadow_refusals["circuit_open"] == 1
    service.clock.advance(10)
    service.call()
    assert causes(service) == ["error_count", "cool_down_over", "probes_passed"]


def test_a_listener_may_use_the_guard_or_fail(guarded):
    seen = []

    def listener(event):
        seen.append(service.guard.snapshot().routes["(other)"].breaker.state)
        raise RuntimeError("a broken listener")

    service = guarded(breaker=Breaker(error_count=1), on_event=listener)
    assert service.call(answer=500).status == 500
    assert eventually(lambda: seen) == ["open"]
    assert service.call().status == 503
