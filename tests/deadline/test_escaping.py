"""A dependency's own time-out that a handler lets escape becomes a 504, in each framework."""

import json
import subprocess
import sys
import threading

import anyio
import flask
import httpx
import litestar
import pytest
import quart
from fastapi import FastAPI

from guardrail import Breaker, Dependency, Guard, Guardrail, Refused, WSGIGuardrail
from guardrail.outbound.httpx import GuardedTransport
from tests.deadline.support import route_of
from tests.outbound.support import attempt
from tests.support.servers import ROOT


def fail(kind: str) -> None:
    if kind == "unrelated":
        raise TimeoutError
    db, may_end = Dependency("db", timeout="1ms", isolation="thread"), threading.Event()
    inner = httpx.MockTransport(lambda request: may_end.wait() and httpx.Response(200))
    client = httpx.Client(transport=GuardedTransport(db, inner))
    error = (
        attempt(client.get, "http://db") if kind == "http" else attempt(db.protect(may_end.wait))
    )
    may_end.set()
    others = {"grouped": Refused("circuit_open", 1), "mixed": KeyError()}
    raise ExceptionGroup("", [error, others[kind]]) if kind in others else error


def over_asgi(app):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app, raise_app_exceptions=False))
    return lambda path: anyio.run(client.get, f"http://127.0.0.1{path}")


def with_fastapi(guard):
    (app := FastAPI()).get("/{kind}")(fail)
    app.add_middleware(Guardrail, guard=guard)
    return over_asgi(app)


def around_fastapi(guard):
    (app := FastAPI()).get("/{kind}")(fail)
    return over_asgi(Guardrail(app, guard=guard))


def around_another_guard(guard):
    (app := FastAPI()).get("/{kind}")(fail)
    app.add_middleware(Guardrail)
    return over_asgi(Guardrail(app, guard=guard))


def with_flask(guard):
    (app := flask.Flask(__name__)).get("/<kind>")(fail)
    app.wsgi_app = WSGIGuardrail(app.wsgi_app, guard=guard)
    return app.test_client().get


def with_quart(guard):
    (app := quart.Quart(__name__)).get("/<kind>")(fail)
    app.asgi_app = Guardrail(app.asgi_app, guard=guard)
    return over_asgi(app)


def with_litestar(guard):
    @litestar.get("/{kind:str}", sync_to_thread=True)
    def handler(request: litestar.Request) -> None:
        fail(request.path_params["kind"])

    return over_asgi(Guardrail(litestar.Litestar([handler], logging_config=None), guard=guard))


@pytest.mark.parametrize(
    "build",
    [with_fastapi, around_fastapi, around_another_guard, with_flask, with_quart, with_litestar],
)
def test_it_is_a_504_with_no_traceback_and_the_routes_failure(build, caplog):
    get = build(guard := Guard(breaker=Breaker(error_count=9)))
    for kind in ("alone", "http", "grouped"):
        response = get(f"/{kind}")
        assert response.status_code == 504
        assert response.headers["Guardrail-Reason"] == "dependency_timeout"
    assert (route_of(guard).outcomes["failure"], "Traceback" in caplog.text) == (3, False)
    assert [get(path).status_code for path in ("/unrelated", "/mixed")] == [500, 500]


@pytest.mark.parametrize(
    ("handled", "statuses"),
    [(TimeoutError, [418, 418]), (OSError, [418, 418]), (Exception, [504, 418])],
)
@pytest.mark.parametrize("in_a_blueprint", [False, True])
def test_flasks_own_handlers_come_first_but_for_a_catch_all(handled, statuses, in_a_blueprint):
    app, blueprint = flask.Flask(__name__), flask.Blueprint("pages", __name__)
    blueprint.get("/<kind>")(fail)
    (blueprint if in_a_blueprint else app).register_error_handler(handled, lambda e: ("", 418))
    app.register_blueprint(blueprint)
    app.wsgi_app = WSGIGuardrail(app.wsgi_app)
    assert [app.test_client().get(x).status_code for x in ("/alone", "/unrelated")] == statuses


# Django's settings are global, so it gets a process of its own.
_DJANGO = """
import httpx, anyio
from django.conf import settings
from django.urls import path
from guardrail import Dependency, Guardrail, WSGIGuardrail

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test")
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application

async def view(request):
    await Dependency("db", timeout="1ms").protect(anyio.sleep_forever)()

urlpatterns, url = [path("", view)], "http://127.0.0.1/"
wsgi = httpx.Client(transport=httpx.WSGITransport(WSGIGuardrail(get_wsgi_application())))
asgi = httpx.AsyncClient(transport=httpx.ASGITransport(Guardrail(get_asgi_application())))
print([wsgi.get(url).status_code, anyio.run(asgi.get, url).status_code])
"""


def test_django_answers_504_under_wsgi_and_asgi():
    ran = subprocess.run([sys.executable, "-c", _DJANGO], cwd=ROOT, capture_output=True, text=True)
    assert (json.loads(ran.stdout), "Traceback" in ran.stderr) == ([504, 504], False)
