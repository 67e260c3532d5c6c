"""A rule binds to its handler, by whichever URL that is reached."""

import warnings

import falcon.asgi
import flask
import litestar
import pytest
from fastapi import Depends, FastAPI, WebSocket
from litestar.middleware import DefineMiddleware
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Host, Mount, Route, Router
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.routing import BaseConverter

from guardrail import Breaker, Guard, Guardrail, RateLimit, Rule, WSGIGuardrail
from tests.support.raw_requests import call_asgi, call_wsgi

ONCE = Rule(rate_limit=RateLimit("1/hour", per="all"))
TRIPS_AT_ONCE = Breaker(error_count=1)


def statuses(call, app, *targets, **options):
    return [call(app, target, **options).status for target in targets]


def responding(status=200):
    return lambda request: Response(status_code=status)


def in_flask(routes, **options):
    app = flask.Flask(__name__, **options)
    for path, view in routes.items():
        app.add_url_rule(path, f"view{id(view)}", view)
    return app


@pytest.mark.parametrize("rule", ["/users/{id:int}", "/users/{name}", "/users/1"])
@pytest.mark.parametrize("spelling", ["+1", "01", "1.0"])
def test_fastapi_reads_an_integer_in_more_ways_than_a_pattern_does(rule, spelling):
    app = FastAPI()

    @app.get("/users/{id}")
    async def user(id: int): ...

    app = Guardrail(app, rules={rule: ONCE})
    assert statuses(call_asgi, app, f"GET /users/{spelling}", "GET /users/1") == [200, 429]


def test_a_rule_does_not_bind_to_the_sibling_of_its_own_route():
    app = in_flask({"/users/<int:id>": lambda id: "", "/users/<name>": lambda name: ""})
    app = WSGIGuardrail(app, rules={"/users/{id:int}": ONCE})
    targets = "GET /users/1", "GET /users/me", "GET /users/me", "GET /users/2"
    assert statuses(call_wsgi, app, *targets) == [200, 200, 200, 429]


def test_a_rule_as_openapi_shows_it_binds_to_a_path_parameter_but_not_to_a_catch_all():
    routes = [Route("/files/{name:path}", responding()), Route("/{page:path}", responding())]
    app = Guardrail(Starlette(routes=routes), rules={"/files/{name}": ONCE, "/{page}": ONCE})
    assert statuses(call_asgi, app, "GET /files/a", "GET /files/a/b") == [200, 429]
    assert statuses(call_asgi, app, "GET /a/b", "GET /a/b") == [200, 200]


def test_a_views_other_routes_share_its_budget_and_the_log_says_so(caplog):
    def login():
        return ""

    app = WSGIGuardrail(in_flask({"/login": login, "/signin": login}), rules={"/login": ONCE})
    assert statuses(call_wsgi, app, "GET /signin", "GET /login", "GET /signin") == [200, 429, 429]
    assert caplog.text.count("'/login' covers 'GET /signin' too") == 1


@pytest.mark.parametrize("own", [ONCE, Rule(exempt=True), Rule(exempt=False)])
def test_a_route_with_a_rule_of_its_own_is_kept_apart(own):
    view = responding()
    routes = [Route("/v1/a", view), Route("/v2/a", view), Route("/healthz", view)]
    app = Guardrail(Starlette(routes=routes), rules={"/v1/a": ONCE, "/v2/a": own})
    assert statuses(call_asgi, app, "GET /v1/a", "GET /v2/a", "GET /healthz") == [200] * 3


def test_neither_an_exemption_nor_a_wildcard_spreads_to_a_views_other_routes():
    view = responding()
    routes = [Route(path, view) for path in ("/internal", "/public", "/old/a")]
    rules = {"/internal": Rule(exempt=True), "/old/*": ONCE}
    app = Guardrail(
        Starlette(routes=routes), rules=rules, rate_limit=RateLimit("2/hour", per="all")
    )
    assert statuses(call_asgi, app, *["GET /public"] * 3) == [200, 200, 429]


def test_views_on_one_path_of_two_hosts_have_a_breaker_each():
    hosts = [Host(h, Router([Route("/a", responding(s))])) for h, s in [("x", 500), ("y", 200)]]
    starlette = Guardrail(Starlette(routes=hosts), breaker=TRIPS_AT_ONCE)
    site = flask.Flask(__name__, host_matching=True, static_folder=None)
    site.add_url_rule("/a", "x", lambda: ("", 500), host="x")
    site.add_url_rule("/a", "y", lambda: "", host="y")
    for call, app in (
        (call_asgi, starlette),
        (call_wsgi, WSGIGuardrail(site, breaker=TRIPS_AT_ONCE)),
    ):
        replies = [call(app, "GET /a", headers=[("host", host)]).status for host in "xxy"]
        assert replies == [500, 503, 200]
        app.guard.open("GET /a (2)")
        assert call(app, "GET /a", headers=[("host", "y")]).status == 503


def test_the_views_of_a_mounted_app_of_another_framework_have_a_breaker_each(caplog):
    with warnings.catch_warnings(action="ignore"):
        from starlette.middleware.wsgi import WSGIMiddleware

    inner = in_flask({"/broken": lambda: ("", 500), "/fine": lambda: ""})
    outer = Starlette(routes=[Mount("/old", WSGIMiddleware(inner))])
    dispatcher = DispatcherMiddleware(in_flask({}), {"/old": inner})
    options = {"breaker": TRIPS_AT_ONCE, "rules": {"/old/fine": Rule(priority="low")}}
    apps = {call_asgi: Guardrail(outer, **options), call_wsgi: WSGIGuardrail(dispatcher, **options)}
    for call, app in apps.items():
        targets = "GET /old/broken", "GET /old/broken", "GET /old/fine"
        assert statuses(call, app, *targets) == [500, 503, 200]
    assert "typo" not in caplog.text


def test_an_apps_own_converter_runs_only_in_the_app():
    looked_up = []

    class User(BaseConverter):
        def to_python(self, value):
            return looked_up.append(value) or value

    app = flask.Flask(__name__)
    app.url_map.converters["user"] = User
    app.add_url_rule("/users/<user:user>", "user", lambda user: "")
    app = WSGIGuardrail(app, rules={"/users/{id}": ONCE})
    assert statuses(call_wsgi, app, "GET /users/a", "GET /users/b") == [200, 429]
    assert (looked_up, list(app.guard.snapshot().routes)) == (["a"], ["GET /users/<user:user>"])


def test_a_router_that_raises_lifts_no_limit(caplog):
    class Broken(Mount):
        def matches(self, scope):
            return super().matches(scope) if "app" in scope else 1 / 0

    app = Guardrail(
        Starlette(routes=[Broken("", routes=[Route("/a", responding())])]), rules={"/a": ONCE}
    )
    assert statuses(call_asgi, app, "GET /a", "GET /a") == [200, 429]
    assert caplog.text.count("rules still hold") == 1


async def _any_path(scope, receive, send):
    await Response()(scope, receive, send)


class _Login:
    async def on_get(self, request, response): ...


@pytest.mark.parametrize("root", ["/login/", "/login", "/log", "/"])
@pytest.mark.parametrize("framework", ["falcon", "unknown"])
def test_a_root_path_takes_no_request_out_of_its_rule(framework, root):
    app = falcon.asgi.App()
    app.add_route("/login", _Login())
    app = Guardrail(app if framework == "falcon" else _any_path, rules={"/login": ONCE})
    assert statuses(call_asgi, app, "GET /login", "GET /login", root=root) == [200, 429]


def test_a_root_path_gets_no_request_an_exemption():
    rules = {"/static/*": Rule(exempt=True), "/files/*": ONCE}
    app, target = Guardrail(_any_path, rules=rules), "GET /files/static/a"
    assert statuses(call_asgi, app, target, target, root="/files") == [200, 429]


@pytest.mark.parametrize("wrapped", [False, True])
def test_litestar_keeps_a_rule_on_a_mount_and_serves_its_metrics(wrapped):
    @litestar.asgi("/old", is_mount=True, copy_scope=True)
    async def mounted(scope: litestar.types.Scope, receive: object, send: object) -> None:
        await _any_path(scope, receive, send)

    options = {"rules": {"/old/login": ONCE}, "metrics_path": "/metrics"}
    middleware = [] if wrapped else [DefineMiddleware(Guardrail, **options)]
    app = litestar.Litestar([mounted], middleware=middleware, logging_config=None)
    app = Guardrail(app, **options) if wrapped else app
    targets = "GET /metrics", "GET /old/login", "GET /oldlogin", "GET /old/other", "GET /missing"
    assert statuses(call_asgi, app, *targets) == [200, 200, 429, 200, 404]


def test_a_rule_on_a_websocket_route_is_no_typo(caplog):
    app = FastAPI()

    @app.websocket("/live/{room}")
    async def live(socket: WebSocket): ...

    guard = Guard(rules={"/live/{room}": ONCE, "/lvie/{room}": ONCE})
    call_asgi(Guardrail(app, guard=guard), "GET /docs")
    assert caplog.text.count("a typo?") == 1 and "/lvie" in caplog.text


def test_a_typed_rule_lends_other_values_its_budget_but_no_exemption():
    app = Starlette(routes=[Route("/e/{id}", responding()), Route("/i/{id}", responding())])
    often = Rule(rate_limit=RateLimit("9/hour", per="all"))
    rules = {
        "/e/{id:int}": Rule(exempt=True),
        "/e/*": ONCE,
        "/i/{id:int}": often,
        "/i/{id:uuid}": ONCE,
    }
    app = Guardrail(app, rules=rules)
    assert statuses(call_asgi, app, "GET /e/x", "GET /e/x", "GET /e/1") == [200, 429, 200]
    assert statuses(call_asgi, app, "GET /i/5", "GET /i/5") == [200, 200]


def test_an_integer_that_a_dependency_reads_has_one_spelling_too():
    def user(id: int | None): ...

    app = FastAPI()
    app.get("/users/{id}", dependencies=[Depends(user)])(lambda: None)
    app = Guardrail(app, rules={"/users/1": ONCE})
    assert statuses(call_asgi, app, "GET /users/01", "GET /users/1") == [200, 429]


@pytest.mark.parametrize(
    ("own", "second_gets"),
    [
        ({"/v2/*": Rule(max_concurrency=9)}, 200),
        ({"/*": Rule(max_concurrency=9)}, 429),
        ({"/v2/a": Rule(rate_limit=RateLimit("9/hour", per="all", mode="shadow"))}, 429),
    ],
)
def test_only_an_enforced_limit_that_tells_two_routes_apart_keeps_them_apart(own, second_gets):
    view = responding()
    app = Starlette(routes=[Route("/v1/a", view), Route("/v2/a", view)])
    app = Guardrail(app, rules={"/v1/a": ONCE, **own})
    assert statuses(call_asgi, app, "GET /v1/a", "GET /v2/a") == [200, second_gets]


def test_trying_a_narrower_rule_gives_its_path_no_fresh_breaker():
    app = Starlette(routes=[Route("/u/{name}", responding(500))])
    rules = {"/u/me": Rule(max_concurrency=9, mode="shadow")}
    app = Guardrail(app, breaker=TRIPS_AT_ONCE, rules=rules)
    assert statuses(call_asgi, app, "GET /u/a", "GET /u/me") == [500, 503]


def test_routes_that_look_at_more_than_the_path_keep_their_names():
    class Versioned(Route):
        def matches(self, scope):
            return super().matches(scope) if "query_string" in scope else 1 / 0

    app = Starlette(routes=[Versioned("/bad", responding(500)), Versioned("/ok", responding())])
    site = flask.Flask(__name__, subdomain_matching=True)
    site.config["SERVER_NAME"] = "shop.example"
    site.add_url_rule("/bad", "bad", lambda: ("", 500), subdomain="api")
    site.add_url_rule("/ok", "ok", lambda: "", subdomain="api")
    site = WSGIGuardrail(ProxyFix(site, x_host=1), breaker=TRIPS_AT_ONCE)
    targets, headers = ("GET /bad", "GET /ok"), [("x-forwarded-host", "api.shop.example")]
    assert statuses(call_asgi, Guardrail(app, breaker=TRIPS_AT_ONCE), *targets) == [500, 200]
    assert statuses(call_wsgi, site, *targets, headers=headers) == [500, 200]
