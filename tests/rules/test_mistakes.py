"""The first mistakes that people make are answered with the remedy."""

import asyncio

import flask
import pytest
import quart
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.test import Client

from guardrail import ConfigError, Dependency, Guardrail, RateLimit, WSGIGuardrail
from guardrail._rules.file import parse_settings


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: Dependency("a", retry=3), r"write Retry\(attempts=3\), or True$"),
        (lambda: Dependency("a", fallback=print), r"protect\(fallback="),
        (lambda: Dependency("a")(print), "@dependency.protect"),
        (lambda: RateLimit("1/s", per="header:"), "X-API-Key"),
        (lambda: parse_settings(b'[rules."/a"]\nmetrics_path = "/m"', {}), "above the first"),
    ],
)
def test_the_error_names_the_remedy(mistake, remedy):
    with pytest.raises(ConfigError, match=remedy):
        mistake()


@pytest.mark.parametrize("outer", [lambda app: app, ProxyFix])
def test_a_guard_inside_the_flask_app_that_it_wraps_says_what_to_pass(outer):
    app = flask.Flask(__name__)
    app.wsgi_app = outer(WSGIGuardrail(app))
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"pass app\.wsgi_app"):
            app.test_client().get("/")


def test_a_guard_inside_the_quart_app_that_it_wraps_says_what_to_pass():
    app = quart.Quart(__name__)
    app.asgi_app = Guardrail(app)
    scope = {"type": "http", "method": "GET", "path": "/", "headers": []}
    with pytest.raises(ConfigError, match=r"pass app\.asgi_app"):
        asyncio.run(app(scope, None, None))


def test_a_guard_around_a_whole_flask_app_is_no_mistake():
    app = flask.Flask(__name__)
    app.get("/")(lambda: "hello")
    assert Client(WSGIGuardrail(app)).get("/").text == "hello"
