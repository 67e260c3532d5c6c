"""`time_left()`, and what `deadline_header` does to an incoming request."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Breaker, Guard, RateLimit, Rule, time_left
from guardrail._deadline.deadline import read_header, write_header
from guardrail._isolation.isolator import Isolator
from guardrail._overload.harm import Departures
from guardrail._rules.environment import read_environment
from guardrail.testing import ManualClock
from tests.deadline.support import HEADER, route_of, seen_by_a_handler, within
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("client_timeout", "header", "left"),
    [(None, "", None), (5, "", 4), (None, 3000, 2), (5, 3000, 2), (5, 9000, 4), (5, 500, 0)],
)
def test_the_time_left_is_the_shorter_of_the_two_less_what_has_passed(
    guarded, client_timeout, header, left
):
    service = guarded(deadline_header=HEADER, client_timeout=client_timeout)
    assert seen_by_a_handler(service, headers=within(header), takes=1) == pytest.approx(left)
    assert time_left() is None


def test_a_deadline_that_is_malformed_negative_or_huge_is_ignored(guarded):
    service = guarded(deadline_header=HEADER)
    for value in ("-1", "soon", "nan", "inf", "1e3", "1_0", "5s", "0,0", "²", "9" * 5000, 10**12):
        assert seen_by_a_handler(service, headers=within(value)) is None


@given(st.text() | st.from_regex(r"[-+ ]?[0-9.]{1,30}", fullmatch=True))
def test_any_header_gives_nothing_or_a_time_that_does_not_grow_as_it_is_passed_on(text):
    if (seconds := read_header(text)) is not None:
        assert 0 <= read_header(write_header(seconds)) <= seconds + 1e-9 <= 86_401


@pytest.mark.parametrize("adaptive", [True, False])
@pytest.mark.parametrize("header", [None, HEADER])
def test_the_queue_in_front_of_the_guard_counts(guarded, adaptive, header):
    options = {"request_start_header": "X-Request-Start", "client_timeout": 600}
    service = guarded(adaptive=adaptive, deadline_header=header, **options)

    def after(seconds, asked=500_000):
        service.clock.advance(1)
        return within(asked) | {"X-Request-Start": f"t={time.time() - seconds:.3f}"}

    service.call(headers=after(0))
    left = seen_by_a_handler(service, headers=after(100))
    assert left == pytest.approx(400 if header else 500, abs=20)
    assert service.call(headers=after(100, asked=50_000)).status == (504 if header else 200)


def test_pacing_counts_against_client_timeout(guarded):
    limit = RateLimit("20/second", per="all", burst=1, max_wait=1)
    service = guarded(client_timeout=5, rate_limit=limit)
    assert [seen_by_a_handler(service) for _ in range(2)] == pytest.approx([5, 4.95])


def test_a_request_with_no_time_gets_a_504_and_counts_as_a_refusal(guarded):
    service = guarded(deadline_header=HEADER, breaker=Breaker(error_count=1))
    late = service.call(headers=within(0))
    assert (late.status, late.reason, late.entered) == (504, "deadline", False)
    route = route_of(service.guard)
    assert (route.refusals["deadline"], route.breaker.state) == (1, "closed")
    assert "deadline" in route.enforced


def test_a_wait_for_a_slot_ends_at_the_deadline(guarded):
    queue = {"max_concurrency": 1, "max_queue_size": 2, "max_queueing_time": "1h"}
    service = guarded(deadline_header=HEADER, **queue)
    first = service.start()
    late = service.call(headers=within(20))
    assert (late.status, late.reason, service.guard.snapshot().queued) == (504, "deadline", 0)
    in_time, too_late = (
        service.start(headers=within(600_000)),
        service.start(headers=within(90_000)),
    )
    service.clock.advance(100)
    first.finish()
    assert (in_time.finish().status, too_late.finish().reason) == (200, "deadline")
    assert service.call().status == 200


def test_a_deadline_does_not_bring_a_paced_turn_forward(guarded):
    limit = RateLimit("1/minute", per="all", max_wait="1h")
    service = guarded(deadline_header=HEADER, rate_limit=limit)
    assert [service.call(headers=within(30_000)).status for _ in range(3)] == [200, 504, 504]


@pytest.mark.parametrize("answer", [500, OSError()])
@pytest.mark.parametrize(
    ("asked", "looks", "state"),
    [(1000, True, "closed"), (1000, False, "open"), (3000, True, "open")],
)
def test_only_a_failure_that_the_deadline_may_have_caused_is_excused(
    guarded, answer, asked, looks, state
):
    service = guarded(deadline_header=HEADER, breaker=Breaker(error_count=1))
    service.call("/", lambda raw: (looks and time_left(), answer)[1], 1, headers=within(asked))
    assert route_of(service.guard).breaker.state == state


def test_a_probe_that_a_deadline_cuts_short_leaves_its_place_to_another(guarded):
    service = guarded(deadline_header=HEADER, breaker=Breaker(error_count=1, probes=1, open_for=5))
    service.call(answer=500)
    service.clock.advance(5)
    service.call(headers=within(0))
    service.call("/", lambda raw: time_left() or 500, 0.1, headers=within(100))
    assert route_of(service.guard).breaker.state == "half_open"
    assert (service.call().status, route_of(service.guard).breaker.state) == (200, "closed")


def test_a_deadline_earns_no_refund(guarded):
    limit = RateLimit("1/hour", per="all", count_statuses=[200])
    service = guarded(deadline_header=HEADER, rate_limit=limit)
    assert service.call("/", lambda raw: time_left() or 504, 1, headers=within(100)).status == 504
    assert not service.start().entered and not service.guard.snapshot().queued
    assert service.call().status == 429


@pytest.mark.parametrize(("asked", "teaches"), [(300, False), ("", True), (60_000, True)])
def test_a_client_that_leaves_by_its_short_deadline_is_no_sign_of_overload(
    guarded, monkeypatch, asked, teaches
):
    service, departures = guarded(deadline_header=HEADER), []
    monkeypatch.setattr(Departures, "left", lambda *facts: departures.append(facts))
    monkeypatch.setattr(service.app._waits, "has_left", lambda request: True)
    service.call(headers=within(asked), takes=0.3)
    assert bool(departures) == teaches


@pytest.mark.parametrize(("asked", "teaches"), [(9000, False), ("", True)])
def test_nor_is_it_harm_that_another_route_could_be_isolated_for(
    guarded, monkeypatch, asked, teaches
):
    service, harms = guarded(deadline_header=HEADER, request_start_header="X-Start"), []
    service.call(headers={"X-Start": f"t={time.time():.3f}"})
    service.clock.advance(1)
    monkeypatch.setattr(Isolator, "note_harm", lambda *facts: harms.append(facts))
    monkeypatch.setattr(service.app._waits, "has_left", lambda request: True)
    service.call(headers=within(asked) | {"X-Start": f"t={time.time() - 3:.3f}"})
    assert bool(harms) == teaches


def test_shadow_mode_counts_and_changes_nothing(guarded):
    service = guarded(deadline_header=HEADER, mode="shadow", adaptive=False)
    assert seen_by_a_handler(service, headers=within(0)) is None
    eventually(lambda: route_of(service.guard).shadow_refusals["deadline"] == 1)
    assert route_of(service.guard).in_shadow == ("deadline",)


def test_a_rule_can_turn_the_header_off(guarded):
    service = guarded(deadline_header=HEADER, rules={"/public": Rule(deadline_header=False)})
    assert [service.call(x, headers=within(0)).status for x in ("/public", "/")] == [200, 504]


def test_it_follows_the_rules_file(guarded, tmp_path):
    (path := tmp_path / "rules.toml").write_text("version = 1\n")
    service = guarded(guard=Guard.from_file(path, clock=ManualClock()))
    assert service.call(headers=within(0)).status == 200
    path.write_text(f'version = 1\ndeadline_header = "{HEADER}"\n')
    eventually(lambda: service.call(headers=within(0), takes=5).status == 504)


def test_both_settings_can_come_from_the_environment():
    variables = {"GUARDRAIL_DEADLINE_HEADER": HEADER, "GUARDRAIL_CANCEL_ON_DISCONNECT": "1"}
    settings = Guard(**read_environment(variables))._runtime.settings
    assert (settings.deadline_header, settings.cancel_on_disconnect) == (HEADER, True)


@pytest.mark.parametrize(
    ("given", "status", "counts"), [("90", 500, 0), ("3000", 504, 0), ("3000", 500, 1)]
)
def test_a_handler_that_gives_up_early_by_a_callers_deadline_has_not_failed(
    guarded, given, status, counts
):
    service = guarded(deadline_header="X-Timeout-Ms", breaker=Breaker())
    service.call(answer=lambda request: time_left() and status, headers={"X-Timeout-Ms": given})
    [route] = service.guard.snapshot().routes.values()
    assert route.breaker.failures == counts
