import dataclasses
import logging
import subprocess
import sys

import pytest

from guardrail import Breaker, Guard, Rule
from guardrail._runtime import background
from guardrail.events import BreakerChanged, OverloadEnded, OverloadStarted, RequestRefused
from guardrail.testing import ManualClock
from tests.support.servers import ROOT
from tests.support.waiting import eventually

FLAKY = {"/a": Rule(breaker=Breaker(min_calls=4, probes=1, open_for="30m"))}


def test_transitions_are_told_and_logged_with_their_figures(guarded, own_log):
    events = []
    service = guarded(rules=FLAKY, on_event=events.append)
    for status in 200, 200, 500, 500:
        service.call("/a", status)
    service.clock.advance(1800)
    service.call("/a")

    assert [(each.old, each.new, each.cause) for each in events] == [
        ("closed", "open", "error_rate"),
        ("open", "half_open", "cool_down_over"),
        ("half_open", "closed", "probes_passed"),
    ]
    assert (events[0].route, events[0].calls, events[0].failures) == ("/a", 4, 2)
    assert service.guard.snapshot().transitions == tuple(events)
    assert [each.levelname for each in own_log.records] == ["WARNING", "INFO", "INFO"]
    assert own_log.messages[0] == (
        "breaker of '/a' went from closed to open: error_rate "
        "(2 failed and 0 slow of 4 calls); it probes in 1800 s; "
        "the calls came from one address, so others pass"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].new = "closed"


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_each_refusal_is_an_event_and_none_is_a_log_line(guarded, own_log, mode):
    events = []
    service = guarded(rules={"/a": Rule(max_concurrency=1)}, mode=mode, on_event=events.append)
    service.start("/a")
    answer = service.call("/a")
    retry_after = answer.retry_after if mode == "enforce" else events[0].retry_after
    why = "/a", "1 at once", "192.0.2.1", "GET", "/a"
    assert events == [RequestRefused("/a", "concurrency", retry_after, mode == "shadow", *why)]
    assert own_log.messages == []


def test_refusals_are_summed_up_in_the_log(guarded, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(background, "_SUMMARY_EVERY", 0.1)
    (tmp_path / "rules.toml").write_text('[rules."/summed"]\nmax_concurrency = 1')
    service = guarded(guard=Guard.from_file(tmp_path / "rules.toml"))
    service.start("/summed")
    for _ in range(50):
        service.call("/summed")

    def counts():
        ending = " refused on '/summed' (concurrency)"
        lines = [line.removesuffix(ending) for line in caplog.messages if line.endswith(ending)]
        return [int(line.removeprefix("in the last 0.1 s: ")) for line in lines]

    eventually(lambda: sum(counts()) == 50)
    assert len(counts()) < 50


def test_overload_is_told_once_as_it_starts_and_once_as_it_ends():
    events, clock = [], ManualClock()
    guard = Guard(on_event=events.append, clock=clock)
    overloaded = []
    for cause in "queue", "concurrency", None, None:
        guard._runtime.binder.overload.controllers["enforce"].cause = lambda now, cause=cause: cause
        guard._runtime.binder.overload.report()
        overloaded.append(guard.snapshot().workers[0].overloaded)
        clock.advance(2)
    assert events == [OverloadStarted("queue"), OverloadEnded(4)]
    assert overloaded == [True, True, False, False]


def test_a_listener_that_raises_is_logged_once_and_harms_nobody(guarded, own_log):
    events = []
    service = guarded(max_concurrency=1, on_event=[lambda event: 1 / 0, events.append])
    service.start()
    assert [service.call().status for _ in range(3)] == [503] * 3
    assert len(events) == 3
    [record] = own_log.records
    assert (record.levelno, record.exc_info[0]) == (logging.ERROR, ZeroDivisionError)


def test_a_log_handler_that_raises_lifts_no_limit(guarded, monkeypatch):
    handler = logging.Handler()  # its `emit` raises
    service = guarded(max_concurrency=1, on_event=lambda event: 1 / 0)
    service.start()
    monkeypatch.setattr(logging.getLogger("guardrail"), "handlers", [handler])
    assert service.call().reason == "concurrency"


def test_a_listener_may_look_at_the_guard_and_steer_it(guarded):
    def degrade(event):
        if isinstance(event, BreakerChanged) and service.guard.snapshot().routes["/a"].breaker:
            service.guard.open("/b")

    service = guarded(rules={"/a": Rule(breaker=Breaker(error_count=1))}, on_event=degrade)
    service.call("/a", 500)
    assert service.call("/b").reason == "circuit_open"


def test_the_log_goes_to_stderr_when_nobody_has_set_logging_up():
    script = "from guardrail import Guard; Guard().open('/100%s')"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.endswith("] override in force: open '/100%s'\n")


def test_disabled_logging_silences_stderr_too():
    script = (
        "import logging; from guardrail._reporter import log;"
        "log(logging.ERROR, 'heard'); logging.disable(); log(logging.ERROR, 'silenced')"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.endswith(" heard\n")
