"""Keeping to a provider's rate, and telling its errors apart."""

import pytest

from guardrail import Breaker, Cap, ConfigError, Dependency, RateLimit, Retry
from guardrail._core.waits import Pause
from guardrail.testing import ManualClock
from tests.outbound.support import answer, attempt, outcomes


def test_calls_over_the_rate_are_refused_until_it_allows_more(style):
    api = Dependency("api", rate_limit="2/minute", clock=(clock := ManualClock()), **style.options)
    call = style.protect(api, answer)
    assert [call(), call()] == ["ok", "ok"]
    refused = attempt(call)
    assert (refused.reason, refused.retry_after) == ("rate_limit", 60)
    clock.advance(60)
    assert call() == "ok"


def test_calls_are_paced_unless_their_turn_would_come_after_the_time_out(monkeypatch):
    pauses = []
    monkeypatch.setattr(Pause, "block", lambda pause: pauses.append(pause.seconds))
    paced = RateLimit("1/10 seconds", max_wait=60)
    api = Dependency("api", rate_limit=paced, clock=ManualClock(), isolation="thread")
    call = api.protect(answer, timeout=25)
    assert [call(), call(), call()] == ["ok"] * 3
    assert attempt(call).reason == "rate_limit"
    assert api.protect(answer)() == "ok"
    assert pauses == pytest.approx([10, 20, 30])  # the refused call took no turn


def test_each_retry_spends_from_the_rate():
    api = Dependency("api", rate_limit="2/hour", retry=Retry(attempts=5, backoff=0))
    assert isinstance(attempt(api.protect(answer), OSError()), OSError)
    assert outcomes(api) == {"failure": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate_limit": RateLimit("1/second", per="client")}, "leave out per"),
        ({"rate_limit": RateLimit(plans={"free": "1/second"})}, "plans"),
        ({"rate_limit": "often"}, "is not a rate"),
        ({"max_concurrency": Cap(2, per="client")}, "leave out per"),
    ],
)
def test_a_limit_that_needs_a_request_is_an_error(options, message):
    with pytest.raises(ConfigError, match=message):
        Dependency("api", **options)


class ApiError(Exception):
    def __init__(self, status):
        self.status = status


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"record_exceptions": lambda e: e.status >= 500}, {"success": 1, "failure": 2}),
        ({"ignore_exceptions": lambda e: e.status < 500}, {"ignored": 1, "failure": 2}),
    ],
)
def test_a_function_tells_errors_of_one_class_apart(style, options, expected):
    api = Dependency("api", breaker=Breaker(), **options, **style.options)
    for error in ApiError(404), ApiError(503), OSError("the function raises for this one"):
        assert attempt(style.protect(api, answer), error) is error
    assert outcomes(api) == expected
