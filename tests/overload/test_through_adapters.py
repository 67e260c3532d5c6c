"""Overload through both adapters. The manual clock is the server's, and a header tells the wait."""

import time

import pytest

from guardrail import Rule
from guardrail.events import OverloadEnded, OverloadStarted

STAMPED = {"request_start_header": "X-Request-Start", "client_timeout": "1s"}


def waited(seconds):
    return {"headers": {"X-Request-Start": f"t={time.time() - seconds:.3f}"}}


def build_a_queue(service, path="/work"):
    """Requests of 0.1 s that arrive three times too fast. Returns the last."""
    return [service.call(path, takes=0.1, **waited(0.067 * n)) for n in range(1, 40)][-1]


def test_a_growing_queue_is_shed_and_fresh_requests_still_pass(guarded):
    events = []
    service = guarded(**STAMPED, on_event=events.append)
    refused = build_a_queue(service)
    assert (refused.status, refused.reason, refused.entered) == (503, "overload", False)
    assert 1 <= refused.retry_after <= 3
    assert service.call("/work").status == 200
    assert service.guard.snapshot().workers[0].overloaded
    service.clock.advance(10)
    assert service.call("/work", **waited(0.5)).status == 200
    changes = [type(e) for e in events if isinstance(e, OverloadStarted | OverloadEnded)]
    assert changes == [OverloadStarted, OverloadEnded]


@pytest.mark.parametrize("path", ["/health", "/healthz", "/livez", "/readyz", "/healthz/"])
def test_a_health_check_is_never_shed(guarded, path):
    service = guarded(**STAMPED, adaptive=True)
    build_a_queue(service)
    assert service.call(path, **waited(20)).status == 200


def test_a_health_check_is_shed_if_a_rule_says_so(guarded):
    service = guarded(**STAMPED, rules={"/readyz": Rule(adaptive=True)})
    build_a_queue(service)
    assert service.call("/readyz", **waited(20)).reason == "overload"


def test_an_explicit_cap_holds_for_a_health_check(guarded):
    service = guarded(max_concurrency=1)
    service.start("/work")
    assert service.call("/healthz").reason == "concurrency"


def test_adaptive_can_be_turned_off(guarded):
    assert build_a_queue(guarded(**STAMPED, adaptive=False)).status == 200


def test_shadow_mode_reports_what_it_would_have_shed(guarded):
    service = guarded(**STAMPED, mode="shadow")
    assert build_a_queue(service).status == 200
    (route,) = service.guard.snapshot().routes.values()
    assert route.shadow_refusals["overload"] > 0
    assert not any(route.refusals.values())


def test_high_priority_is_spared_a_wait_that_sheds_the_rest(guarded):
    service = guarded(**STAMPED, rules={"/pay": Rule(priority="high")})
    build_a_queue(service)
    assert service.call("/work", **waited(0.6)).reason == "overload"
    assert service.call("/pay", **waited(0.6)).status == 200


@pytest.mark.parametrize(
    "stamp", ["", "t=", "soon", "t=-1", "t=1e12", "t=12345", "9" * 5000, "t=²"]
)
def test_a_malformed_stamp_is_ignored(guarded, stamp):
    service = guarded(**STAMPED)
    build_a_queue(service)
    assert service.call("/work", headers={"X-Request-Start": stamp}).status == 200
    assert service.call("/work", **waited(-60)).status == 200


def test_forged_stamps_get_no_other_clients_request_shed(guarded):
    service = guarded(**STAMPED)
    for step in range(30):
        for forged in (1 + step, 10 + step, 100 + 10 * step):
            service.call("/work", takes=0.01, **waited(forged))
        assert service.call("/work", takes=0.01, **waited(0.2)).status == 200


def test_time_in_the_servers_queue_shortens_the_wait_for_a_slot(guarded):
    service = guarded(**STAMPED | {"client_timeout": "1h"}, max_concurrency=1, max_queueing_time=50)
    service.call(**waited(0))
    assert service.call(**waited(60)).status == 200
    service.start()
    service.clock.advance(1)
    assert service.start(**waited(60)).reason == "queue_timeout"


def test_a_proxys_slow_clock_does_not_use_up_the_wait_for_a_slot(guarded):
    service = guarded(**STAMPED, max_concurrency=1, max_queueing_time="25s")
    first, second = service.start(**waited(30)), service.start(**waited(30))
    first.finish()
    assert second.finish().status == 200


def test_by_default_a_wait_of_seconds_is_no_overload(guarded):
    assert build_a_queue(guarded(request_start_header="X-Request-Start")).status == 200


def test_a_rule_can_be_less_patient_than_its_guard(guarded):
    rules = {"/work": Rule(client_timeout="1s")}
    service = guarded(**STAMPED | {"client_timeout": "1m"}, rules=rules)
    assert build_a_queue(service).reason == "overload"
    assert service.call("/export", **waited(2)).status == 200
