"""Django's routes: regular expressions, languages, REST framework and Channels."""

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.urls import include, path, re_path, register_converter
from django.utils.functional import lazy
from django.utils.translation import get_language
from django.views import View

from guardrail import Breaker, Guardrail, RateLimit, Rule, WSGIGuardrail
from guardrail._routing.frameworks.django_regex import templates_of
from tests.support.django_site import django_urls, set_up_django
from tests.support.raw_requests import call_asgi, call_wsgi

set_up_django()
ONCE = Rule(rate_limit=RateLimit("1/hour", per="all"))


def responding(status=200):
    return lambda request, *unnamed, **named: HttpResponse(status=status)


@pytest.fixture(params=["wsgi", "asgi"])
def site(request):
    def site(**options):
        if request.param == "wsgi":
            call, app = call_wsgi, WSGIGuardrail(WSGIHandler(), **options)
        else:
            call, app = call_asgi, Guardrail(ASGIHandler(), **options)

        def statuses(*targets, **details):
            return [call(app, target, **details).status for target in targets]

        statuses.guard = app.guard
        return statuses

    return site


@pytest.mark.parametrize(
    ("regex", "templates"),
    [
        (r"^tokens/(?P<pk>[^/.]+)/$", ["tokens/<pk>/"]),
        (r"^tokens\.(?P<format>[a-z0-9]+)/?$", ["tokens.<format>"]),
        (r"^((?:[\w\-]+/)*)$", ["<path:_0>"]),
        (r"^docs/(\d+)/(.*)$", ["docs/<_0>/<path:_1>"]),
        (r"^(?P<file>[\w.-]+)$", ["<file>"]),
        (r"^page(?:/(?P<n>\d+))?$", ["page/<n>", "page"]),
        (r"^(?:login|signin)/$", ["login/", "signin/"]),
        (r"^login/", ["login/*", "login/"]),
        (r"^", ["*"]),
        (r"^$", [""]),
        (r"^api/v\d+/users$", ["api/<path:rest>"]),
        (r"^a$|^b$", ["<path:rest>"]),
    ],
)
def test_a_regular_expression_is_named_by_templates(regex, templates):
    assert templates_of(regex, is_last=True) == templates


@pytest.mark.parametrize("rule", ["POST /tokens/", "/tokens/*"])
def test_a_format_suffix_shares_its_routes_budget_and_name(site, rule):
    from rest_framework import routers, viewsets
    from rest_framework.response import Response

    class Tokens(viewsets.ViewSet):
        def create(self, request, format=None):
            return Response()

    router = routers.DefaultRouter()
    router.register("tokens", Tokens, basename="token")
    with django_urls(router.urls):
        statuses = site(rules={rule: ONCE})
        targets = "POST /tokens.json", "POST /tokens/", "POST /tokens.json/"
        assert statuses(*targets) == [200, 429, 429]
        assert [name.split()[-1] for name in statuses.guard.snapshot().routes] == ["/tokens/"]


@pytest.mark.parametrize(
    ("regex", "other"),
    [
        (r"^login", "/login/anything"),
        (r"^(?:login|signin)$", "/signin"),
        (r"^(?i:login)$", "/LOGIN"),
        (r"^login(?:/(?P<next>\w+))?$", "/login/home"),
    ],
)
def test_all_that_a_regular_expression_matches_shares_its_budget(site, regex, other):
    with django_urls([re_path(regex, responding())]):
        assert site(rules={"/login": ONCE})(f"GET {other}", "GET /login") == [200, 429]


def test_under_language_prefixes_each_view_has_one_breaker_of_its_own(site):
    urls = [path("broken/", responding(500)), path("fine/", responding())]
    with django_urls(i18n_patterns(path("x/", include(urls)))):
        statuses = site(breaker=Breaker(error_count=1))
        targets = "GET /de/x/broken/", "GET /de/x/fine/", "GET /fr/x/broken/"
        assert statuses(*targets) == [500, 200, 503]
        assert set(statuses.guard.snapshot().routes) == {"/x/broken/", "/x/fine/"}


@pytest.mark.parametrize("rule", ["/login/", "/en/login/", "/de/anmelden/", "/{language}/login/"])
def test_a_rule_holds_in_every_language(site, rule, caplog):
    translated = lazy(lambda: "anmelden/" if get_language() == "de" else "login/", str)()
    with django_urls(i18n_patterns(path(translated, responding()))):
        targets = "GET /login/", "GET /fr/login/", "GET /de/anmelden/", "GET /en/login/"
        assert site(rules={rule: ONCE})(*targets) == [302, 200, 429, 429]
    assert "typo" not in caplog.text


def test_a_class_is_one_view_unless_its_arguments_differ(site):
    class Page(View):
        model = None

        def get(self, request, **arguments):
            return HttpResponse()

    same = [path(name, Page.as_view()) for name in ("a", "b")]
    others = [path("c", Page.as_view(model=dict)), path("d", Page.as_view(), {"model": list})]
    with django_urls([*same, *others, path("e/", include(same), {"model": set})]):
        targets = "GET /a", "GET /b", "GET /c", "GET /d", "GET /e/a"
        assert site(rules={"/a": ONCE})(*targets) == [200, 429, 200, 200, 200]


def test_a_route_with_a_sibling_of_its_shape_gets_only_its_own_rule(site):
    urls = [re_path(r"^p/(?P<id>\d+)$", responding()), path("p/<slug:name>", responding())]
    with django_urls(urls):
        targets = "GET /p/1", "GET /p/abc", "GET /p/2"
        assert site(rules={"/p/{id:int}": ONCE})(*targets) == [200, 200, 429]


def test_each_language_can_have_a_limit_of_its_own(site):
    with django_urls(i18n_patterns(path("shop/", responding()))):
        statuses = site(rules={"/de/shop/": ONCE, "/en/shop/": ONCE})
        assert statuses("GET /de/shop/", "GET /en/shop/", "GET /de/shop/") == [200, 200, 429]


def test_a_rule_under_a_catch_all_route_works_and_is_no_typo(site, caplog):
    with django_urls([path("a/", responding()), re_path(r"^((?:[\w\-]+/)*)$", responding())]):
        statuses = site(rules={"/blog/*": ONCE})
        assert statuses("GET /blog/x/", "GET /blog/y/", "GET /about/") == [200, 429, 200]
    assert "typo" not in caplog.text


def test_an_apps_own_converter_runs_only_in_the_app(site, request):
    looked_up = []

    class User:
        regex = "[a-z]+"

        def to_python(self, value):
            return looked_up.append(value) or value

    register_converter(User, name := f"user_{request.node.callspec.id}")
    with django_urls([path(f"<{name}:user>", responding())], MIDDLEWARE=[]):
        assert site(rules={"/{user}": ONCE})("GET /a", "GET /b") == [200, 429]
    assert looked_up == ["a"]


@pytest.mark.parametrize(("path_sent", "root"), [("/login", "/login/"), ("/x/login", "/x")])
def test_a_root_path_is_taken_off_just_as_django_does(path_sent, root):
    with django_urls([path("login", responding())]):
        app = Guardrail(ASGIHandler(), rules={"/login": ONCE})
        assert call_asgi(app, f"GET {path_sent}", root).status == 200
        assert call_asgi(app, "GET /login").status == 429


@pytest.mark.parametrize("has_a_url_router", [False, True])
def test_under_channels_each_view_has_a_breaker_of_its_own(has_a_url_router, caplog):
    from channels.generic.websocket import AsyncWebsocketConsumer
    from channels.routing import ProtocolTypeRouter, URLRouter

    with django_urls([path("broken", responding(500)), path("fine", responding())]):
        http = URLRouter([re_path("", ASGIHandler())]) if has_a_url_router else ASGIHandler()
        sockets = URLRouter([path("ws/<room>", AsyncWebsocketConsumer.as_asgi())])
        app = ProtocolTypeRouter({"http": http, "websocket": sockets})
        app = Guardrail(app, breaker=Breaker(error_count=1), rules={"/ws/{room}": ONCE})
        targets = "GET /broken", "GET /broken", "GET /fine"
        assert [call_asgi(app, target).status for target in targets] == [500, 503, 200]
    assert "typo" not in caplog.text
