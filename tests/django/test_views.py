"""`protect` on Django's views, and REST framework's throttle."""

from types import SimpleNamespace

import pytest
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import never_cache
from rest_framework.authentication import BaseAuthentication
from rest_framework.decorators import api_view, authentication_classes
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.response import Response
from rest_framework.test import APIRequestFactory
from rest_framework.views import APIView

from guardrail import Breaker, Cap, Fallback, Guard, RateLimit
from guardrail.django import get_guard
from guardrail.drf import Throttle

ONCE = {"api": RateLimit("1/hour")}


class Token(BaseAuthentication):
    def authenticate(self, request):
        if (name := request.headers.get("token")) == "wrong":
            raise AuthenticationFailed
        return (SimpleNamespace(pk=name, is_authenticated=True), None) if name else None


class Items(APIView):
    authentication_classes, throttle_classes = [Token], [Throttle]
    throttle_scope = None

    def get(self, request, id=0):
        return Response([])


def as_users(call, *names):
    return [call("GET /1", headers=[("token", name)]).status for name in names]


def test_the_throttle_counts_by_user_or_else_by_address(site):
    urls = [path("1", Items.as_view(throttle_scope="api")), path("free", Items.as_view())]
    call = site(urls, limits=ONCE, breaker=Breaker(error_count=1))
    assert as_users(call, "ann", "bob", "ann", "", "") == [200, 200, 429, 200, 429]
    assert [call("GET /free").status for _ in range(2)] == [200, 200]
    assert get_guard().snapshot().routes["/1"].refusals["rate_limit"] == 2


def test_the_throttles_429_is_rest_frameworks_with_the_limits_headers(configure):
    configure([path("1", Items.as_view(throttle_scope="api"))], limits=ONCE)
    first, second = Client().get("/1"), Client().get("/1")
    assert first["X-RateLimit-Limit"] == second["X-RateLimit-Limit"] == "1"
    assert f"{second['Retry-After']} seconds" in second.json()["detail"]


def test_the_throttle_sends_a_limits_fallback(configure):
    limits = {"api": RateLimit("1/hour", fallback=Fallback(json="slow down"))}
    configure([path("1", Items.as_view(throttle_scope="api"))], limits=limits)
    assert [Client().get("/1").json() for _ in range(2)] == [[], "slow down"]


def test_a_subclass_gives_the_scope_and_the_plan_also_to_a_view_that_is_called_directly(configure):
    class ByPlan(Throttle):
        scope = "api"

        def get_plan(self, request, view):
            return "user" if request.user else "anon"

    configure(limits={"api": RateLimit(plans={"anon": "1/hour", "user": "2/hour"})})
    view, get = Items.as_view(throttle_classes=[ByPlan]), APIRequestFactory().get
    seen = [view(get("/", HTTP_TOKEN=name)).status_code for name in ["", "", *["ann"] * 3]]
    assert seen == [200, 429, 200, 200, 429]


def above_api_view(protect):
    @protect
    @never_cache
    @api_view()
    @authentication_classes([Token])
    def view(request, id):
        return Response([])

    return view


def below_api_view(protect):
    return api_view()(authentication_classes([Token])(protect(lambda request, id: Response([]))))


def on_dispatch(protect):
    return method_decorator(protect, name="dispatch")(type("Own", (Items,), {})).as_view()


@pytest.mark.parametrize(
    "build", [above_api_view, below_api_view, on_dispatch, lambda protect: protect(Items.as_view())]
)
def test_protect_sees_the_user_that_rest_framework_authenticates(site, build):
    call = site(urls := [], limits=ONCE)
    protect = get_guard().limit("api").protect(key=lambda request: request.user and request.user.pk)
    urls.append(path("<int:id>", build(protect)))
    assert as_users(call, "ann", "bob", "ann") == [200, 200, 429]


def test_protect_above_api_view_counts_wrong_passwords_and_keeps_other_decorators(site):
    call = site(urls := [], limits=ONCE)
    protect = get_guard().limit("api").protect(key=lambda request: request.headers["token"])
    urls.append(path("<int:id>", above_api_view(protect)))
    assert as_users(call, "wrong", "wrong") == [403, 429]
    assert "no-cache" in call("GET /1", headers=[("token", "ann")]).headers["cache-control"]


def function(protect):
    return protect(lambda request, id: HttpResponse())


def coroutine(protect):
    @protect
    async def view(request, id):
        return HttpResponse()

    return view


def method(protect):
    class Own(View):
        @protect
        def get(self, request, id):
            return HttpResponse()

    return Own.as_view()


def decorated_method(protect):
    return method(method_decorator(protect))


def whole_class(protect):
    return protect(method(lambda get: get))


@pytest.mark.parametrize("build", [function, coroutine, method, decorated_method, whole_class])
@pytest.mark.parametrize(
    "key",
    [
        lambda request: request.path,
        lambda r: r.path,
        lambda id: id,
        lambda request, id: (request.method, id),
        lambda request, **named: (request.method, named["id"]),
    ],
)
def test_a_key_gets_those_of_the_views_arguments_that_it_takes(configure, build, key):
    configure(urls := [], limits=ONCE)
    urls.append(path("<int:id>", build(get_guard().limit("api").protect(key=key))))
    assert [Client().get(f"/{id}").status_code for id in (1, 2, 1)] == [200, 200, 429]


def test_a_key_that_takes_more_than_the_view_has_is_told_so(configure):
    configure(limits=ONCE)
    view = function(get_guard().limit("api").protect(key=lambda request, pk: pk))
    with pytest.raises(TypeError, match="takes 'pk'; the view has: request, id"):
        view(None, id=1)


@pytest.mark.parametrize("is_built", [False, True], ids=["dict", "guard"])
def test_an_override_keeps_the_named_limits_that_views_use(site, is_built):
    class Throttled(APIView):
        authentication_classes, permission_classes = [], []
        throttle_classes, throttle_scope = [Throttle], "api"

        def get(self, request):
            return Response()

    call = site(urls := [path("throttled", Throttled.as_view())])
    options = {
        "limits": {
            "api": RateLimit("1/hour", per="function:who"),
            "slots": Cap(1, scope="cluster"),
        },
        "functions": {"who": lambda _: "all"},
        "name": "shop",
        "redis": "redis://127.0.0.1:1",  # the overrides have none, so it is never called
    }
    with override_settings(GUARDRAIL=Guard(**options) if is_built else options):
        with override_settings(GUARDRAIL={"adaptive": False}):  # under which views are imported
            protect = get_guard().limit("api").protect()
            urls.append(path("protected", protect(lambda request: HttpResponse())))
            assert [call(f"GET /{x}").status for x in ("throttled", "protected")] == [200, 429]
        with override_settings(GUARDRAIL={"mode": "off"}):
            assert {call(f"GET /{x}").status for x in ("throttled", "protected") * 2} == {200}
