import gc

from guardrail import Breaker, Dependency
from guardrail.metrics import exposition
from guardrail.testing import ManualClock
from tests.outbound.support import answer, attempt, outcomes, trip


def calling(dependency, value=200):
    return lambda request: dependency.protect(answer)(value)


def test_a_dependency_shows_in_the_guards_snapshot_metrics_and_events(guarded):
    events, db = [], Dependency("db", breaker=Breaker(error_count=1))
    service = guarded(on_event=events.append)
    service.call(answer=calling(db, OSError()))
    snapshot = service.guard.snapshot()
    assert snapshot.routes["dependency:db"].breaker.state == "open"
    assert b'dependency="db"' in exposition(service.guard)
    assert [(event.route, event.new) for event in events] == [("dependency:db", "open")]

    service.clock.advance(10)
    assert service.call(answer=calling(db)).status == 200


def test_overrides_open_close_and_reset_it(guarded):
    service, db = guarded(), Dependency("db", breaker=Breaker(error_count=1))
    service.guard.open("dependency:db", for_=30)
    refused = service.call(answer=calling(db))
    assert (refused.status, refused.reason, refused.retry_after >= 30) == (
        503,
        "circuit_open",
        True,
    )
    service.clock.advance(30)
    assert service.call(answer=calling(db)).status == 200

    trip(db)
    service.guard.close("dependency:db")
    service.call(answer=calling(db, OSError()))
    assert service.call(answer=calling(db)).status == 200
    service.guard.reset("dependency:db")
    trip(db)


def test_a_cap_that_an_override_sets_goes_when_it_expires(guarded, caplog):
    service, db = guarded(), Dependency("db")
    service.guard.set("dependency:db", max_concurrency=1, priority="high", for_=30)
    service.call()
    with db.guarded():
        assert service.call(answer=calling(db)).reason == "concurrency"
        service.clock.advance(30)
        assert service.call(answer=calling(db)).status == 200
    assert "dependency:db" not in service.guard.snapshot().caps
    assert "an override of priority does not apply to 'dependency:db'" in caplog.text


def test_an_override_can_put_it_in_shadow_or_turn_it_off(guarded):
    service, db = guarded(), Dependency("db", breaker=Breaker(error_count=1))
    service.call()
    service.guard.set("dependency:db", mode="shadow")
    trip(db)
    for mode in ("shadow", "off"):
        service.guard.set("dependency:db", mode=mode)
        assert service.call(answer=calling(db)).status == 200
    assert db.snapshot().shadow_refusals["circuit_open"] == 1


def test_each_tests_guard_gives_a_module_level_dependency_a_fresh_start(guarded):
    db = Dependency("db", breaker=Breaker(error_count=1))
    guarded().call(answer=calling(db, OSError()))
    gc.collect()
    assert db.snapshot().breaker.state == "open"
    assert guarded().call(answer=calling(db)).status == 200


def test_a_guard_left_by_an_earlier_test_does_not_capture_a_new_dependency(guarded):
    earlier = guarded()
    earlier.call(answer=calling(Dependency("db", breaker=Breaker(error_count=1)), OSError()))
    assert earlier.guard.snapshot().routes["dependency:db"].breaker.state == "open"
    assert Dependency("db").protect(answer)() == "ok"


def test_dependencies_built_inside_requests_share_by_name(guarded):
    service = guarded()
    for _ in range(2):
        service.call(answer=lambda request: calling(Dependency("db"))(request))
    assert service.guard.snapshot().routes["dependency:db"].outcomes["success"] == 2


def test_reset_starts_afresh_with_or_without_a_guard(guarded):
    service, db = guarded(), Dependency("db", breaker=Breaker(error_count=1))
    values = ["remembered", OSError()]
    read = db.protect(lambda: answer(values.pop(0)), last_good="1h")
    read()
    trip(db)
    db.reset()
    assert isinstance(attempt(read), OSError)

    service.call(answer=calling(db, OSError()))
    db.reset()
    assert outcomes(db) == {}
    assert service.call(answer=calling(db)).status == 200


def test_reset_reaches_a_guard_that_the_dependency_is_about_to_leave(guarded):
    first, db = guarded(), Dependency("db", breaker=Breaker(error_count=1))
    first.call(answer=calling(db, OSError()))
    guarded().call()
    db.reset()
    assert first.call(answer=calling(db)).status == 200


def test_one_with_its_own_clock_stays_apart(guarded):
    service, db = guarded(), Dependency("db", clock=ManualClock())
    for _ in range(2):
        service.call(answer=calling(db))
    assert outcomes(db) == {"success": 2}
    assert "dependency:db" not in service.guard.snapshot().routes
