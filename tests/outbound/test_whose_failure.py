"""A dependency's breaker counts its own failures, and neither the app's 4xx nor one client's."""

from contextlib import suppress

import django.core.exceptions
import django.http
import falcon
import fastapi
import httpx
import litestar.exceptions
import pytest
import quart
import requests
import starlette.exceptions
import starlette.requests
import werkzeug
from fastapi.testclient import TestClient

from guardrail import Breaker, Dependency, Guardrail, Retry
from tests.outbound.support import answer, attempt, outcomes

CULPRIT, OTHER, THIRD = ({"client": f"192.0.2.{n}"} for n in (1, 2, 3))


def rest_framework_error(status):
    from rest_framework.exceptions import APIException

    error = APIException("a detail that needs no translation", "code")
    error.status_code = status
    return error


def provider_errors(status):
    response = requests.Response()
    response.status_code = status
    others = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1/"))
    return attempt(response.raise_for_status), attempt(others.raise_for_status)


def calling(dependency, value=200):
    return lambda request: dependency.protect(answer)(value)


@pytest.mark.parametrize(
    "error_with",
    [
        fastapi.HTTPException,
        starlette.exceptions.HTTPException,
        lambda status: attempt(werkzeug.exceptions.abort, status),
        lambda status: attempt(werkzeug.exceptions.abort, werkzeug.Response(status=status)),
        lambda status: attempt(quart.abort, status),
        lambda status: litestar.exceptions.HTTPException(status_code=status),
        rest_framework_error,
        falcon.HTTPError,
    ],
)
@pytest.mark.parametrize(("status", "outcome"), [(404, "success"), (502, "failure")])
def test_the_apps_own_http_error_is_a_failure_only_from_500(error_with, status, outcome):
    db, error = Dependency("db"), error_with(status)
    assert attempt(db.protect(answer), error) is error
    with suppress(type(error)), db.guarded():
        raise error
    assert outcomes(db) == {outcome: 2}


@pytest.mark.parametrize(
    "error",
    [
        django.http.Http404(),
        django.core.exceptions.PermissionDenied(),
        django.core.exceptions.BadRequest(),
        django.core.exceptions.TooManyFieldsSent(),
        fastapi.exceptions.RequestValidationError([]),
        fastapi.HTTPException(303),
        starlette.requests.ClientDisconnect(),
        werkzeug.exceptions.BadRequestKeyError("name"),
        ExceptionGroup("tasks", [fastapi.HTTPException(404)]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_about_the_client_is_not_retried_and_gets_no_fallback(style, error):
    db = Dependency("db", retry=Retry(backoff=0), **style.options)
    assert attempt(style.protect(db, answer, fallback=lambda error: None), error) is error
    assert outcomes(db) == {"success": 1}


@pytest.mark.parametrize(
    ("recorded", "outcome"),
    [(Exception, "success"), (lambda error: True, "success"), (fastapi.HTTPException, "failure")],
)
def test_it_is_recorded_only_if_its_class_is_named(recorded, outcome):
    db = Dependency("db", record_exceptions=recorded)
    attempt(db.protect(answer), fastapi.HTTPException(404))
    assert outcomes(db) == {outcome: 1}


@pytest.mark.parametrize(
    ("status", "outcome"), [(404, "success"), (429, "failure"), (500, "failure")]
)
def test_a_providers_4xx_is_no_failure_but_gets_the_fallback(status, outcome):
    api = Dependency("api")
    call = api.protect(answer, fallback=lambda error: "fallback")
    assert [call(each) for each in provider_errors(status)] == ["fallback"] * 2
    assert outcomes(api) == {outcome: 2}


def test_404s_and_422s_through_a_fastapi_dependency_leave_it_closed():
    database, app = Dependency("database"), fastapi.FastAPI()
    app.add_middleware(Guardrail)

    def session():
        with database.guarded():
            yield

    @app.get("/items/{number}", dependencies=[fastapi.Depends(session)])
    def item(number: int):
        raise fastapi.HTTPException(404)

    with TestClient(app) as client:
        statuses = [client.get(f"/items/{each}").status_code for each in ("1", "x") * 15]
    assert (statuses, outcomes(database)) == ([404, 422] * 15, {"success": 30})


@pytest.mark.parametrize("isolation", ["semaphore", "thread"])
def test_one_clients_bad_input_closes_it_for_that_client_only(guarded, isolation):
    service, db = guarded(), Dependency("db", isolation=isolation)
    for _ in range(20):
        service.call(answer=calling(db, ValueError()), **CULPRIT)
    assert service.call(answer=calling(db), **CULPRIT).reason == "circuit_open"
    assert service.call(answer=calling(db), **OTHER).status == 200
    assert db.protect(answer)() == "ok"  # as in a background job


def test_an_outage_opens_it_for_all(guarded):
    service, db = guarded(), Dependency("db")
    for client in [CULPRIT] * 20 + [OTHER] * 20:
        service.call(answer=calling(db, OSError()), **client)
    assert service.call(answer=calling(db), **THIRD).reason == "circuit_open"
    assert attempt(db.protect(answer)).reason == "circuit_open"


def test_other_clients_keep_their_retries_and_need_no_health_check(guarded):
    checks, values = [], [OSError(), 200]
    options = {"retry": Retry(attempts=2, backoff=0), "health_check": lambda: checks.append(1)}
    service, db = guarded(), Dependency("db", breaker=Breaker(error_count=2), **options)
    service.call(answer=calling(db, ValueError()), **CULPRIT)
    flaky = db.protect(lambda request: answer(values.pop(0)))
    assert (service.call(answer=flaky, **OTHER).status, checks) == (200, [])
    assert db.snapshot().breaker.one_client


def test_a_failed_health_check_is_no_clients_doing(guarded):
    db = Dependency("db", breaker=Breaker(error_count=1), health_check=lambda: False)
    service = guarded()
    service.call(answer=calling(db, OSError()), **CULPRIT)
    for _ in range(3):
        service.clock.advance(10)
        reasons = [service.call(answer=calling(db), **each).reason for each in (CULPRIT, OTHER)]
        assert reasons == ["circuit_open"] * 2
