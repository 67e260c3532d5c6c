"""A request that matches no known route may have a handler all the same."""

from contextlib import closing, contextmanager
from functools import partial

import flask
import pytest
from asgiref.wsgi import WsgiToAsgi
from fastapi import FastAPI
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount
from werkzeug.middleware.proxy_fix import ProxyFix

from guardrail import Breaker, Guard, Guardrail, RateLimit, Rule, WSGIGuardrail
from guardrail._routing import unknown
from guardrail._routing.frameworks import table_of
from guardrail._routing.frameworks.starlette import StarletteTable
from guardrail._routing.frameworks.werkzeug import FlaskTable
from guardrail.cli.facts import Facts
from guardrail.cli.sources import Seen
from guardrail.metrics import exposition
from tests.support.django_site import django_urls, set_up_django
from tests.support.operating import Scrape
from tests.support.raw_requests import call_asgi, call_wsgi
from tests.support.service import Service

STATUSES = {"login": 302, "signin": 307, "broken": 500, "fine": 200}
FRAGILE = Breaker(error_count=1)
THRICE = RateLimit("3/minute", per="client")


@pytest.fixture(autouse=True)
def _scripted_app_hides_a_framework(monkeypatch):
    monkeypatch.setattr(
        unknown, "_LEFT_BY_FRAMEWORKS", (*unknown._LEFT_BY_FRAMEWORKS, "test.request")
    )


def itself(name):
    return {"Location": f"/api/{name}"}


def in_fastapi(prefix=""):
    def view(name):
        return lambda: Response(None, STATUSES[name], itself(name))

    app = FastAPI()
    for name in STATUSES:
        app.get(f"{prefix}/{name}")(view(name))
    return app


def in_flask(prefix=""):
    app = flask.Flask(__name__)
    for name, status in STATUSES.items():
        app.add_url_rule(f"{prefix}/{name}", name, partial(tuple, ("", status, itself(name))))
    return app


def django_paths(prefix=""):
    set_up_django()
    from django.http import HttpResponse
    from django.urls import path

    def view(name):
        return lambda request: HttpResponse(status=STATUSES[name], headers=itself(name))

    return [path(prefix + name, view(name)) for name in STATUSES]


def with_tenant_urls(get_response):
    def middleware(request):
        request.urlconf = type("Tenant", (), {"urlpatterns": django_paths("api/")})
        return get_response(request)

    return middleware


@contextmanager
def asgi_prefix(guard):
    app = in_fastapi()
    stripping = lambda scope, *rest: app(scope | {"path": scope["path"][4:]}, *rest)  # noqa: E731
    yield partial(call_asgi, Guardrail(stripping, guard=guard))


@contextmanager
def wsgi_prefix(guard):
    app = in_flask()

    def stripping(environ, start_response):
        return app(environ | {"PATH_INFO": environ["PATH_INFO"][4:]}, start_response)

    yield partial(call_wsgi, WSGIGuardrail(stripping, guard=guard))


@contextmanager
def tenant_urlconf(guard, is_asgi=False):
    public = django_paths("public/")
    from django.core.handlers.asgi import ASGIHandler
    from django.core.handlers.wsgi import WSGIHandler

    middleware = ["tests.routing.test_unknown_routes.with_tenant_urls"]
    with django_urls(public, MIDDLEWARE=middleware):
        if is_asgi:
            yield partial(call_asgi, Guardrail(ASGIHandler(), guard=guard))
        else:
            yield partial(call_wsgi, WSGIGuardrail(WSGIHandler(), guard=guard))


@contextmanager
def hidden(guard):
    apps = [in_flask("/api")]
    yield partial(call_wsgi, WSGIGuardrail(lambda *request: apps[0](*request), guard=guard))


@contextmanager
def failing(method, guard):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StarletteTable, method, lambda *_: 1 / 0)
        yield partial(call_asgi, Guardrail(in_fastapi("/api"), guard=guard))


@contextmanager
def failing_in_flask(guard):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FlaskTable, "find", lambda *_: 1 / 0)
        yield partial(call_wsgi, WSGIGuardrail(in_flask("/api"), guard=guard))


# How each site is built, why its routes are unknown, and what the log says of that.
SITES = {
    "asgi-prefix": (asgi_prefix, "missed", "none of its known routes"),
    "wsgi-prefix": (wsgi_prefix, "missed", "none of its known routes"),
    "urlconf-wsgi": (tenant_urlconf, "missed", "none of its known routes"),
    "urlconf-asgi": (partial(tenant_urlconf, is_asgi=True), "missed", "none of its known routes"),
    "hidden": (hidden, "unread", "no framework's routes were found"),
    "read": (partial(failing, "read"), "failed", "could not be read"),
    "find": (partial(failing, "find_under"), "failed", "router raised"),
    "route_path": (partial(failing, "route_path"), "failed", "router raised"),
    "root_prefix": (partial(failing, "root_prefix"), "failed", "router raised"),
    "flask": (failing_in_flask, "failed", "router raised"),
}
each_site = pytest.mark.parametrize(("site", "why", "said"), SITES.values(), ids=SITES)


def statuses(call, *paths, **details):
    return [call(f"GET {path}", **details).status for path in paths]


def reason(guard):
    return guard._runtime.context.status.unknown_routes.decode()


@each_site
@pytest.mark.parametrize("name", ["login", "signin"])
def test_a_handler_that_redirects_to_itself_has_spent(site, why, said, name):
    with site(Guard(rate_limit=THRICE)) as call:
        assert statuses(call, *[f"/api/{name}"] * 5) == [STATUSES[name]] * 3 + [429] * 2


@each_site
def test_a_broken_path_closes_only_itself_and_the_guard_says_why(site, why, said, caplog):
    guard = Guard(breaker=FRAGILE, metrics_path="/api/e")  # which most paths might be
    with site(guard) as call:
        assert statuses(call, *["/api/broken", "/api/fine"] * 2) == [500, 200, 503, 200]
        assert call("GET /api/e").status == 200
    assert guard.snapshot().routes["/api/broken"].breaker.state == "open"
    assert (reason(guard), caplog.text.count(said)) == (why, 1)
    assert Scrape(exposition(guard)).total("workers_with_unknown_routes") == 1
    warnings = Facts(Seen("", "", guard.snapshot()), 0).warnings()
    assert ("unknown-routes" in warnings) == (why != "unread")


@pytest.mark.parametrize("location", ["/login", "/login/", "https://127.0.0.1/login"])
def test_no_redirect_is_free_where_nothing_is_known(location):
    app = WSGIGuardrail(flask.Response("", 307, {"Location": location}), rate_limit=THRICE)
    assert statuses(partial(call_wsgi, app), *["/login"] * 4) == [307] * 3 + [429]


def test_a_table_that_fails_to_give_aliases_lifts_no_limit(monkeypatch):
    monkeypatch.setattr(StarletteTable, "aliases", lambda *_: 1 / 0)
    app = Guardrail(in_fastapi(), rules={"/fine": Rule(rate_limit=THRICE)})
    assert statuses(partial(call_asgi, app), *["/fine"] * 4) == [200] * 3 + [429]


def test_a_mounted_app_that_cannot_be_read_leaves_the_other_routes_known(monkeypatch, caplog):
    monkeypatch.setattr(FlaskTable, "read", lambda *_: 1 / 0)
    app, guard = in_fastapi(), Guard()
    app.mount("/old", WsgiToAsgi(in_flask()))
    call = partial(call_asgi, Guardrail(app, guard=guard))
    assert statuses(call, "/fine", "/old/fine") == [200, 200]
    assert (list(guard.snapshot().routes), reason(guard)) == (["/old/*", "GET /fine"], "failed")
    assert "ZeroDivisionError" in caplog.text


def test_made_up_paths_redirects_and_preflights_make_no_route_and_no_warning(caplog):
    guard = Guard(breaker=FRAGILE)
    call = partial(call_asgi, Guardrail(in_fastapi(), guard=guard))
    assert statuses(call, "/made-up", "/wp/admin", "/fine/") == [404, 404, 307]
    assert call("OPTIONS /fine").status == 405
    assert (list(guard.snapshot().routes), reason(guard)) == (["(other)"], "")
    assert "known routes" not in caplog.text


def test_static_files_that_middleware_serves_make_no_warning():
    urls, guard = django_paths(), Guard()
    from django.core.handlers.wsgi import WSGIHandler

    def files(environ, start_response):
        return flask.Response()(environ, start_response)

    with django_urls(urls, STATIC_URL="/static/"):
        files.application = WSGIHandler()
        app = WSGIGuardrail(files, guard=guard)
        assert (call_wsgi(app, "GET /static/a.css").status, reason(guard)) == (200, "")
        assert (call_wsgi(app, "GET /a.css").status, reason(guard)) == (200, "missed")


@pytest.mark.parametrize("rules", [{}, {"/a/*": Rule()}])
def test_an_app_with_no_framework_is_one_route_for_each_rule(rules):
    def bare(environ, start_response):
        start_response(f"{STATUSES[environ['PATH_INFO'][3:]]} Whatever", [])
        return []

    app = WSGIGuardrail(bare, breaker=FRAGILE, rules=rules)
    assert statuses(partial(call_wsgi, app), "/a/broken", "/a/fine") == [500, 503]


def test_paths_that_differ_in_an_id_are_one_route_but_words_with_a_digit_are_not(guarded):
    service = guarded(breaker=FRAGILE)
    assert [service.call(path, 500).status for path in ("/users/1", "/s3")] == [500, 500]
    paths = "/users/22/", "/s3", "/users", "/oauth2", "/"
    assert [service.call(path).status for path in paths] == [503, 503, 200, 200, 200]


@pytest.mark.parametrize(("pattern", "other"), [("/a/*", 200), ("/a/{b}", 503), ("/{b:path}", 503)])
def test_a_rule_makes_one_route_of_its_paths_unless_it_has_a_wildcard(guarded, pattern, other):
    service = guarded(rules={pattern: Rule(breaker=FRAGILE)})
    assert service.call("/a/broken", 500).status == 500
    assert [service.call(path).status for path in ("/a/broken", "/a/fine")] == [503, other]


def test_the_paths_of_a_mounted_app_that_shows_no_routes_share_no_breaker():
    async def bare(scope, receive, send):
        await Response(None, STATUSES[scope["path"].split("/")[-1]])(scope, receive, send)

    app = Guardrail(Starlette(routes=[Mount("/a", bare)]), breaker=FRAGILE)
    assert statuses(partial(call_asgi, app), *["/a/broken", "/a/fine"] * 2) == [500, 200, 503, 200]


def test_calls_that_hang_count_once_each_before_they_end(guarded):
    service = guarded(breaker=Breaker(slow_call_duration=1, min_calls=3), adaptive=False)
    service.call("/shows-the-framework", 500)
    hung = [service.start("/hangs") for _ in range(3)]
    service.clock.advance(2)
    assert [service.call(path).status for path in ("/fine", "/hangs")] == [200, 503]
    assert [each.finish().status for each in hung] == [200] * 3
    assert service.guard.snapshot().routes["/hangs"].slow_calls == 3


def test_a_late_result_is_no_probe(guarded):
    service = guarded(breaker=Breaker(error_count=1, probes=1), adaptive=False)
    late = service.start("/a")
    service.call("/a", 500)
    service.clock.advance(10)
    late.finish(500)
    assert service.call("/a").status == 200


def test_shadow_mode_predicts_for_each_path_too(guarded):
    service = guarded(breaker=FRAGILE, mode="shadow")
    replies = [service.call(path, 500 if path == "/a" else 200) for path in ["/a", "/b"] * 2]
    routes = service.guard.snapshot().routes
    assert all(each.entered for each in replies)
    assert [routes[name].shadow_refusals["circuit_open"] for name in ("/a", "(other)")] == [1, 0]


def test_such_a_breaker_outlasts_a_change_of_rules_and_can_be_reset(guarded):
    service = guarded(breaker=FRAGILE)
    service.call("/a", 500)
    assert service.guard.snapshot().routes["/a"].breaker.state == "open"
    service.guard.open("/b")
    assert service.call("/a").status == 503
    service.guard.reset("/a")
    assert service.call("/a").status == 200


def test_all_workers_learn_of_it(join):
    with closing(Service("wsgi", breaker=FRAGILE)) as one:
        other = Service("wsgi", breaker=FRAGILE, clock=one.clock)
        for each in one, other:
            each.guard._runtime.use(join(), None)
            assert each.call("/a").status == 200
        one.call("/a", 500)
        other.guard._runtime.binder.unknown_routes.update()  # as its background thread does
        assert [other.call(path).status for path in ("/a", "/b")] == [503, 200]


def test_failing_paths_make_a_bounded_number_of_routes_with_harmless_names(caplog):
    with closing(Service("wsgi", breaker=FRAGILE)) as service:
        for number in range(150):
            path = "/\x1b[J\n* " + "a" * number + "/" + "é" * 500
            service.call(path, 500), service.call(path, 500)
        assert service.call("/fine").status == 200
        names = list(service.guard.snapshot().routes)
    assert len(names) == 101
    assert all(name.isprintable() and len(name) <= 200 and "*" not in name for name in names)
    assert caplog.text.count("further ones get no breaker") == 1


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["/", "/a", "/b", "/a/b", "/c/7"]), st.booleans())))
def test_a_path_is_refused_exactly_when_it_has_failed_often_enough_itself(calls):
    with closing(Service("wsgi", breaker=Breaker(error_count=2), adaptive=False)) as service:
        failures = []
        for path, fails in calls:
            reply = service.call(path, 500 if fails else 200)
            assert reply.entered is (failures.count(path) < 2)
            failures += [path] * fails


class Wrapper:
    """It keeps the app under a name of its own, as socketio and OpenTelemetry do."""

    def __init__(self, **held):
        vars(self).update(held)

    def __call__(self, *request):
        raise NotImplementedError


@pytest.mark.parametrize(
    "wrap",
    [
        WsgiToAsgi,
        lambda app: Wrapper(on_startup=print, other_asgi_app=app),
        lambda app: Wrapper(hook=flask.request, wsgi=ProxyFix(app.wsgi_app)),
        lambda app: partial(Wrapper(), app),
    ],
)
def test_routes_are_found_behind_any_wrapper(wrap):
    assert "GET /fine" in table_of(wrap(in_flask())).names()


def test_a_wrapper_whose_call_is_a_slot_is_an_app_too():
    wrapper = type("LikeSentrys", (), {"__slots__": ("app", "__call__")})()
    wrapper.app = wrapper.__call__ = in_fastapi()
    assert call_asgi(Guardrail(wrapper), "GET /fine").status == 200


def test_of_two_apps_behind_a_wrapper_neither_is_taken_for_the_whole():
    assert table_of(Wrapper(old=in_flask(), new=in_flask())).names() == []


@pytest.mark.parametrize("is_mounted", [False, True])
@pytest.mark.parametrize("framework", ["flask", "django"])
def test_a_wsgi_app_under_asgi_keeps_its_routes(framework, is_mounted):
    urls, guard = django_paths(), Guard(breaker=FRAGILE)
    from django.core.handlers.wsgi import WSGIHandler

    with django_urls(urls):
        app = WsgiToAsgi(in_flask() if framework == "flask" else WSGIHandler())
        app = Guardrail(Starlette(routes=[Mount("/a", app)]) if is_mounted else app, guard=guard)
        call = partial(call_asgi, app, root="" if is_mounted else "/a")
        assert statuses(call, *["/a/broken", "/a/fine"] * 2) == [500, 200, 503, 200]
    assert (len(guard.snapshot().routes), reason(guard)) == (2, "")


@pytest.mark.parametrize("fix", [partial(ProxyFix, x_host=1), None])
def test_flask_routes_by_the_host_that_a_proxy_forwards(fix):
    def own_fix(inner):
        return lambda env, start: inner(env | {"HTTP_HOST": env["HTTP_X_FORWARDED_HOST"]}, start)

    app, guard = (
        flask.Flask(__name__, host_matching=True, static_folder=None),
        Guard(breaker=FRAGILE),
    )
    paths = {"a.example": "/", "b.example": "/" if fix else "/b"}
    for (host, path), status in zip(paths.items(), (500, 200), strict=True):
        app.add_url_rule(path, host[0], partial(tuple, ("", status)), host=host)
    app.wsgi_app = WSGIGuardrail((fix or own_fix)(app.wsgi_app), guard=guard)
    replies = [
        call_wsgi(app, f"GET {path}", headers=[("X-Forwarded-Host", host)])
        for host, path in [*paths.items()] * 2
    ]
    assert ([each.status for each in replies], reason(guard)) == ([500, 200, 503, 200], "")
