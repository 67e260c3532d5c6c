from types import SimpleNamespace

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Breaker, Dependency, Retry
from guardrail.outbound import _running
from guardrail.outbound._retry_budget import RetryBudget, RetryRecord, backoff
from tests.outbound.support import answer, attempt, outcomes, trip

AT_ONCE = Retry(attempts=3, backoff=0)


def scripted(*answers):
    left = list(answers)
    return lambda: answer(left.pop(0))


@pytest.fixture
def during_backoff(monkeypatch):
    """Replaces only the backoff's sleep: background threads call `time.sleep` too."""
    return lambda action: monkeypatch.setattr(
        _running, "time", SimpleNamespace(sleep=lambda seconds: action())
    )


def test_nothing_is_retried_by_default(style):
    call = style.protect(Dependency("db", **style.options), scripted(OSError(), "ok"))
    assert isinstance(attempt(call), OSError)


def test_failures_and_bad_results_are_retried_and_each_counts(style):
    db = Dependency("db", retry=AT_ONCE, record_result=lambda r: r == "bad", **style.options)
    assert style.protect(db, scripted(OSError(), "bad", "ok"))() == "ok"
    assert outcomes(db) == {"failure": 2, "success": 1}


def test_the_last_error_is_raised_when_the_attempts_run_out(style):
    db, last = Dependency("db", retry=AT_ONCE, **style.options), OSError()
    assert attempt(style.protect(db, scripted(OSError(), OSError(), last, "ok"))) is last


def test_an_ignored_exception_is_not_retried():
    db = Dependency("db", retry=AT_ONCE, ignore_exceptions=KeyError)
    assert isinstance(attempt(db.protect(scripted(KeyError(), "ok"))), KeyError)


def test_no_retry_waits_for_a_breaker_that_has_opened(style):
    retry = Retry(backoff="1h", max_backoff="1h")
    db = Dependency("db", retry=retry, breaker=Breaker(error_count=1), **style.options)
    assert isinstance(attempt(style.protect(db, scripted(OSError(), "ok"))), OSError)


def test_a_breaker_that_opens_during_the_backoff_stops_the_retry(during_backoff):
    db, error = Dependency("db", retry=AT_ONCE, breaker=Breaker(error_count=2)), OSError()
    during_backoff(lambda: trip(db))
    assert attempt(db.protect(scripted(error, "ok"))) is error


@pytest.mark.anyio
async def test_no_retry_is_begun_that_the_deadline_would_cut_off():
    db = Dependency("db", timeout="1m", retry=Retry(backoff="1h", max_backoff="1h"))
    with pytest.raises(FileNotFoundError):
        await db.protect(anyio.Path("/no/such/file").read_bytes)()


def test_no_slot_is_held_during_the_backoff(during_backoff):
    db, held = Dependency("db", retry=AT_ONCE, max_concurrency=1), []
    during_backoff(lambda: held.append(db.snapshot().in_flight))
    assert (db.protect(scripted(OSError(), "ok"))(), held) == ("ok", [0])


@pytest.mark.parametrize("calls", [100, 1000])
def test_a_dependency_that_is_down_sees_at_most_a_fifth_more_calls(calls):
    db = Dependency("db", retry=AT_ONCE, breaker=False)
    call = db.protect(answer)
    for _ in range(calls):
        attempt(call, OSError())
    assert 1.1 * calls <= outcomes(db)["failure"] <= 1.2 * calls


def test_healthy_calls_refill_the_budget():
    db = Dependency("db", retry=Retry(backoff=0, budget_floor=1), breaker=False)
    assert db.protect(scripted(OSError(), "ok"))() == "ok"
    assert isinstance(attempt(db.protect(scripted(OSError(), "ok"))), OSError)
    for _ in range(8):
        db.protect(answer)()
    assert db.protect(scripted(OSError(), "ok"))() == "ok"


@given(st.integers(0, 500), st.lists(st.integers(0, 5), max_size=200))
def test_the_bound_holds_over_any_span_however_healthy_the_past(healthy_calls, wanted):
    budget, retries = RetryBudget(Retry(), RetryRecord()), 0
    for _ in range(healthy_calls):
        budget.earn()
    for calls, count in enumerate(wanted, 1):
        budget.earn()
        retries += sum(budget.spend() for _ in range(count))
        assert retries <= 10 + calls / 10


def test_the_backoff_doubles_up_to_its_limit_with_jitter():
    retry = Retry(attempts=5, backoff=1, max_backoff=5)
    assert [backoff(retry, made, 0, chance=1) for made in range(1, 6)] == [1, 2, 4, 5, None]
    assert backoff(retry, 2, 0, chance=0) == 1
    assert backoff(retry, 1, asked_for=3, chance=0) == 3.5
    assert backoff(retry, 1, asked_for=6, chance=0) is None
