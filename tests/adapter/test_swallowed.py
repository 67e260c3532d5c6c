"""A refusal that the app turns into a 500 still reaches the client, and is no failure."""

from contextlib import suppress

import flask
import pytest
from fastapi import FastAPI
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response

from guardrail import Breaker, Dependency, Guard, Guardrail, RateLimit, Refused, WSGIGuardrail
from tests.routing.frameworks import FRAMEWORKS, Spec
from tests.support.raw_requests import call_asgi, call_wsgi

ROUTE = [Spec("GET", ("a",), False, False)]
each_framework = pytest.mark.parametrize("build", FRAMEWORKS.values(), ids=FRAMEWORKS)


@pytest.fixture
def guard():
    guard = Guard(breaker=Breaker(error_count=1), limits={"api": RateLimit("1/hour")})
    guard.open("dependency:payments")
    return guard


@pytest.fixture
def pay():
    return Dependency("payments").protect(int)


def through_an_sdk(call):
    try:
        call()
    except Exception as error:
        raise ConnectionError("the SDK's own error") from error


def state(guard):
    [route] = (each for name, each in guard.snapshot().routes.items() if "/" in name)
    return route.breaker.state


@each_framework
def test_an_sdk_wraps_it(build, guard, pay):
    with build(ROUTE, lambda spec: through_an_sdk(pay), guard) as call:
        reply = call("GET /a")
    assert (reply.status, reply.headers["guardrail-reason"]) == (503, "circuit_open")
    assert state(guard) == "closed"


@pytest.mark.parametrize("wrap", [through_an_sdk, lambda call: call()])
def test_a_catch_all_handler_swallows_it(guard, pay, wrap):
    app = flask.Flask(__name__)
    app.get("/", endpoint="home")(lambda: wrap(pay))
    app.register_error_handler(Exception, lambda error: ("sorry", 500))
    assert call_wsgi(WSGIGuardrail(app, guard=guard), "GET /").status == 503
    assert state(guard) == "closed"


@pytest.mark.parametrize(("refuser", "status"), [("dependency", 503), ("limit", 429)])
def test_a_catch_all_middleware_swallows_it(guard, pay, refuser, status):
    async def catch_all(request, call_next):
        with suppress(Exception):
            return await call_next(request)
        return Response("sorry", 500)

    app = FastAPI()
    app.get("/")(lambda: pay() if refuser == "dependency" else guard.limit("api").spend(cost=2))
    app.add_middleware(BaseHTTPMiddleware, dispatch=catch_all)
    app.add_middleware(Guardrail, guard=guard)
    reply = call_asgi(app, "GET /")
    assert (reply.status, "retry-after" in reply.headers, state(guard)) == (status, True, "closed")


@pytest.mark.parametrize("body", [[b"sorry"], []])
def test_a_wsgi_app_that_is_a_generator_swallows_it(guard, pay, body):
    def app(environ, start_response):
        with suppress(Exception):
            pay()
        start_response("500 Sorry", [])
        yield from body

    assert call_wsgi(WSGIGuardrail(app, guard=guard), "GET /").status == 503


@each_framework
def test_a_handler_that_deals_with_it_and_then_fails_has_failed(build, guard, pay):
    def view(spec):
        with suppress(Refused):
            pay()
        raise KeyError

    with build(ROUTE, view, guard) as call, suppress(KeyError):
        assert call("GET /a").status == 500
    assert state(guard) == "open"


@each_framework
def test_so_has_one_that_fails_while_it_deals_with_it(build, guard, pay):
    def view(spec):
        try:
            pay()
        except Refused:
            return {}["stand-in"]

    with build(ROUTE, view, guard) as call, suppress(KeyError):
        assert call("GET /a").status == 500
    assert state(guard) == "open"


def test_so_has_one_that_deals_with_it_and_answers_500(guarded, guard, pay):
    def view(request):
        with suppress(Refused):
            pay()
        return 500

    assert guarded(guard=guard).call("/", answer=view).status == 500


@pytest.mark.parametrize(("is_wrapped", "then"), [(True, "closed"), (False, "open")])
def test_a_dependency_fails_only_by_its_own_errors(guarded, guard, pay, is_wrapped, then):
    backup = Dependency("backup", breaker=Breaker(error_count=1))

    def fall_back():
        try:
            pay()
        except Exception:
            backup.protect(lambda: 1 / 0)()

    call = backup.protect(lambda: through_an_sdk(pay)) if is_wrapped else fall_back
    guarded(guard=guard).call("/", answer=lambda request: call())
    assert guard.snapshot().routes["dependency:backup"].breaker.state == then


def test_so_has_one_whose_call_had_a_fallback(guarded, guard):
    pay = Dependency("payments").protect(int, fallback=int)
    assert guarded(guard=guard).call("/", answer=lambda request: pay() or 500).status == 500
