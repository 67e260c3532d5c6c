"""A dependency's refusal is a 503 in every framework, however it is mounted, with nothing added."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import flask
import pytest
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount, Route

from guardrail import Breaker, Guard, Guardrail, Refused, WSGIGuardrail
from tests.routing.frameworks import FRAMEWORKS, Spec
from tests.support.django_site import django_urls, set_up_django
from tests.support.raw_requests import call_asgi, call_wsgi


@contextmanager
def in_a_sub_app(specs, ran, guard):
    app = Starlette(routes=[Mount("", Starlette(routes=[Route("/a", ran)]))])
    app.add_middleware(Guardrail, guard=guard)
    yield lambda target: call_asgi(app, target)


@pytest.mark.parametrize("mode", ["enforce", "off"])
@pytest.mark.parametrize(
    "error", [Refused("concurrency", 7), ExceptionGroup("", [Refused("concurrency", 7)])]
)
@pytest.mark.parametrize(
    "build", [*FRAMEWORKS.values(), in_a_sub_app], ids=[*FRAMEWORKS, "sub-app"]
)
def test_it_is_no_failure(build, error, mode):
    def refuse(spec):
        raise error

    guard = Guard(breaker=Breaker(error_count=1), mode=mode)
    with build([Spec("GET", ("a",), False, False)], refuse, guard) as call:
        replies = [call("GET /a") for _ in range(2)]
    assert [(each.status, each.headers.get("retry-after")) for each in replies] == [(503, "7")] * 2
    assert {each.headers["guardrail-reason"] for each in replies} == {"concurrency"}


def refuse(*arguments):
    raise Refused("concurrency", 7)


def test_so_it_is_in_a_sub_app_behind_another_middleware():
    app = Starlette(routes=[Mount("", Starlette(routes=[Route("/a", refuse)]))])
    app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    app.add_middleware(Guardrail)
    assert call_asgi(app, "GET /a").status == 503


def test_so_it_is_in_a_blueprint_that_handles_every_exception():
    app, blueprint = flask.Flask(__name__), flask.Blueprint("all", "all")
    blueprint.get("/a")(refuse)
    blueprint.register_error_handler(Exception, lambda error: ("", 500))
    app.register_blueprint(blueprint)
    assert call_wsgi(WSGIGuardrail(app), "GET /a").status == 503


def test_so_it_is_in_a_middleware_of_djangos(monkeypatch):
    module = SimpleNamespace(middleware=lambda inner: refuse)
    monkeypatch.setitem(sys.modules, "refusing", module)
    set_up_django()
    with django_urls([], MIDDLEWARE=["refusing.middleware"]):
        assert call_wsgi(WSGIGuardrail(WSGIHandler()), "GET /").status == 503
        assert call_asgi(Guardrail(ASGIHandler()), "GET /").status == 503
