"""`@guard.rule` holds on every route to its handler, however that is wrapped."""

import functools
from functools import partial

import flask
import flask.views
import litestar
import pytest
import quart
import quart.views
from fastapi import APIRouter, FastAPI
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.responses import Response
from starlette.routing import Mount, Route

from guardrail import Breaker, ConfigError, Guard, Guardrail, RateLimit, Rule, WSGIGuardrail
from guardrail._routing.explanation import explain
from guardrail.openapi import describe
from tests.support.django_site import django_urls, set_up_django
from tests.support.operating import save
from tests.support.raw_requests import call_asgi, call_wsgi


def hourly(count, per="all"):
    return RateLimit(f"{count}/hour", per=per)


@pytest.fixture
def guard():
    return Guard(limits={"roomy": hourly(1000)})


@pytest.fixture
def once(guard):
    return guard.rule(rate_limit=hourly(1))


def asgi(app, guard):
    app = Guardrail(app, guard=guard)
    return lambda *targets: [call_asgi(app, each).status for each in targets]


def wsgi(app, guard):
    app = WSGIGuardrail(app, guard=guard)
    return lambda *targets: [call_wsgi(app, each).status for each in targets]


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def carelessly_wrapped(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("framework", ["fastapi", "flask"])
def test_it_holds_above_and_below_other_decorators(framework, position, guard, once):
    app = FastAPI() if framework == "fastapi" else flask.Flask("app")
    decorators = [wrapped, guard.limit("roomy").protect(), app.get("/a"), wrapped]
    decorators.insert(position, once)

    def handler():
        return ""

    functools.reduce(lambda inner, decorate: decorate(inner), decorators, handler)
    app.get("/other")(lambda: "")
    call = (asgi if framework == "fastapi" else wsgi)(app, guard)
    assert call("GET /a", "GET /a", "GET /other", "GET /other") == [200, 429, 200, 200]


def test_it_returns_the_handler_itself(once):
    def handler(): ...

    assert once(handler) is handler


def test_all_routes_to_a_handler_share_one_budget(guard):
    app, router = FastAPI(), APIRouter()

    @router.get("/a/{id}", name="first")
    @router.post("/b", name="second")
    @guard.rule(rate_limit=hourly(3))
    async def handler(): ...

    app.include_router(router, prefix="/v1")
    app.include_router(router, prefix="/v2")
    targets = "GET /v1/b", "GET /v1/a/1", "GET /v2/a/2", "POST /v1/b", "POST /v2/b"
    assert asgi(app, guard)(*targets) == [405, 200, 200, 200, 429]


def test_a_handler_that_calls_a_decorated_one_does_not_get_its_rule(guard, once):
    app, inner = flask.Flask("app"), once(lambda: "")
    app.add_url_rule("/a", "a", carelessly_wrapped(inner))
    app.add_url_rule("/b", "b", lambda: inner())
    targets = "OPTIONS /a", "GET /a", "HEAD /a", "GET /b"
    assert wsgi(app, guard)(*targets) == [200, 200, 429, 200]


def test_stacked_rules_add_up(guard):
    app = flask.Flask("app")
    view = guard.rule(rate_limit=hourly(1, "client"))(lambda: "")
    app.get("/a")(guard.rule(rate_limit=hourly(5))(view))
    assert wsgi(app, guard)("GET /a", "GET /a") == [200, 429]


def test_namesakes_count_apart_under_keys_that_no_order_changes():
    def keys(paths):
        guard, app = Guard(), flask.Flask("app")
        for path in paths:
            app.add_url_rule(path, path, guard.rule(rate_limit=hourly(1))(lambda: ""))
        assert wsgi(app, guard)("GET /a", "GET /b", "GET /a") == [200, 200, 429]
        rulebook = guard._runtime.apps()[0].router.rulebook
        return [rulebook.policy("GET", path).budgets[0].key for path in ("/a", "/b")]

    assert keys(["/a", "/b"]) == keys(["/b", "/a"])


CLASS_THEN_METHOD = "GET /a", "POST /a", "GET /b", "GET /b", "POST /b", "POST /b"
REFUSED_BY_EACH = [200, 429, 200, 200, 200, 429]


def test_starlettes_endpoints(guard, once):
    class Plain(HTTPEndpoint):
        async def get(self, request):
            return Response()

        post = get

    @once
    class A(Plain): ...

    class B(Plain):
        @once
        async def post(self, request):
            return Response()

    app = Starlette(routes=[Mount("", routes=[Route("/a", A), Route("/b", B)])])
    assert asgi(app, guard)(*CLASS_THEN_METHOD) == REFUSED_BY_EACH


@pytest.mark.parametrize("framework", [flask, quart])
def test_flasks_and_quarts_method_views(framework, guard, once):
    class Plain(framework.views.MethodView):
        def get(self):
            return ""

        post = get

    @once
    class A(Plain): ...

    class B(Plain):
        @once
        def post(self):
            return ""

    app = flask.Flask("app") if framework is flask else quart.Quart("app")
    app.add_url_rule("/a", view_func=A.as_view("a"))
    app.add_url_rule("/b", view_func=B.as_view("b"))
    call = (wsgi if framework is flask else asgi)(app, guard)
    assert call(*CLASS_THEN_METHOD) == REFUSED_BY_EACH


def test_litestars_handlers_and_controllers(guard, once):
    @once
    class A(litestar.Controller):
        @litestar.route("/a", http_method=["GET", "POST"], status_code=200, sync_to_thread=True)
        def both(self) -> None: ...

    class B(litestar.Controller):
        @litestar.get("/b")
        async def read(self) -> None: ...

        @once
        @litestar.post("/b", status_code=200)
        async def write(self) -> None: ...

    @litestar.get("/c", sync_to_thread=True)
    @once
    def c() -> None: ...

    middleware = [partial(Guardrail, guard=guard)]
    app = litestar.Litestar([A, B, c], middleware=middleware, logging_config=None)
    targets = *CLASS_THEN_METHOD, "GET /c", "GET /c"
    assert [call_asgi(app, each).status for each in targets] == [*REFUSED_BY_EACH, 200, 429]


@pytest.fixture(params=["wsgi", "asgi"])
def django_app(request, guard):
    set_up_django()
    from django.core.handlers.asgi import ASGIHandler
    from django.core.handlers.wsgi import WSGIHandler

    return wsgi(WSGIHandler(), guard) if request.param == "wsgi" else asgi(ASGIHandler(), guard)


def test_djangos_views(django_app, guard, once):
    from django.http import HttpResponse
    from django.urls import path
    from django.utils.decorators import method_decorator
    from django.views import View
    from django.views.decorators.cache import never_cache

    class Plain(View):
        def get(self, request):
            return HttpResponse()

        post = get

    @once
    class A(Plain): ...

    class B(Plain):
        @once
        def post(self, request):
            return HttpResponse()

    @method_decorator(once, name="get")
    class C(Plain): ...

    views = {"a": A.as_view(), "b": never_cache(B.as_view()), "c": C.as_view()}
    views |= {"d": once(Plain.as_view()), "e": Plain.as_view()}
    with django_urls([path(*each) for each in views.items()]):
        assert django_app(*CLASS_THEN_METHOD) == REFUSED_BY_EACH
        assert django_app("GET /c", "HEAD /c", "POST /c") == [200, 429, 200]
        assert django_app("GET /d", "GET /d", "GET /e") == [200, 429, 200]
    assert {"POST /b", "/b"} <= guard.snapshot().routes.keys()
    assert len(guard._runtime.handlers) == 4  # requests have added none


def test_rest_frameworks_views_and_viewsets(django_app, once):
    from django.urls import path
    from rest_framework.decorators import action, api_view
    from rest_framework.response import Response
    from rest_framework.routers import DefaultRouter
    from rest_framework.viewsets import ViewSet

    class Plain(ViewSet):
        def list(self, request, **values):
            return Response()

        create = retrieve = list

    @once
    class A(Plain): ...

    class B(Plain):
        @once
        def create(self, request):
            return Response()

        @once
        @action(detail=True)
        def export(self, request, **values):
            return Response()

    router = DefaultRouter(trailing_slash=False)
    router.register("a", A, "a")
    router.register("b", B, "b")
    above = once(api_view()(lambda request: Response()))
    below = api_view()(once(lambda request: Response()))
    with django_urls([path("c", above), path("d", below), *router.urls]):
        assert django_app(*CLASS_THEN_METHOD) == REFUSED_BY_EACH
        assert django_app("GET /a/1", "GET /b/1/export", "GET /b/2/export.json") == [429, 200, 429]
        assert django_app("GET /c", "GET /c", "GET /d", "GET /d") == [200, 429, 200, 429]


def reports(guard, **settings):
    app = FastAPI()

    @app.get("/reports/{id}")
    @guard.rule(**settings)
    async def report(): ...

    return app


def policy(guard):
    return explain(guard._runtime.apps()[0].router.rulebook.policy("GET", "/reports/1"))


def test_an_override_raises_its_limit_and_keeps_what_was_spent(guard):
    call = asgi(reports(guard, rate_limit=hourly(1), max_concurrency=4), guard)
    assert call("GET /reports/1", "GET /reports/1") == [200, 429]
    guard.set("/reports/{id}", rate_limit={"rate": "2/hour", "per": "all"}, max_concurrency=9)
    assert call("GET /reports/1", "GET /reports/1") == [200, 429]
    snapshot = guard.snapshot()
    assert snapshot.routes["GET /reports/{id}"].max_concurrency == 9
    assert list(snapshot.caps) == [f"handler:{__name__}.report"]
    guard.reset("/reports/{id}")
    guard.set("GET /reports/{id}", mode="shadow")
    assert call("GET /reports/1") == [200]
    guard.open("/reports/*")
    assert call("GET /reports/1") == [503]


@pytest.mark.parametrize(
    "rules",
    [
        {"/reports/*": Rule(rate_limit=hourly(9))},
        {"/reports/1": Rule(rate_limit=hourly(9))},
        {"/reports/{id}": Rule(rate_limit=hourly(9, "client"))},
        {"/reports/{id}": Rule(rate_limit=hourly(9), mode="shadow")},
        {"/reports/{id}": Rule(max_concurrency=9)},
        {"/*": Rule(exempt=True)},
    ],
)
def test_no_other_rule_lifts_its_limit(rules):
    guard = Guard(rules=rules)
    call = asgi(reports(guard, rate_limit=hourly(1)), guard)
    assert call("GET /reports/1", "GET /reports/1") == [200, 429]


def test_its_settings_beat_a_broader_rules_and_yield_to_its_routes():
    rules = {"/*": Rule(priority="low"), "/reports/{id}": Rule(client_timeout=3)}
    guard = Guard(rules=rules)
    asgi(reports(guard, priority="high", client_timeout=5), guard)("GET /reports/1")
    settings = policy(guard)["settings"]
    assert settings["priority"] == {"value": "high", "from": f"handler:{__name__}.report"}
    assert settings["client_timeout"] == {"value": 3, "from": "/reports/{id}"}


def test_openapi_shows_it():
    guard = Guard(adaptive=False)
    app = reports(guard, rate_limit=hourly(1), breaker=Breaker())
    describe(app, guard)
    responses = app.openapi()["paths"]["/reports/{id}"]["get"]["responses"]
    assert responses.keys() == {"200", "429", "503"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_concurency": 1}, "max_concurrency"),
        ({"limits": "romy"}, "report.*did you mean 'roomy'"),
        ({"priority": "function:rank"}, "report.*no function named 'rank'"),
    ],
)
def test_a_mistake_raises_at_once(settings, message, guard):
    with pytest.raises(ConfigError, match=message):
        reports(guard, **settings)
    assert not guard._runtime.handlers


def test_what_wsgi_cannot_do_raises_whichever_comes_first():
    early, late = Guard(), Guard()
    reports(early, response_timeout=1)
    with pytest.raises(ConfigError, match=r"report.*cannot be cancelled"):
        wsgi(flask.Flask("app"), early)
    wsgi(flask.Flask("app"), late)
    with pytest.raises(ConfigError, match=r"report.*cannot be cancelled"):
        reports(late, response_timeout=1)


def test_a_reload_cannot_take_away_a_limit_that_it_uses(tmp_path):
    save(path := tmp_path / "rules.toml", '[limits.a]\nrate = "1/hour"\nper = "all"')
    guard = Guard.from_file(path)
    app = reports(guard, limits="a")
    save(path, "version = 1")
    assert asgi(app, guard)("GET /reports/1", "GET /reports/1") == [200, 429]
    assert guard._runtime.has_stale_rules


def test_a_handler_that_no_route_shows_is_reported(guard, once, own_log):
    @once
    def forgotten(): ...

    asgi(reports(guard, max_concurrency=1), guard)("GET /reports/1")
    [message] = own_log.messages
    assert f"no known route leads to 'handler:{__name__}.forgotten'" in message


def test_it_holds_if_applied_after_the_first_request(guard, once):
    app = FastAPI()

    @app.get("/a")
    async def handler(): ...

    call = asgi(app, guard)
    assert call("GET /a", "GET /a", "GET /a") == [200] * 3
    once(handler)
    assert call("GET /a", "GET /a") == [200, 429]


def test_another_guard_ignores_it(once):
    app = flask.Flask("app")
    app.get("/a")(once(lambda: ""))
    assert wsgi(app, Guard())("GET /a", "GET /a") == [200, 200]


def test_it_says_how_to_call_it(guard):
    with pytest.raises(ConfigError, match="takes settings by name"):
        guard.rule(lambda: "")
    with pytest.raises(ConfigError, match="is not a handler"):
        guard.rule(max_concurrency=1)("/path")


def test_a_process_that_has_read_no_routes_leaves_its_limits_alone(guard, join):
    guard._runtime.use(join(), None)
    asgi(reports(guard, max_concurrency=4, rate_limit=hourly(1)), guard)("GET /reports/1")
    Guard()._runtime.use(join(), None)  # as a task queue's worker does
    snapshot = guard.snapshot()
    assert ([cap.limit for cap in snapshot.caps.values()], len(snapshot.limits)) == ([4], 1)
